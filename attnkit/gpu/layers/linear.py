"""`activation(x @ weight.T + bias)` on the GPU, by whichever of three kernels in cuda_src/layers suits the rows."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.layers import Activation, NormWeights
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.gpu.abi.tensors import TensorArgument
from attnkit.gpu.codegen import wgmma
from attnkit.gpu.layers import norm
from attnkit.utils.sizes import ceil_div

# Both sides of a weight are padded to a multiple of this, so that every row is whole runs of 16 bytes.
GROUP = structs.constant("layers/activation.cuh", "GATE_GROUP")
WIDEST_TILE = 256  # the bias is padded to this
_THREADS, _HOPPER_THREADS = 128, 384
_BLOCK_ROWS, _WARP_ROWS = 128, 16
_VECTOR_ROWS, _MAX_STEP_ROWS = 16, 32
# Each block repeats a fused norm, and keeps its weights and its result in shared memory.
_MAX_FUSED_ROWS, _MAX_FUSED_BYTES = 2, 40 * 1024
_Sizes = structs.struct("layers/linear_hopper.cu", "Sizes")


class Weights(NamedTuple):
    matrix: Array  # (outputs, inputs), padded. For SwiGLU its rows are interleaved, as activation.cuh says.
    bias: Array  # in the accumulator's dtype
    has_bias: bool
    activation: Activation

    @property
    def outputs(self) -> int:
        return len(self.matrix) // (2 if self.activation == "swiglu" else 1)

    @property
    def vector_threads(self) -> int:
        """A layer that narrows has few blocks with many inputs each, so those get more warps."""
        return 2 * norm.THREADS if self.matrix.shape[1] > len(self.matrix) else norm.THREADS


def apply(x: Array, weights: Weights, is_step: bool) -> Array:
    """`x` is contiguous, (rows, inputs). `is_step` says that each row is another sequence's only token.

    That chooses the kernel, rather than the number of rows, so that a sequence gets the same bits in any small batch.
    """
    gpu, rows = cuda_runtime.current_gpu(), len(x)
    if not rows:
        return launch.scratch((0, weights.outputs), x.dtype)
    if suits_hopper(x.dtype, gpu) and not (is_step and rows <= _MAX_STEP_ROWS):
        return _on_hopper(gpu, x, weights)
    if rows <= (_MAX_STEP_ROWS if is_step else _VECTOR_ROWS) or cuda_runtime.is_capturing():  # a graph has no BLAS
        return _by_vectors(x, weights, norm.Norm(x=x.data.ptr))
    return _by_blas(gpu, x, weights)


def fuses_norm(x: Array, of_norm: NormWeights, weights: Weights) -> bool:
    """Whether `apply_after_norm` takes this step."""
    rows, inputs = x.size // x.shape[-1], weights.matrix.shape[1]
    shared_bytes = x.nbytes + of_norm.weight.nbytes * (1 if of_norm.bias is None else 2)
    is_alike = x.shape[-1] == inputs and weights.vector_threads == norm.THREADS
    return 0 < rows <= _MAX_FUSED_ROWS and shared_bytes <= _MAX_FUSED_BYTES and is_alike


def apply_after_norm(x: Array, residual: Array | None, of_norm: NormWeights, weights: Weights) -> tuple[Array, Array]:
    """The product with the normalised `x + residual`, and that sum."""
    argument, total = norm.argument(x, residual, of_norm)
    return _by_vectors(x, weights, argument, norm.kind(of_norm), residual is not None), total


def suits_hopper(dtype: np.dtype, gpu: Gpu) -> bool:
    return gpu.capability == wgmma.CAPABILITY and dtype in TENSOR_CORE_DTYPES


@functools.cache
def vector_function(
    gpu: Gpu,
    dtype: np.dtype,
    activation: Activation,
    rows: int,
    inputs: int,
    threads: int,
    norm_kind: str,
    has_residual: bool,
) -> launch.Function:
    program = Program.of(
        "layers/linear_vector.cu",
        gpu.architecture,
        activation=str(activation).upper(),
        rows=rows,
        sums="TensorCoreSums" if gpu.capability >= 80 and dtype in TENSOR_CORE_DTYPES else "SimtSums",
        norm_is_fused=norm_kind != "NO_NORM",
        **norm.macros(dtype, inputs, norm_kind, has_residual) | {"threads": threads},
    )
    return launch.Function(program, "linear_vector", threads, pdl=True)


def _by_vectors(x: Array, weights: Weights, argument: Any, kind: str = "NO_NORM", has_residual: bool = False) -> Array:
    inputs, outputs = x.shape[-1], weights.outputs
    out = launch.scratch((rows := x.size // inputs, outputs), x.dtype)
    block_rows, gpu = min(1 << (rows - 1).bit_length(), _VECTOR_ROWS), cuda_runtime.current_gpu()
    vector_function(gpu, x.dtype, weights.activation, block_rows, inputs, weights.vector_threads, kind, has_residual)(
        ceil_div(rows, block_rows) * outputs // GROUP,
        norm=argument,
        weight=weights.matrix.data.ptr,
        bias=weights.bias.data.ptr,
        out=out.data.ptr,
        rows=rows,
        outputs=outputs,
    )
    return out


@functools.cache
def activation_function(gpu: Gpu, dtype: np.dtype, activation: Activation) -> launch.Function:
    macros = {"element": dtype.name, "activation": str(activation).upper(), "threads": _THREADS}
    program = Program.of("layers/bias_activation.cu", gpu.architecture, **macros)
    return launch.Function(program, "bias_activation", _THREADS)


def _by_blas(gpu: Gpu, x: Array, weights: Weights) -> Array:
    product = x.dot(weights.matrix.T)
    if not (weights.has_bias or weights.activation):
        return product
    out = launch.scratch((len(x), weights.outputs), x.dtype) if weights.activation == "swiglu" else product
    activation_function(gpu, x.dtype, weights.activation)(
        ceil_div(out.size // GROUP, _THREADS),
        product=product.data.ptr,
        bias=weights.bias.data.ptr,
        out=out.data.ptr,
        groups=out.size // GROUP,
        groups_per_row=weights.outputs // GROUP,
    )
    return out


@functools.cache
def hopper_function(gpu: Gpu, dtype: np.dtype, activation: Activation, columns: int, cluster: int) -> launch.Function:
    macros = {
        "element": dtype.name,
        "activation": str(activation).upper(),
        "block_columns": columns,
        "cluster": cluster,
    }
    program = Program.of("layers/linear_hopper.cu", gpu.own_architecture, wgmma.header(dtype, columns), **macros)
    return launch.Function(program, "linear_hopper", _HOPPER_THREADS, pdl=True)


def hopper_tiles(gpu: Gpu, rows: int, outputs: int, activation: Activation) -> tuple[int, int, int]:
    """The columns of a tile of the product, the blocks of a cluster, and the number of tiles."""
    cluster = 2 if rows > _BLOCK_ROWS else 1
    row_tiles = ceil_div(rows, cluster * _BLOCK_ROWS) * cluster

    def cost(columns: int) -> int:
        """Waves of tiles, each as long as its loads."""
        return ceil_div(row_tiles * ceil_div(outputs, columns), gpu.multiprocessors) * (columns + _BLOCK_ROWS)

    columns = min((WIDEST_TILE, 128) if activation == "swiglu" else (WIDEST_TILE, 128, 64), key=cost)
    return columns, cluster, row_tiles * ceil_div(outputs, columns)


@functools.cache
class _Matrices(threading.local):
    """The arguments of the products with one shape of weight, which keep their tensor maps from call to call."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, int]) -> None:
        self.x, self.weight, self.out = TensorArgument(), TensorArgument(), TensorArgument()


def _on_hopper(gpu: Gpu, x: Array, weights: Weights) -> Array:
    (rows, inputs), weight, matrices = x.shape, weights.matrix, _Matrices(x.dtype, weights.matrix.shape)
    columns, cluster, tiles = hopper_tiles(gpu, rows, len(weight), weights.activation)
    out = launch.scratch((rows, weights.outputs), x.dtype)
    for argument, matrix in ((matrices.x, x), (matrices.weight, weight), (matrices.out, out)):
        argument.point_at(matrix[None, None])
    hopper_function(gpu, x.dtype, weights.activation, columns, cluster)(
        min(tiles, gpu.multiprocessors // cluster * cluster),
        x=matrices.x.tensor_map(_BLOCK_ROWS),
        weight=matrices.weight.tensor_map(columns // cluster),
        out=matrices.out.tensor_map(_WARP_ROWS),
        bias=weights.bias.data.ptr,
        sizes=_Sizes(rows=rows, inputs=inputs, outputs=len(weight)),
    )
    return out
