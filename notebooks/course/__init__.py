"""What the course's notebooks share: showing source, marking exercises, predictions, and standing in for a GPU."""

from course.excerpts import opening, source
from course.exercises import answer, exercise
from course.marking import Marks, mark
from course.predictions import plot_predictions, reveal
from course.saved import on_gpu

__all__ = ["Marks", "answer", "exercise", "mark", "on_gpu", "opening", "plot_predictions", "reveal", "source"]
