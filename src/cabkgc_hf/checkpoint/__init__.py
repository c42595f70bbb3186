"""The files of a saved model, and migration from older formats."""
