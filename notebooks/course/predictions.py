"""Set the student's predictions, and those of a model, beside what was measured."""

import numbers
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import HTML

from attnkit.utils.display import digits, plain_log_ticks
from course.excerpts import with_code

_CLOSE = 1.25  # a prediction within this factor is a good one


def reveal(prediction: float | None, found: float, unit: str, why: str = "") -> HTML:
    """What was `found`, beside the student's prediction. Until there is one, it stays folded away."""
    shown = f"{found:,}" if isinstance(found, numbers.Integral) else digits(found)
    result = f"It is <b>{shown} {with_code(unit)}</b>."
    if prediction is None:
        summary = "Put your prediction in place of <code>None</code>, and run the cell again. Or click here to look."
        return HTML(f"<details><summary>{summary}</summary><p>{result} {with_code(why)}</p></details>")
    if not isinstance(prediction, numbers.Real):
        raise TypeError(f"a prediction is a number, got {prediction!r}")
    side = "too high" if prediction > found * _CLOSE else "too low" if prediction < found / _CLOSE else "close"
    verdict = "right" if prediction == found else side if np.isfinite(prediction) else "not a number"
    return HTML(f"<p>{result} You said {prediction:,}, which is {verdict}. {with_code(why)}</p>")


def plot_predictions(run: Any, **predictions: Callable[[Any], float]) -> None:
    """Each measured time as a bar. Each prediction takes one of `run.results`, and gives seconds or NaN."""
    results = [x for x in run.results if not x.skipped]
    varying = [[fact for fact in x.facts if not all(fact in other.facts for other in results)] for x in results]
    labels = [", ".join([x.name, *facts]) + " (WRONG)" * x.wrong for x, facts in zip(results, varying, strict=True)]
    rows, times = np.arange(len(results)), [1e3 * x.seconds for x in results]
    _, axes = plt.subplots(figsize=(9, 1.6 + 0.33 * len(results)), layout="constrained")
    guesses = {name: [1e3 * predict(x) for x in results] for name, predict in predictions.items()}
    everything = np.array([times, *guesses.values()])
    is_wide = bool(np.nanmax(everything) > 12 * np.nanmin(everything))
    axes.barh(rows, times, color="lightsteelblue", label="measured", log=is_wide)
    for (name, values), marker in zip(guesses.items(), "oxs", strict=False):
        axes.plot(values, rows, marker, label=f"predicted: {name.replace('_', ' ')}", fillstyle="none", mew=2)
    if is_wide:
        plain_log_ticks(axes.xaxis)
    axes.set_yticks(rows, labels)
    axes.secondary_yaxis("right").set_yticks(rows, [f"{time:.3g} ms" for time in times])
    axes.set(
        xlabel="milliseconds" + ", on a logarithmic scale" * is_wide, title=run.hardware[results[0].device]["name"]
    )
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    plt.show()
