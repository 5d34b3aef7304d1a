"""A Sphinx extension that gives a page to each source file or folder that the docs link to, as GitHub does.

Without it, a link to a file is a download, and a link to a folder is an error.
"""

import html
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

_LEXERS = {".cu": "cuda", ".cuh": "cuda", ".json": "json", ".py": "python", ".toml": "toml", "": "text"}
_linked: set[Path] = set()  # complete only if every page is read, as with sphinx-build -E


def redirect_links(app: Sphinx, doctree: nodes.document) -> None:
    page = app.env.docname
    for link in list(doctree.findall(_is_markdown_link)):
        path = Path(app.env.relfn2path(link["reftarget"], page)[1]).resolve()
        if link["reftarget"] and _has_page(app, path):
            _linked.add(path)
            link.replace_self(nodes.reference("", "", *link[0].children, internal=True, refuri=_uri(app, page, path)))


def collect_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    waiting = sorted(_linked)
    while waiting:
        path = waiting.pop()
        page, title = _page_of(app, path), html.escape(path.relative_to(app.srcdir).as_posix())
        if path.is_dir():
            entries = [entry for entry in sorted(path.iterdir()) if entry.name[0] != "." and _has_page(app, entry)]
            waiting += entries
            items = [f'<li><a href="{_uri(app, page, entry)}">{html.escape(entry.name)}</a></li>' for entry in entries]
            body = f"<ul>{''.join(items)}</ul>"
        else:
            text, lexer = path.read_text("utf-8"), _LEXERS[path.suffix]
            body = app.builder.highlighter.highlight_block(text, lexer, force=True, linenos="inline")
        yield page, {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def _is_markdown_link(node: nodes.Node) -> bool:
    """Whether it is a link that MyST has not found to lead to another document."""
    if isinstance(node, addnodes.pending_xref):
        return node["reftype"] == "myst" and node["refdomain"] is None
    return isinstance(node, addnodes.download_reference)


def _has_page(app: Sphinx, path: Path) -> bool:
    is_shown = (path.is_file() and path.suffix in _LEXERS) or (path.is_dir() and path.name != "__pycache__")
    return is_shown and app.srcdir in path.parents


def _page_of(app: Sphinx, path: Path) -> str:
    return f"source/{path.relative_to(app.srcdir).as_posix()}"


def _uri(app: Sphinx, page: str, path: Path) -> str:
    return app.builder.get_relative_uri(page, _page_of(app, path))


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("doctree-read", redirect_links, priority=400)  # before Sphinx collects the downloads
    app.connect("html-collect-pages", collect_pages)
    return {"parallel_read_safe": False}
