"""Lessons 1 to 5: plausible wrong answers fail, for the right reason, and right answers other than ours pass."""

import numpy as np
import pytest
from support.course import course, marked

from attnkit.verify import matrix, runner
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.slow
WRONG, RACE, STOPPED = "The result is wrong", "a race on shared memory", "The emulator stopped it"


@pytest.fixture(autouse=True)
def few_cases(monkeypatch):
    monkeypatch.setattr(matrix, "SHAPES", [Shape(1, 2, 2, 70, 100, 16, 16)])
    monkeypatch.setattr(matrix, "shrink", lambda stage, case, fails: case)
    monkeypatch.setattr(runner, "_MAX_CHILDREN", 1)


@pytest.mark.parametrize("shift", [lambda scores: 0, np.max], ids=["no maximum", "one maximum for all rows"])
def test_a_softmax_must_survive_huge_scores(shift):
    def softmax(scores):
        weights = np.exp(scores - shift(scores))
        return weights / weights.sum(-1, keepdims=True)

    assert marked(1, "lab.verify", softmax=softmax).failure.case in ("huge-scores", "sharp-blhd")


@pytest.mark.parametrize("fault", ["the maximum falls", "the sum is not corrected", "the output is not corrected"])
def test_an_online_softmax_needs_all_its_parts(fault):
    def add_tile(row_max, row_sum, out, scores, values):
        new_max = np.maximum(-np.inf if "maximum" in fault else row_max, scores.max(-1, keepdims=True))
        correction, weights = np.exp(row_max - new_max), np.exp(scores - new_max)
        row_sum = row_sum * (1 if "sum" in fault else correction) + weights.sum(-1, keepdims=True)
        return new_max, row_sum, out * (1 if "output" in fault else correction) + weights @ values

    assert marked(2, "lab.verify", add_tile=add_tile).failure.faults[0].startswith("out is wrong")


@pytest.mark.parametrize(
    ("reorder", "passes"),
    [
        pytest.param(lambda tasks: tasks, False, id="as listed"),
        pytest.param(lambda tasks: tasks[::-1], False, id="longest first within each head"),
        pytest.param(lambda tasks: sorted(tasks, key=lambda x: x[1]), False, id="shortest first"),
        pytest.param(lambda tasks: [], False, id="none"),
        pytest.param(lambda tasks: sorted(tasks * 2, key=lambda x: -x[1]), False, id="each twice"),
        pytest.param(lambda tasks: sorted(tasks, key=lambda x: x[1])[::-1], True, id="longest first"),
    ],
)
def test_the_order_of_the_tasks_is_marked(reorder, passes):
    def tasks_for(heads, q_len, lanes):
        return reorder([(head, first) for head in range(heads) for first in range(0, q_len, lanes)])

    assert bool(marked(3, "Marks(", tasks_for=tasks_for)) == passes


EXERCISES = {
    "DOT_PRODUCT": (4, "dot_product.cu"),
    "WARP_MAX": (4, "warp_per_query.cu"),
    "SHARED_TILE": (4, "shared_tile.cu"),
    "COPY": (4, "coalesced_copy.cu"),
    "DECLARATION": (4, "padded_tile.cu"),
    "ONLINE_SOFTMAX": (5, "online_softmax.cu"),
    "THREAD_TILE": (5, "thread_tile.cu"),
    "KV_END": (5, "causal_bound.cu"),
}


