"""The `cabkgc` program. It is outside `cabkgc_hf` so that `--help` does not import Transformers."""
