"""The exercises of lessons 8 to 15: our answers pass, and each plausible mistake fails for its own reason."""

import ml_dtypes
import numpy as np
import pytest
from support.course import course, marked

pytestmark = pytest.mark.slow
WRONG, STOPPED = "[NO] The result is wrong", "[NO] The emulator stopped it"

# For each kernel: its lesson, and a piece of the cell that marks it.
KERNELS = {
    "compensated_sum.cu": (8, "mark_sums"),
    "sliding_window.cu": (9, "mark_window"),
    "key_gradients.cu": (10, "mark_gradients"),
    "merge_splits.cu": (11, "merge_splits.cu"),
    "wide_rows.cu": (12, "wide_rows.cu"),
    "gather_keys.cu": (13, "mark_gather"),
    "int8_scores.cu": (14, "mark_int8"),
    "from_nothing.cu": (15, "from_nothing.cu"),
}
TILE_TEST = "first_key <= last_query && first_query - last_key < WINDOW_KEYS"
GATHER_BY_ROWS = """
const int entry = list[lane / INDEX_KEYS], key = entry * INDEX_KEYS + lane % INDEX_KEYS;
filled[lane] = entry >= 0 && key < p.kv_len;
for (int d = 0; d < DIM && filled[lane]; ++d) k_tile[lane][d] = k(key, d), v_tile[lane][d] = v(key, d);
"""
# For each kernel: a piece of our answer (None for all of it), what replaces it, and a piece of a failed check.
MISTAKES = {
    "compensated_sum.cu": [
        ("term + total.lost", "term", WRONG),
        ("term + total.lost", "term - total.lost", WRONG),
        ("total.lost = wanted", "total.lost = term", WRONG),
        ("total.lost *= factor;", "", WRONG),
        ("total.sum *= factor;", "", WRONG),
    ],
    "sliding_window.cu": [
        ("query - key < WINDOW_KEYS", "query - key <= WINDOW_KEYS", WRONG),
        ("key <= query &&", "key < query &&", WRONG),
        ("last_key < WINDOW_KEYS", "last_key < WINDOW_KEYS - 1", WRONG),
        ("first_query - last_key", "last_query - last_key", WRONG),
        ("first_key <= last_query", "first_key <= first_query", WRONG),
        (TILE_TEST, "is_visible(first_query, last_key) || is_visible(last_query, first_key)", WRONG),
        ("last_key < WINDOW_KEYS", "last_key <= WINDOW_KEYS", "barriers"),
        ("first_key <= last_query && ", "", "barriers"),
        (TILE_TEST, "first_key <= last_query", "barriers"),
    ],
    "key_gradients.cu": [
        ("max(0, key - mine.diagonal)", "0", WRONG),
        ("max(0, key - mine.diagonal)", "CAUSAL ? key : 0", WRONG),
        ("key - mine.diagonal", "key - mine.diagonal + 1", WRONG),
        ("max(0, key - mine.diagonal)", "key - mine.diagonal", STOPPED),
        ("query < p.q_len", "query < min(p.q_len, p.kv_len)", WRONG),
        ("pair.d_dot", "pair.d_dot * scale_of(p)", WRONG),
        ("pair.weight", "pair.d_dot", WRONG),
    ],
    "merge_splits.cu": [
        ("__syncthreads();", "", STOPPED),
        ("__syncthreads();", "__syncwarp();", STOPPED),
        ("__syncthreads();", "__syncthreads(); __syncthreads();", "barriers"),
        ("exp(maxima[s] - largest)", "1", WRONG),
        ("exp(maxima[s] - largest)", "exp(maxima[s])", WRONG),
        ("exp(maxima[s] - largest)", "exp(maxima[s] - row_max)", WRONG),
        ("largest = LOWEST", "largest = 0", WRONG),
        ("correction * sums[s]", "sums[s]", WRONG),
        ("correction * totals[s][column]", "correction * sums[s] * (totals[s][column] / sums[s])", WRONG),
    ],
    "wide_rows.cu": [
        ("sum_across<WARP>(part)", "part * WARP", WRONG),
        ("sum_across<WARP>", "sum_across<LANE_COLUMNS>", WRONG),
        ("i * WARP + lane", "i * LANE_COLUMNS + lane", WRONG),
        ("i * WARP + lane", "lane * LANE_COLUMNS + i", "sectors"),
    ],
    "gather_keys.cu": [
        ("entry >= 0 && ", "", STOPPED),
        ("entry >= 0", "entry > 0", WRONG),
        (" && key < p.kv_len", "", STOPPED),
        ("entry * INDEX_KEYS", "entry", WRONG),
        ("v(key, lane)", "v(slot, lane)", WRONG),
        ("if (lane == 0) filled", "if (lane == 0 && exists) filled", STOPPED),
        (None, GATHER_BY_ROWS, "sectors"),
    ],
    "int8_scores.cu": [
        ("return sum / keys;", "return 0;", WRONG),
        ("return sum / keys;", "return sum;", WRONG),
        ("fabs(x)", "x", WRONG),
        ("max_across<WARP>(fabs(x))", "fabs(x)", WRONG),
        ("max_across<WARP>(fabs(x))", "4.0f", WRONG),
        ("rint(x / step)", "x / step", WRONG),
        ("/ 127", "/ 128", WRONG),
        ("/ 127", "/ 63", WRONG),
    ],
    "from_nothing.cu": [
        ("mine.kv_head", "mine.head % (p.heads / p.group)", WRONG),
        ("query + mine.diagonal", "(CAUSAL ? query : p.kv_len)", WRONG),
        ("fmax(row_max, score)", "0", WRONG),
        ("row_max = LOWEST", "row_max = 0", WRONG),
        ("* normaliser(row_sum)", "/ row_sum", WRONG),
        ("__syncthreads();  // the tiles may be overwritten", "", STOPPED),
        ("if (query >= p.q_len) return;", "", STOPPED),
        ("k_tile[j][d]", "k(first + j, d)", "sectors"),
    ],
}


