"""Explanations: the triples and axioms that support a prediction."""
