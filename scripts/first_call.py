"""Time the first `attention` call of a process, with empty caches and then with full ones."""

import os
import subprocess
import sys
import tempfile

import attnkit

# attnkit imports its compiler during the first call. Here that import is timed apart.
CALL = """
import time, attnkit, ml_dtypes, {library} as xp
x = xp.ones((1, 8, 512, {dim}), "float32").astype({dtype})
start = time.perf_counter()
import {compiler}
imported = time.perf_counter()
attnkit.attention(x, x, x, causal=True)
print(imported - start, time.perf_counter() - imported)
"""
LIBRARIES = {"cpu": ("numpy", "numba"), "gpu": ("cupy", "cuda.bindings.nvrtc")}


def import_and_call_seconds(code: str, cache: str) -> list[float]:
    environment = {**os.environ, "ATTNKIT_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return list(map(float, subprocess.check_output([sys.executable, "-c", code], env=environment).split()))


def main() -> None:
    for device in sorted({stage.device for stage in attnkit.stages()}):
        library, compiler = LIBRARIES[device]
        for dtype, dim in (("xp.float32", 128), ("ml_dtypes.bfloat16", 256)):
            code = CALL.format(library=library, compiler=compiler, dtype=dtype, dim=dim)
            with tempfile.TemporaryDirectory() as cache:
                _, cold = import_and_call_seconds(code, cache)
                importing, cached = import_and_call_seconds(code, cache)
            print(
                f"{device} {dtype.split('.')[1]}, dim {dim}: {cold:.2f} s to compile, {cached:.2f} s from the cache,"
                f" after {importing:.2f} s to import {compiler}"
            )


if __name__ == "__main__":
    main()
