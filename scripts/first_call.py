"""Time the first `attention` call of a process, with empty caches and then with full ones."""

import os
import subprocess
import sys
import tempfile

import attnkit

CALL = """
import time, attnkit, ml_dtypes, {library} as xp
x = xp.ones((1, 8, 512, {dim}), "float32").astype({dtype})
start = time.perf_counter()
attnkit.attention(x, x, x, causal=True)
print(time.perf_counter() - start)
"""


def seconds(code: str, cache: str) -> float:
    environment = {**os.environ, "ATTNKIT_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    libraries = {"numpy" if stage.device == "cpu" else "cupy" for stage in attnkit.stages()}
    for library in sorted(libraries):
        for dtype, dim in (("xp.float32", 128), ("ml_dtypes.bfloat16", 256)):
            code = CALL.format(library=library, dtype=dtype, dim=dim)
            with tempfile.TemporaryDirectory() as cache:
                cold, cached = seconds(code, cache), seconds(code, cache)
            print(f"{library} {dtype.split('.')[1]}, dim {dim}: {cold:.2f} s to compile, {cached:.2f} s from the cache")


if __name__ == "__main__":
    main()
