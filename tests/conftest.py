import builtins
import os

import pytest
from hypothesis import settings

from attnkit.device import cuda_runtime
from attnkit.dispatch import plans
from attnkit.lab.timing import language_models, meters, model
from attnkit.nn import Config
from attnkit.nn.checkpoint import Checkpoint

os.environ["ATTNKIT_TUNING_FILE"] = os.path.join(os.devnull, "none")  # the tests are for the default tiles
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or the workers' idle threads spin on each other's cores
pytest.register_assert_rewrite("support")
pytest_plugins = ["support.frameworks"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_plans_if_patched(request):
    """A plan outlives its test. One that was chosen under a patch, such as for AMX, would crash a later test."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(plans, "_plans", {})


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(meters, "_REST", 0)
    monkeypatch.setattr(meters, "_ROUND_SECONDS", {"cpu": 0, "gpu": 0})


@pytest.fixture
def without_torch(monkeypatch):
    """Makes `import torch` fail. None in `sys.modules` would do that too, but it breaks SciPy."""

    def refusing(name, *arguments, **keywords):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'")
        return usual(name, *arguments, **keywords)

    usual = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", refusing)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my kernels").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def tuning_file(in_empty_folder, monkeypatch):
    monkeypatch.setenv("ATTNKIT_TUNING_FILE", str(path := in_empty_folder / "new" / "tuning.json"))
    plans.reread_tuning()
    yield path
    monkeypatch.undo()
    plans.reread_tuning()


@pytest.fixture
def small_benchmark_model(monkeypatch, short_rounds):
    monkeypatch.setattr(model, "BASE", Config(vocab_size=99, layers=1))
    for module in (model, language_models):
        monkeypatch.setattr(module, "NEW_TOKENS", 3)
    small = {"vocab_size": 99, "num_hidden_layers": 1, "intermediate_size": 64}
    monkeypatch.setitem(language_models.CONFIGS, "smollm2-135m", language_models.CONFIGS["smollm2-135m"] | small)
    monkeypatch.setattr(model, "_BLAS_SPINS", 0)


def downloaded(name):
    """A real model's name, once its weights are here."""
    try:
        for file in ("tokenizer.json", "model.safetensors"):
            Checkpoint(name).file(file).stat()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture(scope="session")
def gpt2():
    return downloaded("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


def pytest_addoption(parser):
    parser.addoption("--emulator", type=int, metavar="CAPABILITY", help="run the GPU tests in the emulator, as for 90")


@pytest.fixture(autouse=True)
def emulated_if_asked(request):
    capability = request.node.get_closest_marker("gpu") and request.config.getoption("emulator")
    with cuda_runtime.using(-capability if capability else None):
        yield


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpt2", "smollm2"} & set(item.fixturenames):
            item.add_marker("network")


def pytest_runtest_setup(item):
    needs_a_card = item.get_closest_marker("gpu") and not item.config.getoption("emulator")
    if needs_a_card and (missing := cuda_runtime.what_is_missing()):
        pytest.skip(missing)
