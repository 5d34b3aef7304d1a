"""Arrays, views and problems to test with."""

from pathlib import Path

import numpy as np

import attnkit
from attnkit.arguments.call import check_call
from attnkit.arguments.tracing import traced
from attnkit.device import arrays
from attnkit.verify.cases import VARIANTS, Shape

PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text("utf-8").split())  # a text that does not change


def problem(dtype, dim, v_dim=None, batch=1, length=4, **options):
    q, v = (np.zeros((batch, 1, length, size), dtype) for size in (dim, v_dim or dim))
    return traced(check_call(q, q, v, **options)).problem


def kernel_of(stage, traced, op="forward"):
    """The kernel that a stage has for that problem. A user's is given without the limits that it declares."""
    stage = attnkit.stage(stage)
    listed = stage.own_kernels() if stage.is_custom else stage.kernels()
    return next(
        kernel
        for kernel in listed
        if kernel.op == op and traced.dtype in kernel.dtypes and kernel.max_dim >= max(traced.dim, traced.v_dim)
    )


def program_of(stage, traced, gpu):
    return kernel_of(stage, traced).programs(traced, gpu)[0]


def on(device, *values):
    return [arrays.library(device).asarray(value) for value in values]


def host(array):
    return arrays.to_numpy(array)


def _shifted(array, byte_offset):
    """A copy that starts `byte_offset` bytes into an allocation."""
    library = arrays.library(arrays.device_of(array))
    raw = library.zeros(array.nbytes + byte_offset, np.uint8)[byte_offset:]
    raw[...] = array.ravel().view(np.uint8)
    if library is np:
        return np.ndarray(array.shape, array.dtype, raw)
    return library.ndarray(array.shape, array.dtype, raw.data)


VIEWS = {
    "transposed": lambda x: x.transpose(3, 2, 1, 0).copy().transpose(3, 2, 1, 0),
    "heads-inside": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "reversed-rows": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "reversed-columns": lambda x: x[..., ::-1].copy()[..., ::-1],
    "every-other": lambda x: x.repeat(2, 2).repeat(2, 3)[:, :, ::2, ::2],
    "one-element-in": lambda x: _shifted(x, x.itemsize),
    "two-elements-in": lambda x: _shifted(x, 2 * x.itemsize),
    "one-byte-in": lambda x: _shifted(x, 1),
}


def paged(k, v, lengths, page_size):
    """Shuffled pages that are NaN wherever they are unused, and a table whose unused entries are out of range."""
    batch, heads, rows, _ = k.shape
    width = -(-rows // page_size)
    table = np.random.default_rng(0).permutation(batch * width + 2)[: batch * width].reshape(batch, width)
    pools = [np.full((batch * width + 2, heads, page_size, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for b, length in enumerate(lengths):
        entry, row = np.divmod(np.arange(length), page_size)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[b, entry], :, row] = x[b, :, :length].swapaxes(0, 1)
        table[b, -(-length // page_size) :] = [-1, 2**40][b % 2]
    return *pools, table


def random_call(generator, dtype, longest=(400, 400)):
    """Inputs, and a random combination of options."""
    batch, kv_heads, group = generator.integers(1, 4, 3).tolist()
    shape = Shape(batch, kv_heads * group, kv_heads, *generator.integers(1, longest).tolist(), 64, 64)
    layout, packed = generator.choice(["bhld", "blhd"]).item(), generator.random() < 0.4
    arrays = shape._replace(batch=1) if packed else shape
    inputs, options = arrays.random_inputs(dtype, layout), {"layout": layout}
    for name in generator.choice([name for name in VARIANTS if name not in ("lengths", "everything")], 3):
        options |= VARIANTS[name](arrays)
    if packed:
        inputs = [x[0] for x in inputs]
        for name, rows in (("cu_seqlens_q", shape.q_len), ("cu_seqlens_k", shape.kv_len)):
            options[name] = [0, *np.sort(generator.integers(0, rows + 1, batch)).tolist()]
    elif generator.random() < 0.5:
        options["q_lengths"], options["kv_lengths"] = (generator.integers(0, n + 1, batch) for n in shape[3:5])
    if generator.random() < 0.3:
        options["q_offset"], options["kv_offset"] = generator.integers(-100, 100, (2, batch))
    return inputs, options


def normal_like(array, seed=7):
    values = np.random.default_rng(seed).standard_normal(array.shape).astype(array.dtype)
    return on(arrays.device_of(array), values)[0]
