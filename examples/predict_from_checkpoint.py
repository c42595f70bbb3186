"""Query a saved model: python predict_from_checkpoint.py MODEL HEAD RELATION"""

import sys

from transformers import pipeline

import cabkgc_hf  # noqa: F401  (registers the model and the pipeline task)

model, head, relation = sys.argv[1:]
predict = pipeline("tail-prediction", model=model)

answers = predict({"head": head, "relation": relation}, top_k=3, include_known=True)
for answer in answers:
    print(f"{answer['probability']:.2f}  {answer['name']}")

# A batch of head queries: which other entities have each of these answers?
queries = [{"relation": relation, "tail": answer["entity"]} for answer in answers]
for answer, heads in zip(answers, predict(queries, top_k=3), strict=True):
    print(answer["name"], "<-", [prediction["name"] for prediction in heads])
