"""The course's notebooks, run by Jupyter at small sizes, with each exercise as it is set and then as it is solved."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support.course import FOLDER, course

import attnkit

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted(FOLDER.glob("[0-9]*.ipynb"))
SMALL = """
import numpy
from attnkit import lab
from attnkit.lab.timing import meters
from attnkit.verify import matrix

def smaller(stages, compare=lab.compare, **workload):
    for name in workload.keys() & {"seq_len", "kv_len"}:
        workload[name] = numpy.maximum(numpy.ravel(workload[name]) // 4, 1).tolist()
    return compare(stages, num_runs=1, **workload)

lab.compare, meters._REST, meters._ROUND_SECONDS = smaller, 0, {"cpu": 0, "gpu": 0}
matrix.SHAPES = [shape for shape in matrix.SHAPES if shape.q_len in (33, 193)]
matrix.shrink = lambda stage, case, fails: case
"""


def text_of(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    shown = [x.get("text") or x.data.get("text/html") or x.data.get("text/plain", "") for x in outputs]
    return re.sub(r"base64,[^\"]*", "", "\n".join(shown))


def cases():
    for path in NOTEBOOKS:
        yield pytest.param(path, id=path.stem)
        if "on_gpu(" in path.read_text("utf-8"):
            yield pytest.param(path, id=f"{path.stem}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("path", list(cases()))
def test_a_notebook_runs_and_its_exercises_fail_until_they_are_solved(path, monkeypatch, tmp_path):
    monkeypatch.delenv("COURSE_SAVES", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook, code = nbformat.read(path, 4), nbformat.v4.new_code_cell
    lesson = notebook.cells
    assert not text_of(lesson), "stored outputs would go stale"
    marks = [cell for cell in lesson if "mark" in cell.metadata.get("tags", ())]
    again = [code(cell.source) for cell in marks]
    notebook.cells = [code(SMALL), *lesson, code(f"%run -i solutions/lesson_{path.name[:2]}.py"), *again]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()

    assert marks
    for as_set, as_solved in zip(marks, again, strict=True):
        assert " FAILS: " in text_of([as_set]), as_set.source
        assert " passes: " in text_of([as_solved]), as_set.source
        assert " FAILS: " not in text_of([as_solved]), as_set.source
    assert "monospace" in text_of(lesson), "Jupyter gives a bare <pre> the text's font"
    assert "WRONG" not in text_of(lesson)
    assert any("image/png" in x.get("data", ()) for cell in lesson for x in cell.get("outputs", ()))
    can_run = {stage.name for stage in attnkit.stages()}
    for cell in lesson:
        if cell.cell_type == "code" and "on_gpu(" in cell.source:
            needs = set(re.findall(r'needs="(gpu\.\w+)"', cell.source) or ["gpu.naive"])
            assert ("Saved on an NVIDIA " in text_of([cell])) != (needs <= can_run), cell.source


def test_the_links_of_the_notebooks_and_the_docs_lead_to_files():
    for page in [*FOLDER.glob("*.ipynb"), *FOLDER.parent.glob("*.md"), *FOLDER.parent.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    ("name", "text", "start", "wanted"),
    [
        ("a.py", "x = 1\n\n@jit\ndef f(\n    a,\n) -> int:\n    b\n\n    c\n\n\ndef g(): ...", "def f", (3, 7)),
        ("a.cu", "int x;\n// why\nvoid f() {\n#if A\n  for (;;) {\n  }\n#endif\n}\nint y;", "void f", (2, 7)),
        ("a.cu", "void f() {\n  for (;;)\n    g();\n}", "for", (2, 2)),
    ],
)
def test_a_piece_of_source_is_a_whole_block(tmp_path, name, text, start, wanted):
    (file := tmp_path / name).write_text(text)
    first, count = wanted
    lines = text.splitlines()[first - 1 :][:count]
    assert [line.strip() for line in course.source(file, start).lines] == [line.strip() for line in lines]
    with pytest.raises(ValueError, match="stands 0 times"):
        course.source(file, "renamed")
