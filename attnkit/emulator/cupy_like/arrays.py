"""Arrays in an emulated GPU's memory. NumPy does their arithmetic, but like CuPy's they are not NumPy's arrays."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from attnkit.emulator.memory import Allocation

_IN_PLACE = ("fill", "sort", "copyto", "put")


class MemoryPointer:
    def __init__(self, gpu: Any, mem: Allocation, ptr: int) -> None:
        self._gpu, self.device_id, self.mem, self.ptr = gpu, gpu.id, mem, ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self._gpu, self.mem, self.ptr + offset)

    def memset_async(self, value: int, size: int, stream: Any = None) -> None:
        self._gpu.queue(functools.partial(self.mem.bytes[self.ptr - self.mem.ptr :][:size].fill, value))


class Array(NDArrayOperatorsMixin):
    """Each emulated GPU has a subclass, which stands for `cupy.ndarray`."""

    gpu: ClassVar[Any]

    def __init__(
        self, shape: Any, dtype: Any = float, memptr: MemoryPointer | None = None, strides: Any = None
    ) -> None:
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        self.data = data = memptr or self.gpu.allocate(size)
        self._values = np.ndarray(shape, dtype, data.mem.bytes, data.ptr - data.mem.ptr if size else 0, strides)

    @classmethod
    def copy_of(cls, values: Any) -> "Array":
        """A new array whose axes lie in memory in the same order."""
        values = np.asarray(values)
        made = cls(values.shape, values.dtype, None, np.empty_like(values).strides if values.size else None)
        made._values[...] = values
        return made

    @classmethod
    def apply(cls, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a function of NumPy's on the arrays' values. While a graph is captured, each replay does."""
        inputs: list[Array] = []
        call = functools.partial(function, *_unwrapped(arguments, inputs), **_unwrapped(keywords, inputs))
        if (out := keywords.get("out")) is not None or getattr(function, "__name__", "") in _IN_PLACE:
            cls.gpu.queue(call)
            return out[0] if isinstance(out, tuple) else out
        with np.errstate(all="ignore"):
            return cls._wrapped(call(), inputs, call)

    @classmethod
    def _wrapped(cls, result: Any, inputs: list["Array"], compute: Callable[[], Any]) -> Any:
        if isinstance(result, (tuple, list)):
            parts = (cls._wrapped(x, inputs, lambda i=i: compute()[i]) for i, x in enumerate(result))  # type: ignore[misc]
            return tuple(parts)
        if not isinstance(result, (np.ndarray, np.generic)):
            return result
        result = np.asarray(result)
        for each in inputs:
            if result is each._values:
                return each
            if 0 <= result.ctypes.data - (memory := each.data.mem).ptr <= memory.size:
                view = object.__new__(cls)
                view._values, view.data = result, MemoryPointer(cls.gpu, memory, result.ctypes.data)
                return view
        made = cls.copy_of(result)
        if cls.gpu.is_capturing():
            cls.gpu.queue(lambda: np.copyto(made._values, compute()))
        return made

    def get(self) -> np.ndarray:
        """A copy on the host."""
        if self.gpu.is_capturing():
            raise RuntimeError("an array cannot be read back while a graph is captured")
        return np.array(self._values, order="C")

    def set(self, values: np.ndarray) -> None:
        self[...] = values

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self._values, name)):
            return functools.partial(self.apply, getattr(np.ndarray, name), self)
        return self.apply(operator.attrgetter(name), self) if isinstance(found, np.ndarray) else found

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        return self.apply(operator.getitem, self, key if any(x is ... for x in key) else (*key, ...))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.gpu.queue(functools.partial(operator.setitem, *_unwrapped((self, key, value), [])))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(each, np.ndarray) and each.ndim for each in inputs):
            raise TypeError("a NumPy array cannot be combined with an array of the emulated GPU; use asarray or get")
        return self.apply(getattr(ufunc, method), *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self.apply(function, *arguments, **keywords)

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("an array of the emulated GPU does not become a NumPy array by itself; call its get()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.gpu.id  # kDLCUDA

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __repr__(self) -> str:
        return repr(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("asarray", self.get()), (self.gpu,)


def _unwrapped(value: Any, found: list[Array]) -> Any:
    if isinstance(value, Array):
        found.append(value)
        return value._values
    if type(value) is dict:
        return {key: _unwrapped(each, found) for key, each in value.items()}
    return type(value)(_unwrapped(each, found) for each in value) if type(value) in (tuple, list) else value
