"""Turn the emulator on: at a user's request, or by itself where a GPU stage has no GPU."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from attnkit.core.checks import check_flag, check_number
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.emulator.cupy_like.gpu import CARDS
from attnkit.gpu.stages import GpuStage
from attnkit.lab.results.counts import Counts
from attnkit.utils.errors import UnsupportedError

H100 = 9.0


class Emulator:
    """An emulated GPU, as `with lab.emulator() as gpu` gives it.

    Examples:
        >>> import numpy as np, attnkit
        >>> with attnkit.lab.emulator(count=True) as gpu:
        ...     q = k = v = gpu.asarray(np.ones((32, 16), np.float32))
        ...     out = attnkit.attention(q, k, v, stage="gpu.tiled").get()
        >>> np.allclose(out, 1), list(gpu.counts.kernels)
        (True, ['tiled_scores', 'tiled_softmax', 'tiled_output'])
    """

    def __init__(self, counters: dict[Any, Any] | None) -> None:
        self._library, self._name, self._counters = cuda_runtime.cupy(), cuda_runtime.current_gpu().name, counters

    def asarray(self, values: Any) -> Array:
        """A copy in the emulated GPU's memory, which stands for a CuPy array. Its `get()` copies it back.

        Args:
            values: An array or a list.
        """
        return self._library.asarray(arrays.as_array("values", values) if arrays.is_array(values) else values)

    @property
    def counts(self) -> Counts:
        """The `Counts` of all the kernels that have run so far. It needs `lab.emulator(count=True)`."""
        if self._counters is None:
            raise ValueError("nothing was counted; use lab.emulator(count=True)")
        return Counts({("All kernels", f"the {self._name}"): list(self._counters.values())})

    def __repr__(self) -> str:
        return f"<{self._name}>"


@contextlib.contextmanager
def emulator(capability: float = H100, *, count: bool = False) -> Iterator[Emulator]:
    """A context in which the GPU stages run on the CPU, from their real CUDA source. It needs the extra `emulator`.

    A call that names a GPU stage may then be given NumPy arrays, and returns them. A race, an access out of bounds or a
    deadlock raises `KernelError`. It is meant for small shapes, and gives no timings.

    Args:
        capability: The compute capability of the card: 7.0 (V100), 7.5 (T4), 8.0 (A100), 8.6, 8.9, 9.0 (H100), 10.0
            or 12.0.
        count: Count the sectors, bank conflicts and barriers of each line of source, in `Emulator.counts`.

    Yields:
        The `Emulator`.

    Raises:
        UnsupportedError: NVRTC is missing, or cannot compile for that card.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 32, 16), np.float32)
        >>> with attnkit.lab.emulator():
        ...     out = attnkit.attention(q, k, v, stage="gpu.tiled")
        >>> np.allclose(out, attnkit.reference.attention(q, k, v), atol=1e-5)
        True
    """
    number = check_number("capability", capability)
    if not (known := next((each for each in CARDS if number in (each, each / 10)), None)):
        raise ValueError(f"capability must be one of {', '.join(str(each / 10) for each in CARDS)}, got {capability}")
    with cuda_runtime.using(-known), contextlib.ExitStack() as stack:
        if reason := cuda_runtime.what_is_missing() or cuda_runtime.why_nvrtc_does_not_suit(cuda_runtime.current_gpu()):
            raise UnsupportedError(f"the emulator, which is the extra '.[emulator]', cannot run: {reason}")
        from attnkit.device import emulated_driver

        counters: dict[Any, Any] | None = {} if check_flag("count", count) else None
        if counters is not None:
            stack.enter_context(emulated_driver.counting(counters))
        yield Emulator(counters)


def is_needed(stages: Iterable[Stage | None]) -> bool:
    """Whether one of them is written in CUDA, and there is no GPU for it."""
    return any(isinstance(stage, GpuStage) for stage in stages) and bool(cuda_runtime.what_is_missing())


@contextlib.contextmanager
def where_needed(stage: Stage | None) -> Iterator[str]:
    """Emulates an H100 if the stage has no GPU. It gives a note for the user, if the stage will be emulated."""
    reason = f", because {cuda_runtime.what_is_missing()}" if is_needed([stage]) else ""
    with emulator() if reason else contextlib.nullcontext():
        is_emulated = stage and stage.device == "gpu" and cuda_runtime.is_emulating()
        yield f"On the CPU, as an {cuda_runtime.current_gpu().name}{reason}." if is_emulated else ""
