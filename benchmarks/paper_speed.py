"""Training examples per second of the paper recipe, compared with a Transformers baseline."""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import add_data_argument, format_markdown_table, resolve_data_source
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from cabkgc_hf import CabKgcForTailPrediction, CabKgcProcessor, load_data, training_stages
from cabkgc_hf.runtime.allocator import tune_allocator

BATCH_SIZE, WARMUP_STEPS = 16, 5


class StepTimerCallback(TrainerCallback):
    """Records each step's end time, so that the intervals include batch construction."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.step_end_times = clock, []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_end_times.append(self.clock())


def measure_throughput(trainer: Trainer, clock: Callable[[], float]) -> float:
    """Run `trainer`, and return its examples per second of `clock` after `WARMUP_STEPS`."""
    timer = StepTimerCallback(clock)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer)
    trainer.train()
    end_times = timer.step_end_times[WARMUP_STEPS - 1 :]
    return BATCH_SIZE * (len(end_times) - 1) / (end_times[-1] - end_times[0])


def build_cabkgc_trainer(processor: CabKgcProcessor, arguments: dict[str, Any]) -> Trainer:
    """Build the trainer for the first training stage, with `arguments` as its options."""
    model = CabKgcForTailPrediction(processor.default_config())
    return Trainer(model, **next(training_stages(model, processor, validation=[], **arguments)))


def build_baseline_trainer(
    processor: CabKgcProcessor, triples: list[dict], arguments: dict[str, Any]
) -> Trainer:
    """Build a sequence classification trainer on the same input texts.

    Each batch is tokenized and padded to `max_length`. Building the texts is not timed.
    """
    settings, entities = processor.settings, processor.graph.entities
    tokenizer = AutoTokenizer.from_pretrained(settings.encoder)
    rows = [
        (processor.text((triple["head"], triple["relation"])), entities.id_to_index[triple["tail"]])
        for triple in triples
    ]
    options = {"padding": "max_length", "truncation": True, "max_length": settings.max_length}

    def collate(batch: list[tuple[str, int]]) -> Any:
        texts, labels = zip(*batch, strict=True)
        inputs = tokenizer(list(texts), add_special_tokens=False, return_tensors="pt", **options)
        return {**inputs, "labels": inputs["input_ids"].new_tensor(labels)}

    model = AutoModelForSequenceClassification.from_pretrained(
        settings.encoder, num_labels=len(entities)
    )
    args = TrainingArguments(
        per_device_train_batch_size=BATCH_SIZE, save_strategy="no", **arguments
    )
    return Trainer(model, args, collate, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--encoder", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--datasets", nargs="+", default=["codex-s", "wn18rr"])
    parser.add_argument("--steps", type=int, default=25, help="timed in each turn")
    parser.add_argument("--turns", type=int, default=3, help="for each side; the median counts")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    arguments, rows = parser.parse_args(), []
    tune_allocator()  # as the `cabkgc` command does; both trainers benefit
    clock = time.process_time if arguments.cpu_time else time.monotonic
    step_count = WARMUP_STEPS + arguments.steps
    for name in arguments.datasets:
        data = load_data(resolve_data_source(arguments, name))
        processor = CabKgcProcessor.from_data(data, encoder=arguments.encoder)
        triples = data["train"].slice(0, BATCH_SIZE * step_count).to_pylist()
        with tempfile.TemporaryDirectory() as directory:
            shared_arguments = {
                "output_dir": directory,
                "max_steps": step_count,
                "disable_tqdm": True,
            }
            throughputs = [
                (
                    measure_throughput(
                        build_baseline_trainer(processor, triples, shared_arguments), clock
                    ),
                    measure_throughput(build_cabkgc_trainer(processor, shared_arguments), clock),
                )
                for _ in range(arguments.turns)
            ]
        baseline_rate, cabkgc_rate = np.median(throughputs, axis=0)
        rows.append(
            [name, round(baseline_rate), round(cabkgc_rate), f"{cabkgc_rate / baseline_rate:.1f}"]
        )
    print(format_markdown_table(["Data", "Baseline, examples a second", "cabkgc", "Ratio"], rows))


if __name__ == "__main__":
    main()
