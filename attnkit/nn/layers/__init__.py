"""The layers of a transformer. Each runs fused, or with `plain=True` as one would write it in NumPy or CuPy."""
