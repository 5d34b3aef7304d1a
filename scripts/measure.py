"""Renew the saved runs in docs/runs, from which scripts/figures.py writes the tables of the manual.

python scripts/measure.py gpu                    # every run of that kind of machine
python scripts/measure.py large_cpu cpu decode   # or some
"""

import argparse
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "docs" / "runs"
_LONG = "--seq_len 8192 --batch_size 2 --head_dim 64 128 256 --dtype bfloat16"
_FEW_QUERIES = "--seq_len 1 32 --kv_len 131072 --num_heads 32 --kv_heads 8 --batch_size 1 --dtype bfloat16"
_ATOMICS = "gpu.mma gpu.hopper gpu.hopper:atomics=1"

# Each run's name, and its flags of `python -m attnkit.bench`.
_ON_GPU = {
    "ladder": "--seq_len 2048 --time_limit 20 --rivals",
    "forward": "--grid gpu --stages gpu.hopper gpu.mma adapter.gpu --rivals cudnn flash3 flash2",
    "float16": "--grid gpu --dtype float16 --rivals cudnn",
    "sustained": "--grid gpu --sustained --rivals cudnn --num_runs 2",
    "backward": f"--grid gpu --backward --stages {_ATOMICS} adapter.gpu --rivals cudnn flash2",
    "float32": "--grid gpu --dtype float32 --stages gpu.mma --rivals efficient",
    "float32_backward": "--seq_len 4096 --head_dim 64 128 256 --dtype float32 --backward --stages gpu.mma "
    "--rivals efficient",
    "models": "--grid models --rivals",
    "models_backward": "--grid models --backward --rivals",
    "odd": "--grid odd --rivals cudnn flash2",
    "small_calls": "--small_calls --device gpu",
    "fp8": "--grid fp8 --stages gpu.hopper gpu.fp8 --rivals flash3_fp8",
    "wide": "--grid wide --rivals sdpa",
    "wide_backward": "--grid wide --backward --rivals sdpa",
    "latent": "--grid latent --rivals flash3",
    "sparse": "--grid sparse --rivals flex",
    "sparse_backward": "--grid sparse --backward --rivals flex",
    "variants": "--grid variants --rivals flex cudnn",
    "variants_backward": "--grid variants --backward --rivals flex cudnn",
    "scores": "--grid scores --rivals flex",
    "scores_backward": "--grid scores --backward --rivals flex",
    "jvp": f"--jvp --device gpu {_LONG}",
    "stats": f"--stats --device gpu {_LONG}",
    "stats_few_queries": f"--stats --device gpu {_FEW_QUERIES}",
    "stats_float32": "--stats --device gpu --seq_len 4096 --head_dim 64 128 --dtype float32",
    "decode": "--decode --device gpu --rivals cudnn --num_runs 15",
    "cache": "--grid cache",
    "llama": "--model llama-3.2-1b --device gpu --rivals",
    "gpt2": "--model --device gpu --rivals",
    "memory": "--stages gpu.hopper gpu.mma --batch_size 1 --num_heads 8 --seq_len 131072 --causal --dtype bfloat16",
}
_ON_CPU = {
    "cpu": "--grid cpu --rivals --num_runs 9",
    "bfloat16": "--grid cpu --dtype bfloat16 --rivals --num_runs 5",
    "backward": "--grid cpu --backward --rivals",
    "wide": "--grid wide_cpu --rivals",
    "sparse": "--grid sparse_cpu",
    "jvp": "--jvp --device cpu --seq_len 2048 --head_dim 64 128",
    "stats": "--stats --device cpu --seq_len 2048 --head_dim 64 128",
    "decode": "--decode --device cpu --rivals torch --num_runs 15",
    "smollm2": "--model smollm2-135m --device cpu --dtype float32 bfloat16 --rivals",
    "threads": "--stages cpu.parallel:threads=1 cpu.parallel:threads=2 --seq_len 2048 --num_runs 15",
    "memory": "--stages cpu.parallel --num_heads 1 --seq_len 32768 --causal",
    "dask": "--distributed --device cpu --workers 1 2",
}
_ON_MANY_CORES = {name: _ON_CPU[name] for name in ("cpu", "bfloat16", "backward", "decode")}
RUNS = {"gpu": _ON_GPU, "large_cpu": _ON_MANY_CORES, "small_cpu": _ON_CPU}


def flags_of(machine: str, name: str) -> list[str]:
    flags = RUNS[machine][name].split()
    return flags if "--num_runs" in flags else [*flags, "--num_runs", "3"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", choices=RUNS)
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    if unknown := set(given.names) - set(RUNS[given.machine]):
        parser.error(f"there is no run {min(unknown)!r}; they are {', '.join(RUNS[given.machine])}")
    (FOLDER / given.machine).mkdir(parents=True, exist_ok=True)
    for name in given.names or RUNS[given.machine]:
        saved = FOLDER / given.machine / f"{name}.json"
        flags = [*flags_of(given.machine, name), "--verify", "--json", str(saved)]
        subprocess.run([sys.executable, "-m", "attnkit.bench", *flags], check=True)


if __name__ == "__main__":
    main()
