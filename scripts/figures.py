"""Rewrite the tables of the README and of docs/performance.md, and redraw the README's plots, from docs/runs.

A table stands between the lines `<!-- figures: NAME -->` and `<!-- end -->`. table_list.py has the names.
"""

import re
from pathlib import Path

import saved_runs
from table_list import TABLES

from attnkit import lab
from attnkit.utils.files import write_whole

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
_MARKED = re.compile(r"<!-- figures: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def with_tables(text: str) -> str:
    return _MARKED.sub(lambda found: f"<!-- figures: {found[1]} -->\n{TABLES[found[1]]()}\n<!-- end -->", text)


def draw_plots() -> None:
    run = saved_runs.load("gpu/ladder")
    # One dtype for each device keeps the plots small. sdpa only repeats the rival that it chooses.
    shown = [x for x in run.results if (x.device == "cpu" or x.dtype == "bfloat16") and x.name != "sdpa"]
    lab.Run(shown, run.hardware, run.versions)._bars().save(ROOT / "docs" / "ladder.png")
    stages = [x for x in shown if x.kind == "stage"]
    lab.Run(stages, run.hardware, run.versions).roofline().save(ROOT / "docs" / "roofline.png")


def main() -> None:
    texts = {page: with_tables(page.read_text("utf-8")) for page in PAGES}  # first, so that a bad run changes nothing
    draw_plots()
    for page, text in texts.items():
        write_whole(page, text.encode())


if __name__ == "__main__":
    main()
