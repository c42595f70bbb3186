"""Ranks and metrics, as functions that need no model."""
