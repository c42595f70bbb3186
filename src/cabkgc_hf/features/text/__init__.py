"""Entity name embeddings, and the text edges that link entities with similar names."""
