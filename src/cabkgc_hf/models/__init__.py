"""PyTorch models (retrievers, rerankers, calibrator, direction fusion) and their inputs."""
