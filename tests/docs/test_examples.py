"""The README's example and the notebook's cells, run as a reader would."""

import json
import re
import runpy
from pathlib import Path

import pytest
from support.params import both_devices, needs_nvrtc
from support.processes import run_python

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_readme_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert run_python(example).startswith("cpu.parallel")


def test_the_variants_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "variants.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert abs(names["out"][..., 250, :] - names["v"][..., 250, :]).max() < 1e-6  # the first of a document


def code_of(notebook):
    cells = json.loads((ROOT / "notebooks" / notebook).read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.usefixtures("gpt2", "small_benchmark_model")
def test_the_gpt2_notebook(capsys):
    exec(code_of("gpt2.ipynb"), {})
    whole, windowed = map(float, re.findall(r"loss.*: (\S+)", capsys.readouterr().out))
    assert whole < 2 < 5 < windowed


@pytest.mark.usefixtures("smollm2")
def test_the_perplexity_notebook_and_the_models_page():
    exec(code_of("perplexity.ipynb").replace("2048", "400"), names := {})
    exact, window, with_sinks, *_, in_8_bits = names["perplexities"].values()
    assert exact < with_sinks < window
    assert 0 < abs(in_8_bits / exact - 1) < 0.01
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "transformer.md").read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), names := {})
    assert names["logits"].shape == (1, 5, 49152)
    assert names["own"] == names["tokens"][0, 5:].tolist()


@both_devices
def test_the_quick_start_notebook(device):
    errors = re.findall(r"largest error: (\S+)", run_python(code_of("quick_start.ipynb"), MPLBACKEND="agg"))
    error, tolerance = (errors[0], 1e-5) if device == "cpu" else (errors[1], 1e-2)
    assert float(error) == pytest.approx(0, abs=tolerance)


@both_devices
def test_the_example_learns_to_copy(device):
    path, flags = str(ROOT / "examples" / "learn_to_copy.py"), ["--gpu"] * (device == "gpu")
    printed = run_python(f"import runpy, sys; sys.argv += {flags}; runpy.run_path({path!r}, run_name='__main__')")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[0] > 2
    assert losses[-1] < 0.05
    assert printed.endswith("3 places back")


@both_devices
def test_the_two_forms_of_latent_attention_agree(device):
    path, flags = str(ROOT / "examples" / "latent_attention.py"), ["--gpu"] * (device == "gpu")
    printed = run_python(f"import runpy, sys; sys.argv += {flags}; runpy.run_path({path!r})")
    assert float(printed.split()[-1].rstrip(".")) < (1e-5 if device == "cpu" else 2e-2)


@pytest.mark.usefixtures("gpt2", "in_empty_folder")
def test_the_sparse_example_and_page():
    printed = run_python(
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'sparse_attention.py')!r})", MPLBACKEND="agg"
    )
    errors = [float(error) for error in re.findall(r"error (\S+),", printed)][:6]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] == 0 < errors[0] < 1
    assert Path("sparse_attention.png").is_file()
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "sparse.md").read_text("utf-8"), re.DOTALL)),
        names := {},
    )
    assert names["chosen"].shape == (1, 2, 2048, 8)


@pytest.mark.usefixtures("gpt2")
def test_the_tangents_predict_what_rounding_does(capsys):
    runpy.run_path(str(ROOT / "examples" / "tangents.py"))
    found = re.findall(r"by (\S+)%.* within (\S+)%", capsys.readouterr().out)
    assert [float(misses) < 0.05 * float(moves) for moves, misses in found] == [True] * 3


@pytest.mark.usefixtures("gpt2")
def test_the_eviction_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "evict_tokens.py"))
    printed = capsys.readouterr().out
    assert [int(share) > 20 for share in re.findall(r"(\d+)% of the weight", printed)] == [True] * 12
    assert [0 < float(error) < 0.2 for error in re.findall(r"error (\S+)", printed)] == [True] * 2


def test_the_statistics_page():
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "statistics.md").read_text("utf-8"), re.DOTALL)[0],
        names := {},
    )
    assert names["stats"].key_mass.sum() == pytest.approx(8 * 32)


@pytest.mark.usefixtures("tuning_file", "short_rounds")
def test_the_workbench_examples():
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("own-kernels.md", "workbench.md")]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    exec("\n".join(block for block in blocks if "# On a GPU" not in block), names := {})
    assert names["report"].failure.case == "huge-scores"
    assert [result.passed for result in names["run"].results] == [True] * 9
    assert names["found"].array.shape == (2, 100, 4096)


def test_the_dask_example(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert capsys.readouterr().out == "(1, 2, 20000, 64)\n"
    assert names["d_v"].sum() == pytest.approx(names["out"].size, 1e-4)  # each row's weights sum to 1


def test_the_decoding_example(capsys):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "decoding.md").read_text("utf-8"), re.DOTALL)[0], {})
    assert capsys.readouterr().out == "[50  0 50]\n"


@needs_nvrtc
def test_the_emulator_examples(capsys):
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "emulator.md").read_text("utf-8"), re.DOTALL)), {})
    assert capsys.readouterr().out == "2048\n"


def test_the_gradients_example(capsys):
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "gradients.md").read_text("utf-8"), re.DOTALL)), {}
    )
    assert capsys.readouterr().out == "(2, 4, 100, 64) (4, 1, 100) (4,)\n(2, 4, 100, 64)\n"
