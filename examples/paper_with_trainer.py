"""The paper's model under your own TrainingArguments: python paper_with_trainer.py [DATA]

It uses a small encoder, so that a laptop can run it. For the paper's own, leave `encoder` out of
`from_data`, pass recipe="paper", and set the learning rate to 5e-5.
"""

import sys

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from cabkgc_hf import (
    CabKgcCollator,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    EncoderMetrics,
    evaluate,
    load_data,
)

data = load_data(sys.argv[1] if len(sys.argv) > 1 else "countries")
processor = CabKgcProcessor.from_data(data, encoder="google/bert_uncased_L-2_H-128_A-2")
model = CabKgcForTailPrediction(processor.default_config())
triple = data["test"].to_pylist()[0]
print(processor.text((triple["head"], triple["relation"])))

arguments = TrainingArguments(
    "runs/paper",
    learning_rate=3e-4,
    per_device_train_batch_size=16,
    num_train_epochs=3,
    eval_strategy="epoch",
    save_strategy="no",
)
trainer = Trainer(
    model,
    arguments,
    data_collator=CabKgcCollator(processor, model.config),
    train_dataset=Dataset(data["train"]),
    eval_dataset=Dataset(data["validation"]),
    processing_class=processor,
    **EncoderMetrics(processor).trainer_options(),
)
trainer.train()
trainer.save_model()

print(evaluate("runs/paper", data)["tail"])
