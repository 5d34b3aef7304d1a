"""The nine kernels of lessons 6 and 7, and what their exercises take for an answer."""

import re

import pytest
from support.asserts import require
from support.course import FOLDER, course, marked
from support.params import needs_nvrtc

import attnkit
from attnkit import lab

pytestmark = [pytest.mark.slow, needs_nvrtc]
STEPS = sorted(path.name for path in (FOLDER / "kernels").glob("[0-9]_*.cu"))
NAMES = ["LOAD_KEYS", "SWIZZLE", "LDMATRIX", "PIPELINE", "SCORES", "TMA_LOADS", "WAIT_UNTIL_EMPTY", "TURNS", "MY_TILES"]


def marks_for(step, old, new):
    """The lesson's own check of our answer, with one edit."""
    file = STEPS[step - 1]
    ours = course.answer(file)
    assert old in ours
    return marked(6 if step <= 4 else 7, file, **{NAMES[step - 1]: ours.replace(old, new)})


@pytest.mark.parametrize(
    ("step", "old", "new", "reason"),
    [
        (1, "key + lane_row() + 8", "key + lane_row()", "result is wrong"),
        (1, "pair_at(", "pair(", "does not compile"),
        (2, "group ^ (row % 8)", "group == 0 ? row % 8 : group == row % 8 ? 0 : group", "bank conflicts"),
        (2, "group ^ (row % 8)", "group ^ (row % 4)", "bank conflicts"),
        (2, "group ^ (row % 8)", "(group + row) % 8", "race"),
        (2, "group ^ (row % 8)", "row % 8", "race"),
        (2, "group ^ (row % 8)", "group + row % 8", "race|outside|bounds"),
        (3, "square / 2 * 8 + row, d + square % 2", "square % 2 * 8 + row, d + square / 2", "result is wrong"),
        (4, "ptx::cp_async_wait_all();\n__syncthreads();", "__syncthreads();\nptx::cp_async_wait_all();", "race"),
        (4, "__syncthreads();", "", "race"),
        (4, "__syncthreads();", "__syncthreads(); __syncthreads();", "barriers"),
        (4, "1 - now", "now", "race"),
        (5, "d > 0", "false", "result is wrong"),
        (5, "d > 0", "true", "result is wrong"),
        (5, "describe(k, 0, d)", "describe(k, d, 0)", "result is wrong"),
        (6, "sizeof(Stage)", "sizeof(Tile)", "stopped"),
        (6, "mine.kv_head", "mine.head", "result is wrong"),
        (7, "(n / STAGES - 1) % 2", "n / STAGES % 2", "stopped"),
        (7, "(n / STAGES - 1) % 2", "0", "stopped"),
        (7, "n >= STAGES", "n > STAGES", "stopped"),
        (8, "consumer == 1", "consumer == 0", "stopped"),
        (8, "2 - consumer", "1 + consumer", "stopped"),
        (8, "{1 + consumer, 2 - consumer}", "{1, 2}", "stopped"),
        (9, "tile += gridDim.x", "++tile", "FLOPs"),
        (9, "tile = blockIdx.x", "tile = 0", "result is wrong"),
    ],
)
def test_a_wrong_answer_fails(step, old, new, reason):
    marks = marks_for(step, old, new)
    failure, *_ = [f"{text} {details}" for passed, text, details in marks.checks if not passed]
    assert re.search(reason, failure)


@pytest.mark.parametrize(
    ("step", "old", "new"),
    [
        (2, "group ^ (row % 8)", "(group + row) % 16"),
        (7, "if (n >= STAGES)", "if (n / STAGES)"),
        (8, "{1 + consumer, 2 - consumer}", "{6 - consumer, 5 + consumer}"),
    ],
)
def test_another_right_answer_passes(step, old, new):
    assert marks_for(step, old, new)


@pytest.mark.parametrize("file", STEPS)
def test_a_step_does_not_spill(file):
    with lab.emulator():
        (kernel,) = lab.inspect(FOLDER / "kernels" / file, seq_len=256).kernels
    assert kernel.spill_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("file", STEPS)
def test_a_step_passes_the_correctness_matrix(file):
    require(attnkit.stage("gpu.mma" if file < "5" else "gpu.hopper"))
    lab.verify(FOLDER / "kernels" / file, backward=False, variants=False).assert_passed()
