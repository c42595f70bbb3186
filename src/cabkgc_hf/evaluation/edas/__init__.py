"""Method comparison with EDAS: reading result tables, ranking and plotting."""
