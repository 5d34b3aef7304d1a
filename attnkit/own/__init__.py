"""Users' kernels as stages: a draft in CUDA, an edited copy of a rung, or a Python function."""
