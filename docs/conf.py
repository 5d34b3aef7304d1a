"""Sphinx's settings. The source folder is the repository's root, so that links work as they do on GitHub.

sphinx-build -EW -c docs . build/site
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from sphinx.ext.autodoc.mock import _MockObject

import attnkit

SITE = Path(__file__).parent / "site"
sys.path.append(str(SITE))

project, release = "attnkit", attnkit.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode", "source_pages"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/api/*.rst", "notebooks/*.md", "notebooks/*.ipynb"]

smartquotes_action = "D"  # dashes only: the quotes in a docstring are those of a Python string
myst_heading_anchors = 6
myst_ref_domains = ["std"]  # or a broken link could pass as the name of a function

nb_execution_mode = "cache"
nb_execution_timeout = 600  # seconds for one cell, which may download a model
nb_execution_show_tb = True
nb_code_prompt_show, nb_code_prompt_hide = "Show the cell that makes this", "Hide the cell"
nb_merge_streams = True
nb_render_markdown_format = "myst"  # so that a table in a cell's output is drawn
nb_output_stderr = "remove"  # the progress bars of downloads

default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most are Any or an alias of it, and the docstrings say more
napoleon_use_param = False  # so that "q, k, v" stays one entry
toc_object_entries_show_parents = "hide"

# The adapters' pages build without their frameworks. Sphinx's mocks lack the `|` of `Tensor | None`, and the item
# assignment by which `derivatives` registers its rules with JAX.
autodoc_mock_imports = ["jax", "torch", "transformers", "attnkit.interop.jax.derivatives"]
_MockObject.__or__ = _MockObject.__ror__ = lambda self, other: self

html_theme = "furo"
html_title = f"attnkit {release}"
html_static_path = ["site/style.css"]
html_css_files = ["style.css"]
html_extra_path = ["site/index.html"]
html_show_copyright = False
html_copy_source = False


def add_contents(app: Any, page: str, source: list[str]) -> None:
    """Gives the README the site's table of contents, which GitHub would show as a block of code."""
    if page == root_doc:
        source[0] += "\n" + (SITE / "contents.md").read_text("utf-8")


def fold_cells(app: Any, page: str, source: list[str]) -> None:
    """Folds the code of cells that would repeat an excerpt's notes, or give a prediction's answer away."""
    if app.env.doc2path(page).suffix == ".ipynb":
        notebook = json.loads(source[0])
        for cell in notebook["cells"]:
            code = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
            if re.match(r"(source|exercise)\(", code) or "reveal(" in code:
                cell["metadata"].setdefault("tags", []).append("hide-input")
        source[0] = json.dumps(notebook)


def skip_tuple_fields(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Leaves out the stock docstring of a named tuple's field, which its class describes under "Attributes"."""
    return skip or str(member.__doc__).startswith("Alias for field number")


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("source-read", fold_cells)
    app.connect("source-read", add_contents)
