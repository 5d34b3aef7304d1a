"""The CPU stages, in Numba."""
