"""CPU-specific replacements of library calls, each of which saves a fifth of some command.

`benchmarks/cpu_backend.py` measures them.
"""

from cabkgc_hf.runtime.cpu_backend.matmul import Linear, linear

__all__ = ["Linear", "linear"]
