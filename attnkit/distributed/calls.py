"""The public calls. They check their arguments and build a graph at once, and compute nothing."""

from collections.abc import Callable
from typing import Any

from attnkit.autodiff.vjp import Gradients
from attnkit.core.checks import check_flag
from attnkit.device.arrays import Array
from attnkit.distributed import graphs
from attnkit.distributed.job import Job


def attention(q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any) -> Any:
    """`attnkit.attention` as a lazy Dask array, for Dask arrays with NumPy or CuPy chunks.

    It takes the same options, in positions of the whole sequences, less packed sequences, pages, `indices` and `out`.
    A mask or a bias may be a Dask array too. Each task uses one core, unless the stage says otherwise.
    """
    result = graphs.forward(Job(q, k, v, options))
    return (result.out, result.lse) if check_flag("return_lse", return_lse) else result.out


def attention_vjp(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any
) -> tuple[Any, Callable[..., Gradients]]:
    """`attnkit.attention_vjp`, where the result and the gradients are lazy Dask arrays.

    Compute them together, or the forward pass runs again for each.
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
    """`attnkit.attention_backward` as lazy Dask arrays, from an `out` and `lse` that were persisted or stored."""
    return graphs.backward(Job(q, k, v, options, backward=True), graphs.Result(out, lse), d_out, d_lse, wrt)
