"""Load a checkpoint, and score, rank and explain triples with it."""
