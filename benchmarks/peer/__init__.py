"""The methods in PyTorch, to time against. Imports neither JAX nor sflm_jax.

The "authors" form computes what the paper's code computes, in the same precision. The "compiled"
form gets the same results by the fastest means that stock PyTorch offers.
"""

from benchmarks.peer.work import make

__all__ = ["make"]
