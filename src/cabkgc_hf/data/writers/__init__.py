"""Writers for triple lists and entity embeddings."""
