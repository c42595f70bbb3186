"""Train the whole default model in one Trainer run: python train_with_trainer.py [DATA]"""

import sys

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from cabkgc_hf import (
    CabKgcCollator,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    RankingMetrics,
    load_data,
)

data = load_data(sys.argv[1] if len(sys.argv) > 1 else "countries")
processor = CabKgcProcessor.from_data(data)
model = CabKgcForTailPrediction(processor.default_config())

arguments = TrainingArguments(
    "runs/trainer", learning_rate=0.007, num_train_epochs=8, per_device_train_batch_size=256
)
trainer = Trainer(
    model,
    arguments,
    data_collator=CabKgcCollator(processor, model.config),
    train_dataset=Dataset(data["train"]),
    processing_class=processor,
    **RankingMetrics(processor, split="test").trainer_options(),
)
trainer.train()
trainer.save_model()

print(trainer.evaluate(Dataset(data["test"])))