@pytest.mark.parametrize("file", KERNELS)
def test_our_kernel_passes(file):
    marks = marked(*KERNELS[file])
    assert marks, repr(marks)


@pytest.mark.parametrize(("file", "old", "new", "reason"), [(file, *x) for file in MISTAKES for x in MISTAKES[file]])
def test_a_mistake_in_a_kernel_fails(file, old, new, reason):
    ours = course.answer(file)
    assert old is None or old in ours
    marks = marked(*KERNELS[file], MY_CODE=ours.replace(old, new) if old else new)
    assert any(reason in line for line in repr(marks).splitlines() if line.startswith("[NO]")), repr(marks)


def two_parts(x):
    high = x.astype(ml_dtypes.bfloat16)
    return [high, x - high.astype(np.float32)]


def merged(outs, shares):
    return (shares * outs).sum(0) / shares.sum(0)


@pytest.mark.parametrize(
    ("lesson", "cell", "name", "mistake"),
    [
        (8, "lab.verify", "parts_of", two_parts),
        (9, "in_window", "in_window", lambda q, k, left, right: (q - left < k) & (k <= q + right)),
        (9, "in_window", "in_window", lambda q, k, left, right: (q - left <= k) & (k < q + right)),
        (9, "in_window", "in_window", lambda q, k, left, right: (q - right <= k) & (k <= q + left)),
        (9, "in_window", "in_window", lambda q, k, left, right: (q - left <= k) & (k <= q)),
        (9, "in_window", "capped", lambda score, cap: cap * np.tanh(score)),
        (9, "in_window", "capped", lambda score, cap: np.tanh(score / cap)),
        (9, "in_window", "capped", lambda score, cap: np.maximum(np.minimum(score, cap), -cap)),
        (10, "lab.verify", "score_gradients", lambda w, d_w, d_out, out: w * (1 - w) * d_w),
        (10, "lab.verify", "score_gradients", lambda w, d_w, d_out, out: w * (d_w - d_w.mean(-1, keepdims=True))),
        (11, "join", "join", lambda outs, lses: merged(outs, np.exp(lses))),
        (11, "join", "join", lambda outs, lses: merged(outs, np.exp(lses - lses.max()))),
        (11, "join", "join", lambda outs, lses: merged(outs, np.exp(lses - lses[0]))),
        (11, "join", "join", lambda outs, lses: merged(outs, lses)),
        (11, "join", "join", lambda outs, lses: (np.exp(lses - lses.max(0)) * outs).sum(0)),
        (15, "kv_head_of", "kv_head_of", lambda head, heads, kv_heads: head // kv_heads),
        (15, "kv_head_of", "kv_head_of", lambda head, heads, kv_heads: min(head // 2, kv_heads - 1)),
        (15, "kv_head_of", "kv_head_of", lambda head, heads, kv_heads: head * kv_heads / heads),
    ],
)
def test_a_mistake_in_python_fails(lesson, cell, name, mistake):
    verdict = str(marked(lesson, cell, **{name: mistake}))
    assert " FAILS: " in verdict
    assert "Error" not in verdict, "it must fail by its result, and not by raising"
