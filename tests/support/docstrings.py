"""Find the public names of a module, check what their docstrings must hold, and run their examples."""

import doctest
import inspect
import re
from functools import cached_property

# The classes of these modules are results. Users do not call their constructors, so those need no description.
_RESULTS = ("attnkit.lab.", "attnkit.verify.", "attnkit.cache.model_cache")
_SECTION = re.compile(r"^(?:Args|Keyword Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    ([*\w][*\w, ]*): +\S", re.MULTILINE)


def public_names(*modules):
    """Each function and class in the modules' `__all__`, by its full name."""
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def described(value):
    """The names that have an entry in the docstring, under `Args:`, `Keyword Args:` or `Attributes:`."""
    entries = _ENTRY.findall("".join(_SECTION.findall(_docstring(value))))
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def what_is_missing(name, value):
    """A line for each docstring, entry or example that a function or a class lacks."""
    missing = [] if _examples(name, value).examples else [f"{name} has no example"]
    for its_name, each in _with_members(name, value).items():
        if not _docstring(each):
            missing.append(f"{its_name} has no docstring")
        missing += [f"{its_name} does not describe {x}" for x in sorted(_to_describe(each) - described(each))]
        if inspect.isfunction(each) and not _takes_keywords(each):
            missing += [f"{its_name} has no parameter {x}" for x in sorted(described(each) - _to_describe(each))]
    return missing


def assert_examples_pass(name, value):
    """Runs the examples of a module, a function, or a class and its members. Each docstring imports what it uses."""
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for its_name, each in _with_members(name, value).items():
        runner.run(_examples(its_name, each), out=report.append)
    assert not runner.failures, "".join(report)


def _docstring(value):
    """A method may inherit its docstring, but a class needs its own."""
    return inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value) or ""


def _examples(name, value):
    return doctest.DocTestParser().get_doctest(_docstring(value), {"__name__": "__main__"}, name, None, 0)


def _own_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("attnkit.")]


def _with_members(name, value):
    """The value itself, and for a class its public methods and properties, with those that it inherits from ours."""
    if not inspect.isclass(value):
        return {name: value}
    names = {x for base in _own_bases(value) for x in vars(base) if not x.startswith("_") or x == "__call__"}
    members = {f"{name}.{x}": getattr(value, x) for x in sorted(names)}
    return {name: value} | {key: x for key, x in members.items() if _is_method(x)}


def _fields(kind):
    """The public attributes that a class annotates or uses as `self.name`, less its constants and its methods."""
    names = set()
    for base in _own_bases(kind):
        names |= {*inspect.get_annotations(base), *re.findall(r"\bself\.(\w+)", inspect.getsource(base))}
    return {x for x in names if x[0].islower() and not _is_method(getattr(kind, x, None))}


def _is_method(member):
    """Properties count too, since they have docstrings of their own."""
    return inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, (property, cached_property))


def _to_describe(value):
    """The parameters of a function, or the fields of a class and the parameters of its constructor."""
    if not callable(value):  # a property
        return set()
    if not inspect.isclass(value):
        return inspect.signature(value).parameters.keys() - {"self"}
    is_built_by_users = inspect.isfunction(value.__init__) and not value.__module__.startswith(_RESULTS)
    return _fields(value) | (_to_describe(value.__init__) if is_built_by_users else set())


def _takes_keywords(function):
    return any(x.kind is x.VAR_KEYWORD for x in inspect.signature(function).parameters.values())
