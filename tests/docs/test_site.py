"""The settings of the documentation site, on a tiny project: what fails its build, and where links to source lead."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

pytest.importorskip("myst_nb")
pytestmark = pytest.mark.slow
SETTINGS = Path(__file__).parents[2] / "docs"
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}


def build(root, *, in_page="", in_lesson="", code="print(6 * 7000)"):
    for folder in ("docs", "notebooks", "kernels"):
        (root / folder).mkdir()
    (root / "kernels" / "add.cu").write_text("__global__ void add_one() {}\n")
    (root / "docs" / "page.md").write_text(f"# Page\n\n## 8 bits, `fp8`\n\n{in_page}\n")
    (root / "front.md").write_text("# Front\n\n```{toctree}\ndocs/page\nnotebooks/lesson\n```\n")
    cells = [new_markdown_cell(f"# Lesson\n\n## An exercise\n\n{in_lesson}"), new_code_cell(code)]
    nbformat.write(new_notebook(cells=cells, metadata=KERNEL), root / "notebooks" / "lesson.ipynb")
    command = [
        sys.executable,
        "-m",
        "sphinx",
        "-qEW",
        "-c",
        SETTINGS,
        "-D",
        "root_doc=front",
        root,
        root / "build/site",
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_cells_run_and_links_lead_to_pages_of_source(tmp_path):
    done = build(
        tmp_path,
        in_page="[file](../kernels/add.cu) [folder](../kernels) [anchor](../notebooks/lesson.ipynb#an-exercise)",
        in_lesson="[anchor](../docs/page.md#8-bits-fp8)",
    )
    assert done.returncode == 0, done.stderr
    site = tmp_path / "build" / "site"
    assert "42000" in (site / "notebooks" / "lesson.html").read_text("utf-8")
    file, folder = re.findall(r'href="\.\./(source/[^"]+)"', (site / "docs" / "page.html").read_text("utf-8"))
    assert "add_one" in (site / file).read_text("utf-8")
    assert 'href="kernels/add.cu.html"' in (site / folder).read_text("utf-8")


def test_each_broken_link_fails_the_build(tmp_path):
    in_page = ["gone.md", "../kernels/gone.cu", "#no-heading", "../notebooks/lesson.ipynb#no-exercise"]
    in_lesson = ["lost.ipynb", "../lost", "#no-section", "../docs/page.md#no-bits"]
    links = [" ".join(f"[link]({target})" for target in targets) for targets in (in_page, in_lesson)]
    done = build(tmp_path, in_page=links[0], in_lesson=links[1])
    assert done.returncode == 1
    assert [target for target in in_page + in_lesson if target.split("#")[-1] not in done.stderr] == []


def test_a_failing_cell_fails_the_build(tmp_path):
    done = build(tmp_path, code="1 / 0")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr
