"""Find CuPy, NVRTC and the current GPU on first use, or say what is missing and how to get it."""

import functools
import shutil
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NamedTuple

from attnkit.errors import UnsupportedError

_INSTALL = "run pip install '.[cuda12]' in a clone of attnkit, or '.[cuda13]' for CUDA 13"


class Gpu(NamedTuple):
    name: str
    capability: int  # compute capability times ten: 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    memory_bytes: int


@functools.cache
def cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(f"CuPy cannot be imported ({str(error).strip()}); {_INSTALL}") from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise UnsupportedError(
            f"CuPy finds no usable GPU ({error}); it needs an NVIDIA GPU and a current NVIDIA driver, "
            "which you can check with nvidia-smi"
        ) from error
    return cupy


@functools.cache
def nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library itself is loaded by the first call
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(f"NVRTC, the CUDA compiler, cannot be loaded ({error}); {_INSTALL}") from error
    return nvrtc


@functools.cache
def what_is_missing() -> str | None:
    """None if kernels can be compiled and run here."""
    try:
        cupy()
        nvrtc()
    except UnsupportedError as error:
        return str(error)
    return None


@functools.cache
def architectures() -> list[int]:
    """The compute capabilities that the installed NVRTC compiles for."""
    return list(nvrtc().nvrtcGetSupportedArchs()[1])


def find_tool(name: str, how_to_get_it: str) -> str:
    """One of NVIDIA's programs: on the PATH, or else in a wheel or a toolkit."""
    if found := shutil.which(name):
        return found
    nvrtc()
    from cuda.pathfinder import find_nvidia_binary_utility

    if found := find_nvidia_binary_utility(name):
        return found
    raise UnsupportedError(f"{name} is not installed, or not on the PATH; {how_to_get_it}")


def current_gpu_id() -> int:
    return cupy().cuda.runtime.getDevice()


def using(gpu_id: int | None) -> AbstractContextManager[object]:
    """A context in which that GPU is the current one."""
    return nullcontext() if gpu_id is None or gpu_id == current_gpu_id() else cupy().cuda.Device(gpu_id)


def is_capturing() -> bool:
    return cupy().cuda.get_current_stream().is_capturing()


def current_gpu() -> Gpu:
    return _describe(current_gpu_id())


@functools.cache
def _describe(gpu_id: int) -> Gpu:
    properties = cupy().cuda.runtime.getDeviceProperties(gpu_id)
    return Gpu(
        name=properties["name"].decode(),
        capability=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        l2_bytes=properties["l2CacheSize"],
        memory_bytes=properties["totalGlobalMem"],
    )
