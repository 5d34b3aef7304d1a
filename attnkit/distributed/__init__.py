"""Attention on Dask arrays, for sequences that outgrow one core, one GPU or one machine."""

try:
    import dask.array  # noqa: F401

    from attnkit.distributed import pickling  # noqa: F401
except ImportError as error:
    raise ImportError("attnkit.distributed needs Dask; run pip install '.[dask]' in a clone of attnkit") from error

from attnkit.distributed.calls import attention, attention_backward, attention_vjp

__all__ = ["attention", "attention_backward", "attention_vjp"]
