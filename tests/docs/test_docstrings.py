"""Every public name has a docstring with its arguments and an example, and the example prints what it says."""

import inspect
import re

import pytest
from support import docstrings
from support.params import needs_nvrtc

import attnkit
from attnkit import distributed, gallery, lab, nn, reference
from attnkit.custom.declarations import Declarations
from attnkit.dispatch import registry
from attnkit.lab import planning
from attnkit.lab.timing.model import ModelSizes

MODULES = attnkit, distributed, gallery, lab, nn, reference
PUBLIC = docstrings.public_names(*MODULES)
WITH_EXAMPLES = PUBLIC | {module.__name__: module for module in MODULES if ">>>" in module.__doc__}
DOWNLOADS = {"attnkit.nn.load": "smollm2", "attnkit.nn.load_gpt2": "gpt2"}  # with the fixture that fetches each model
WORKLOAD = {*planning.Sizes._fields, *planning.from_keywords.__kwdefaults__} - {"causal"}  # an option of `attention`


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_the_arguments_and_an_example(name):
    assert docstrings.what_is_missing(name, PUBLIC[name]) == []


@pytest.mark.parametrize(
    ("function", "keywords"),
    [(lab.compare, WORKLOAD), (lab.compare_model, ModelSizes._fields), (lab.kernel, Declarations._fields)],
)
def test_each_keyword_that_the_signature_hides_has_an_entry(function, keywords):
    assert docstrings.described(function) == {*inspect.signature(function).parameters, *keywords}


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        *((function, WORKLOAD) for function in (lab.count, lab.inspect, lab.profile, lab.tune)),
        (attnkit.stage, {setting for stage in registry.LADDER.values() for setting in stage.allowed}),
    ],
)
def test_each_keyword_that_the_signature_hides_is_named(function, keywords):
    assert keywords <= set(re.findall(r"`(\w+)", function.__doc__))


def case_for(name):
    is_in_cuda = re.search(r">>>.*(emulator\(|lab\.(count|inspect)\()", WITH_EXAMPLES[name].__doc__ or "")
    marks = [pytest.mark.network] if name in DOWNLOADS else [needs_nvrtc] if is_in_cuda else []
    return pytest.param(name, marks=marks)


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder", "tuning_file", "short_rounds")
@pytest.mark.parametrize("name", [case_for(name) for name in WITH_EXAMPLES])
def test_an_example(name, request):
    if name in DOWNLOADS:
        request.getfixturevalue(DOWNLOADS[name])
    docstrings.assert_examples_pass(name, WITH_EXAMPLES[name])


def test_the_checks_notice_a_poor_docstring():
    def add(x, y):
        """Adds.

        Args:
            x, z: Numbers.

        Examples:
            >>> 1 + 1
            3
        """

    assert docstrings.what_is_missing("add", add) == ["add does not describe y", "add has no parameter z"]
    assert docstrings.what_is_missing("bare", lambda: 0) == ["bare has no example", "bare has no docstring"]
    with pytest.raises(AssertionError, match=r"Expected:\s+3"):
        docstrings.assert_examples_pass("add", add)
