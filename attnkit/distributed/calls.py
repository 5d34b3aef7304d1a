"""The public calls. They check their arguments and build a graph at once, and compute nothing."""

from collections.abc import Callable
from typing import Any

from attnkit.autodiff.vjp import Gradients
from attnkit.core.checks import check_flag
from attnkit.device.arrays import Array
from attnkit.distributed import graphs
from attnkit.distributed.job import Job


def attention(q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any) -> Any:
    """Attention on Dask arrays. Each task runs a block of queries on a block of keys, and the results are merged.

    It checks its arguments and builds the graph at once, and computes nothing. A task uses one core, unless the stage
    says otherwise.

    Args:
        q, k, v: Dask arrays with NumPy or CuPy chunks, shaped as for `attnkit.attention`. They may be chunked along
            batch, heads and length, and need not be chunked alike. A plain array counts as one chunk.
        return_lse: Also return each query's log-sum-exp.
        **options: Every other option of `attnkit.attention`, except `cu_seqlens_q`, `cu_seqlens_k`, `page_table`,
            `indices` and `out`. Positions count in the whole sequence. A `mask` or `bias` may be a Dask array too.

    Returns:
        The result, or `(result, lse)`, as lazy Dask arrays.

    Raises:
        UnsupportedError: An option cannot be split into blocks.

    Examples:
        >>> import dask.array as da, numpy as np, attnkit
        >>> from attnkit import distributed
        >>> x = np.random.default_rng(0).standard_normal((2, 64, 16), np.float32)
        >>> q = k = v = da.from_array(x, chunks=(2, 32, 16))
        >>> out = distributed.attention(q, k, v, causal=True)
        >>> np.allclose(out.compute(), attnkit.attention(x, x, x, causal=True), atol=1e-5)
        True
    """
    result = graphs.forward(Job(q, k, v, options))
    return (result.out, result.lse) if check_flag("return_lse", return_lse) else result.out


def attention_vjp(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any
) -> tuple[Any, Callable[..., Gradients]]:
    """Attention on Dask arrays, and a function for its backward pass.

    The result and the gradients are lazy. Compute them together, or the forward pass runs again for each.

    Args:
        q, k, v, return_lse: As for `distributed.attention`.
        **options: The options that `distributed.attention` takes.

    Returns:
        `(result, backward)`, where `backward(d_out, d_lse=None, wrt=())` is as in `attnkit.attention_vjp`.

    Examples:
        >>> import dask, dask.array as da, numpy as np
        >>> from attnkit import distributed
        >>> x = np.random.default_rng(0).standard_normal((2, 64, 16), np.float32)
        >>> q = k = v = da.from_array(x, chunks=(2, 32, 16))
        >>> out, backward = distributed.attention_vjp(q, k, v, causal=True)
        >>> out, d_v = dask.compute(out, backward(da.ones_like(out)).v)
        >>> round(d_v.sum()), out.size  # equal, since each query's weights sum to 1
        (2048, 2048)
    """
    result = graphs.forward(job := Job(q, k, v, options, backward=True))

    def backward(d_out: Array, d_lse: Array | None = None, wrt: Any = ()) -> Gradients:
        return graphs.backward(job, result, d_out, d_lse, wrt)

    return (result.out, result.lse) if check_flag("return_lse", return_lse) else result.out, backward


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    wrt: Any = (),
    **options: Any,
) -> Gradients:
    """The backward pass on Dask arrays, from an `out` and `lse` that were persisted or stored.

    Args:
        d_out: The gradient of the loss with respect to `out`.
        q, k, v: The inputs of the forward pass.
        out, lse: What `distributed.attention(q, k, v, return_lse=True, **options)` returned.
        d_lse, wrt: As for `attnkit.attention_backward`.
        **options: Those of the forward pass, except `return_lse`.

    Returns:
        `Gradients` of lazy Dask arrays. Computing them raises FloatingPointError if the keys are in several chunks and
        some `abs(lse)` is above 512, which is too coarse to recover the weights. `attention_vjp` has no such limit.

    Examples:
        >>> import dask, dask.array as da, numpy as np
        >>> from attnkit import distributed
        >>> x = np.random.default_rng(0).standard_normal((2, 64, 16), np.float32)
        >>> q = k = v = da.from_array(x, chunks=(2, 32, 16))
        >>> out, lse = dask.persist(*distributed.attention(q, k, v, return_lse=True))
        >>> grads = distributed.attention_backward(da.ones_like(out), q, k, v, out, lse)
        >>> round(grads.v.sum().compute()), out.size  # equal, since each query's weights sum to 1
        (2048, 2048)
    """
    return graphs.backward(Job(q, k, v, options, backward=True), graphs.Result(out, lse), d_out, d_lse, wrt)
