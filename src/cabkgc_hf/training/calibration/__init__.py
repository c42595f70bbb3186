"""Fitting of the probabilities, once the ranking is trained."""
