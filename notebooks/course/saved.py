"""Measure on this machine's GPU, or else show what was measured on ours."""

import html
import os
from collections.abc import Callable
from pathlib import Path

from IPython.display import HTML, display

import attnkit
from attnkit import lab

SAVED = Path(__file__).parents[1] / "runs"


def on_gpu(name: str, measure: Callable[[], lab.Run], needs: str = "gpu.naive") -> lab.Run:
    """What `measure` gives, if this machine can run the stage that it needs. Otherwise, the saved run of that name."""
    path = SAVED / f"{name}.json"
    if needs in [stage.name for stage in attnkit.stages()]:
        run = measure()
        if os.environ.get("COURSE_SAVES"):
            run.save(path)
        return run
    run = lab.load(path)
    card = html.escape(run.hardware["gpu"]["name"])
    note = f"<b>Saved on an {card}.</b> This machine cannot run {needs}, so edits to this cell change nothing."
    display(HTML(f'<p style="padding:6px;color:#000;background:#fff3cd">{note}</p>'))
    return run
