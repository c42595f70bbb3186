"""The knowledge graph: vocabularies, triples, splits, CSR adjacency and ontology."""
