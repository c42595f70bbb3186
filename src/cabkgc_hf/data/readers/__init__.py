"""Readers that convert input files and in-memory tables to tables of triples."""
