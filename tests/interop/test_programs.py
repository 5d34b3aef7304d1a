"""The adapters' examples, their page of the docs, and their benchmarks."""

import re
import runpy
from pathlib import Path

import pytest
from support.frameworks import library
from support.processes import run_python

from attnkit import lab

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def printed_by(file):
    return run_python(f"import runpy; runpy.run_path({str(ROOT / file)!r}, run_name='__main__')")


@pytest.mark.parametrize(("framework", "file"), [("torch", "in_pytorch.py"), ("jax", "in_jax.py")])
def test_an_example_learns_to_copy(framework, file):
    library(framework)
    loss, distance = re.fullmatch(r"loss (\S+); it looks (\d) places back", printed_by(f"examples/{file}")).groups()
    assert (float(loss) < 0.05, distance) == (True, "3")


@pytest.mark.network
def test_the_example_for_transformers(capsys):
    library("transformers")
    try:
        runpy.run_path(str(ROOT / "examples" / "in_transformers.py"))
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    whole, windowed = map(float, re.findall(r"loss with.*: (\S+)", capsys.readouterr().out))
    assert whole + 1 < windowed


def test_the_page():
    for name in ("torch", "transformers", "jax"):
        library(name)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), names := {})
    assert (names["gains"].grad.shape, names["d_gains"].shape) == ((8,), (8,))


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("backward", [False, True])
def test_the_benchmark_times_the_adapter(backward):
    library("torch")
    run = lab.compare(
        ["cpu.parallel", "adapter.cpu"], seq_len=64, kv_len=80, window=(9, 0), backward=backward, num_runs=1
    )
    assert [(result.name, result.passed) for result in run.results] == [("cpu.parallel", True), ("adapter.cpu", True)]


def test_the_training_step(monkeypatch, capsys):
    torch, _ = library("torch"), library("transformers")
    script = runpy.run_path(str(ROOT / "scripts" / "training_step.py"))
    for sizes, _, _ in script["MODELS"].values():
        sizes.update(hidden_size=64, intermediate_size=8, num_attention_heads=8)
    monkeypatch.setattr("sys.argv", ["", "--seq_len", "40", "--layers", "2", "--num_runs", "1"])
    monkeypatch.setattr(torch, "set_default_device", lambda device: None)
    script["main"]()
    assert re.findall(r"(\w+) +ms .*\n-+\nattnkit +[\d.,]+ +[\d.]+x", capsys.readouterr().out) == ["llama", "gpt_oss"]
