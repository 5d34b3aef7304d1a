"""The adapters' public names have docstrings with their arguments, and examples that print what they say."""

import importlib

import pytest
from support import docstrings
from support.frameworks import library

every_adapter = pytest.mark.parametrize("framework", ["torch", "jax", "transformers"])


def public_names(framework):
    library(framework)
    return docstrings.public_names(importlib.import_module(f"attnkit.interop.{framework}"))


@every_adapter
def test_the_docstrings_have_the_arguments_and_an_example(framework):
    for name, value in public_names(framework).items():
        assert docstrings.what_is_missing(name, value) == []


def test_register_names_each_option():
    (register,) = public_names("transformers").values()
    options = importlib.import_module("attnkit.interop.transformers.layers").OPTIONS
    assert [name for name in options if f"`{name}`" not in register.__doc__] == []


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
@every_adapter
def test_the_examples(framework):
    for name, value in public_names(framework).items():
        docstrings.assert_examples_pass(name, value)