def marks_with(name, old, new):
    """For our answer with `new` in place of `old`. With no `old`, `new` is the whole answer."""
    lesson, file = EXERCISES[name]
    assert old is None or old in course.answer(file)
    return marked(lesson, file, **{name: new if old is None else course.answer(file).replace(old, new)})


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("DOT_PRODUCT", "dot +=", "dot =", WRONG),
        ("DOT_PRODUCT", "d = 0", "d = 1", WRONG),
        ("DOT_PRODUCT", "d < DIM", "d <= DIM", STOPPED),
        ("DOT_PRODUCT", "q(query, d)", "q[query][d]", "does not compile"),
        ("WARP_MAX", "step < WARP", "step < WARP / 2", WRONG),
        ("WARP_MAX", "fmax", "fmin", WRONG),
        ("WARP_MAX", None, "x = __shfl_sync(ALL_LANES, x, 0);", WRONG),
        ("WARP_MAX", None, "x = warp_sum(x);", WRONG),
        ("SHARED_TILE", "__syncthreads();  // the tile is whole", "", STOPPED),
        ("SHARED_TILE", "__syncthreads();  // the tile may be overwritten", "", RACE),
        ("SHARED_TILE", "__syncthreads", "__syncwarp", STOPPED),
        ("SHARED_TILE", "for (int d = warp", "__syncthreads(); for (int d = warp", "barriers. The goal"),
        ("SHARED_TILE", None, "for (int d = 0; d < DIM; ++d) dot += my_q[d] * k(first + lane, d);", "sectors. The"),
        ("COPY", "k_tile[lane][j]", "k_tile[j][lane]", WRONG),
        ("COPY", "first + j", "j", WRONG),
        ("COPY", "j = warp; j < BLOCK_KV; j += WARPS", "j = 0; j < BLOCK_KV; ++j", "sectors. The goal"),
        ("DECLARATION", "+ 1", "+ 2", "bank conflicts. The goal"),
        ("DECLARATION", "[DIM][BLOCK_KV + 1]", "[DIM + 1][BLOCK_KV]", "bank conflicts. The goal"),
        ("DECLARATION", "+ 1", "- 1", STOPPED),
        ("DECLARATION", "__shared__", "", WRONG),
        ("ONLINE_SOFTMAX", "total *= correction;", "", WRONG),
        ("ONLINE_SOFTMAX", "row_sum * correction", "row_sum", WRONG),
        ("ONLINE_SOFTMAX", "row_max = new_max;", "", WRONG),
        ("ONLINE_SOFTMAX", "fmax(row_max, max_across<WARP>(score))", "max_across<WARP>(score)", WRONG),
        ("ONLINE_SOFTMAX", "max_across<WARP>(score)", "score", WRONG),
        ("ONLINE_SOFTMAX", None, "weight = exp(score); row_sum += sum_across<WARP>(weight);", WRONG),
        ("THREAD_TILE", "scores[r][c]", "scores[c][r]", WRONG),
        ("THREAD_TILE", "top + r", "r", WRONG),
        ("THREAD_TILE", "lane + c * WARP", "4 * lane + c", WRONG),
        ("THREAD_TILE", "UNROLL for (int r = 0; r < ROWS; ++r)\n", "NO_UNROLL for (int r = 0; r < 2; ++r)\n", WRONG),
        ("KV_END", "BLOCK_Q", "BLOCK_Q - 1", WRONG),
        ("KV_END", "BLOCK_Q", "BLOCK_Q + 1", "sectors. The goal"),
        ("KV_END", "BLOCK_Q", "BLOCK_KV", "sectors. The goal"),
        ("KV_END", " + mine.diagonal", "", WRONG),
        ("KV_END", "min(p.kv_len, ", "(", STOPPED),
        ("KV_END", "mine.first + BLOCK_Q", "query + 1", "a divergent barrier"),
    ],
)
def test_a_wrong_kernel_fails(name, old, new, complaint):
    failed = [text + details for passed, text, details in marks_with(name, old, new).checks if not passed]
    assert complaint in "\n".join(failed)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("WARP_MAX", "step = 1; step < WARP; step *= 2", "step = 16; step > 0; step /= 2"),
        ("COPY", "j = warp; j < BLOCK_KV; j += WARPS", "j = 4 * warp; j < 4 * warp + 4; ++j"),
        ("DECLARATION", "+ 1", "+ 3"),
        ("THREAD_TILE", "UNROLL ", ""),
        (
            "THREAD_TILE",
            None,
            "UNROLL for (int i = 0; i < ROWS * COLUMNS; ++i) { const int r = i / COLUMNS, c = i % COLUMNS;"
            "scores[r][c] += q_tile[top + r][d] * k_tile[d][lane + c * WARP]; }",
        ),
        ("KV_END", "mine.first + BLOCK_Q", "min(mine.first + BLOCK_Q, p.q_len)"),
    ],
)
def test_another_right_kernel_passes(name, old, new):
    marks = marks_with(name, old, new)
    assert marks, repr(marks)
