"""Push a model and load it back, after `hf auth login`: python share_on_the_hub.py MODEL REPO"""

import sys

import cabkgc_hf

model_directory, repo = sys.argv[1:]
# The repository is private, since the checkpoint contains your triples.
pushed = cabkgc_hf.push(model_directory, repo)
print(pushed["url"])

# The repository holds the model, its graph and its splits, so it needs nothing from this machine.
print(cabkgc_hf.evaluate(pushed["repo"])["tail"])
