"""The passes as callbacks of XLA's, which run on its own buffers and stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from attnkit.device import arrays, cuda_runtime, dlpack, launch
from attnkit.device.arrays import Array
from attnkit.interop import passes


class Settings(NamedTuple):
    constants: passes.Constants
    layout: str
    wide: tuple[tuple[int, np.dtype], ...]  # the number and dtype of each of the recipe's arrays that is `Words`


# Under `jit`, a call that repeats outside any other `jit` is not compiled again.
@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(settings: Settings, row_count: int, *inputs: jax.Array) -> Sequence[jax.Array]:
    (q, _, v, *_), constants = inputs, settings.constants
    out_shape, lse_shape = passes.result_shapes(q.shape, v.shape, settings.layout)
    rows = jax.ShapeDtypeStruct((row_count, *lse_shape), jnp.promote_types(q.dtype, jnp.float32))
    results = [jax.ShapeDtypeStruct(out_shape, q.dtype), rows]
    return _call(lambda given, outputs: passes.forward(constants, _widened(settings, given), outputs), inputs, results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward(settings: Settings, wanted: tuple[int, ...], d_lse: Any, *given: jax.Array) -> Sequence[jax.Array]:
    """`given` are d_out, the forward pass's two results, and its inputs."""

    def run(found: list[Array], outputs: list[Array]) -> None:
        (d_out, out, rows, *inputs), its_d_lse = found[: len(given)], None if d_lse is None else found[-1]
        inputs = [d_out, its_d_lse, out, rows, *_widened(settings, inputs)]
        passes.backward(settings.constants, inputs, wanted, outputs)

    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*given[3:6], *(given[6 + i] for i in wanted))]
    return _call(run, given if d_lse is None else (*given, d_lse), results)


@functools.partial(jax.jit, static_argnums=0)
def jvp(settings: Settings, tangents: Sequence[jax.Array | None], *given: jax.Array) -> Sequence[jax.Array]:
    """The tangents of the result and of `lse`. `given` are those two, and the forward pass's inputs."""
    (out, lse, *inputs), present = given, [x for x in tangents if x is not None]

    def run(found: list[Array], outputs: list[Array]) -> None:
        arrays = iter(found[len(inputs) :])
        its_tangents = [None if x is None else next(arrays) for x in tangents]
        passes.tangents(settings.constants, [*its_tangents, *_widened(settings, found[: len(inputs)])], outputs)

    results = [jax.ShapeDtypeStruct(out.shape, out.dtype), jax.ShapeDtypeStruct((1, *lse.shape), lse.dtype)]
    *_, t_out, t_rows = _call(run, [*inputs, *present], 2 * results)
    return t_out, t_rows[0]


def _widened(settings: Settings, inputs: list[Array]) -> list[Array]:
    dtypes = {3 + number: dtype for number, dtype in settings.wide}
    return [x.view(dtypes[index])[..., 0] if index in dtypes else x for index, x in enumerate(inputs)]


def varying_alike(values: Sequence[jax.Array], like: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, marks each value as varying along every axis of the mesh along which any of `like` does."""
    axes = frozenset[str]().union(*(jax.typeof(x).manual_axis_type.varying for x in like))
    missing = (axes - jax.typeof(x).manual_axis_type.varying for x in values)
    return [jax.lax.pcast(x, tuple(new), to="varying") if new else x for x, new in zip(values, missing, strict=True)]


def _call(run: Callable[[list[Array], list[Array]], None], inputs: Sequence[jax.Array], results: list[Any]) -> Any:
    """Each `vmap` puts one more axis in front of every buffer. It has length 1 in an input that is not mapped."""

    def callback(context: Any, output_buffers: Any, *input_buffers: Any) -> None:
        with _running_in(context, output_buffers[0]):
            given, outputs = ([*map(_as_array, buffers)] for buffers in (input_buffers, output_buffers))
            for index in np.ndindex(outputs[0].shape[: outputs[0].ndim - len(results[0].shape)]):
                run([_part(x, index) for x in given], [_part(x, index) for x in outputs])

    return varying_alike(buffer_callback(callback, results, vmap_method="expand_dims")(*inputs), inputs)


def _part(array: Array, index: tuple[int, ...]) -> Array:
    return array[*(min(at, size - 1) for at, size in zip(index, array.shape, strict=False)), ...]


def _as_array(buffer: Any) -> Array:
    return np.asarray(buffer) if dlpack.gpu_of(buffer) is None else arrays.as_array("a buffer of XLA's", buffer)


@contextlib.contextmanager
def _running_in(context: Any, buffer: Any) -> Iterator[None]:
    gpu_id = dlpack.gpu_of(buffer)
    with cuda_runtime.using(gpu_id), contextlib.nullcontext() if gpu_id is None else launch.using(context.stream, None):
        yield
