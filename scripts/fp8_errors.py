"""The relative RMS errors of `gpu.fp8` on hard inputs, beside FlashAttention-3's fp8 kernel where that is installed.

Each argument is a further .npz file of q, k and v, such as those of `model.qkv`, which is run with a causal mask.
"""

import sys

import numpy as np

from attnkit import lab
from attnkit.device.formats import BFLOAT16


def report(name: str, inputs: list[np.ndarray], causal: bool = False) -> None:
    run = lab.compare(["gpu.fp8", "flash3_fp8"], inputs=[x.astype(BFLOAT16) for x in inputs], causal=causal, num_runs=1)
    print(f"{name}:", ", ".join(f"{x.name} {x.error:.2%}" for x in run.results if not x.skipped))


def main() -> None:
    generator = np.random.default_rng(0)
    q, k, v = generator.standard_normal((3, 1, 2, 2048, 128))
    report("normal", [q, k, v])
    report("keys with a mean 30 times their spread", [q, k + 30 * generator.standard_normal(128), v])
    report(
        "one in 1000 ten times as large", [x * np.where(generator.random(x.shape) < 0.001, 10, 1) for x in (q, k, v)]
    )
    k, v = generator.standard_normal((2, 1, 1, 2**17, 128))
    report("131,072 equal weights, on values with a mean of 1", [0 * q[:, :1, :256], k, v + 1])
    for path in sys.argv[1:]:
        with np.load(path) as file:
            report(path, [file[name] for name in "qkv"], causal=True)


if __name__ == "__main__":
    main()
