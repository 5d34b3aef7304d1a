"""The new tokens of a batch as it is generated, on each device."""

import functools

import numpy as np

from attnkit.device import arrays, cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.nn import sampling
from attnkit.nn.sampling import NOT_FINITE, SamplingParams

_THREADS = 1024
_State, _Params = (structs.struct("layers/sample.cu", name) for name in ("GenerationState", "SamplingParams"))


class GenerationState:
    """Its arrays stay where they are from one prompt to the next, so that a graph can use them again."""

    device = "cpu"

    def __init__(self, batch: int, capacity: int, params: SamplingParams) -> None:
        library, self.params = arrays.library(self.device), params
        self.tokens, self.uniforms = (library.zeros((batch, capacity), dtype) for dtype in (np.int64, np.float64))
        self.last_tokens, self.counts = library.empty((batch, 1), np.int64), library.empty(batch, np.int64)
        self.failed = library.empty(1, np.int32)

    def start(self, seed: int | None) -> None:
        if seed is not None:
            self.uniforms[...] = arrays.library(self.device).asarray(sampling.uniforms(seed, *self.uniforms.shape))
        self.counts.fill(0)
        self.failed.fill(0)

    def extend(self, logits: Array) -> None:
        """By one token, from (batch, vocab_size)."""
        step = self.counts[0]
        self.tokens[:, step] = self.last_tokens[:, 0] = self.params.sample(logits, self.uniforms[:, step])
        self.counts += 1

    def read(self, start: int, end: int) -> np.ndarray:
        """The tokens of those steps, on the host."""
        if self.failed[0]:
            raise FloatingPointError(NOT_FINITE)
        return np.array(arrays.to_numpy(self.tokens[:, start:end]))


class GpuGenerationState(GenerationState):
    device = "gpu"

    def extend(self, logits: Array) -> None:
        """Each row of logits must start on 16 bytes, and be padded to them."""
        state = _State(
            tokens=self.tokens.data.ptr,
            uniforms=self.uniforms.data.ptr,
            last_tokens=self.last_tokens.data.ptr,
            counts=self.counts.data.ptr,
            failed=self.failed.data.ptr,
            capacity=self.tokens.shape[1],
        )
        sample_function(cuda_runtime.current_gpu(), logits.dtype)(
            len(logits),
            all_logits=logits.data.ptr,
            row_stride=logits.strides[0] // logits.itemsize,
            vocab_size=logits.shape[1],
            state=state,
            params=_Params(**self.params._asdict()),
        )


@functools.cache
def sample_function(gpu: Gpu, dtype: np.dtype) -> launch.Function:
    program = Program.of("layers/sample.cu", gpu.architecture, element=dtype.name, threads=_THREADS)
    return launch.Function(program, "sample", _THREADS, pdl=True)
