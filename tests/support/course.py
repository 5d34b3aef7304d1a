"""The course's package and lessons, without Jupyter. Import `course` from here, since it is not installed."""

import ast
import sys
from pathlib import Path

import nbformat

FOLDER = Path(__file__).parents[2] / "notebooks"
sys.path.append(str(FOLDER))

import course  # noqa: E402

__all__ = ["FOLDER", "cells", "course", "marked", "solved"]


def cells(lesson, tag=None):
    """The source of each code cell of the lesson with that number, or of those with a tag."""
    (path,) = FOLDER.glob(f"{lesson:02}_*.ipynb")
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    return [cell.source for cell in code if tag is None or tag in cell.metadata.get("tags", ())]


def solved(lesson):
    """A lesson's imports, functions, classes and CONSTANTS, with our answers loaded. Nothing else in it is run."""
    names = {"__name__": "__main__"}
    for source in cells(lesson):
        _run([node for node in ast.parse(source).body if _is_definition(node)], names)
    _run(ast.parse((FOLDER / f"solutions/lesson_{lesson:02}.py").read_text("utf-8")).body, names)
    return names


def marked(lesson, containing, **answers):
    """The value of the one `mark` cell that contains some text, in `solved(lesson)` with `answers` in place of ours."""
    (source,) = [source for source in cells(lesson, "mark") if containing in source]
    names = solved(lesson)
    assert answers.keys() <= names.keys(), "the lesson has no such name"
    names.update(answers)
    *statements, last = ast.parse(source).body
    _run(statements, names)
    return eval(compile(ast.Expression(last.value), "<lesson>", "eval"), names)


def _is_definition(node):
    if isinstance(node, ast.Assign):
        return all(x.id.isupper() for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name))
    return isinstance(node, (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef))


def _run(statements, names):
    exec(compile(ast.Module(statements, []), "<lesson>", "exec"), names)
