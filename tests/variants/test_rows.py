"""Rows of tables, reductions over them, SciPy's functions and combined masks."""

import pickle

import numpy as np
import pytest
import scipy
from support.asserts import assert_accurate, assert_accurate_gradients, interpret
from support.inputs import problem
from support.params import F32, F64, needs_nvrtc, on_kernels

import attnkit
from attnkit import gallery, lab
from attnkit.variants import derivative
from attnkit.verify.cases import Shape

SHAPE = Shape(2, 2, 1, 70, 90, 16, 16)
_generator = np.random.default_rng(0)
Q_ROWS, K_ROWS = (attnkit.table(_generator.standard_normal((2, 90, 6), np.float32)) for _ in range(2))
GRID = attnkit.table(_generator.standard_normal((2, 3, 4)).astype(np.float16))
CHOSEN = attnkit.table(_generator.integers(0, 9, (2, 90, 3)))
SPANS = attnkit.table(np.sort(_generator.integers(0, 90, (90, 2))))
GAINS = attnkit.table(_generator.standard_normal(9, np.float32))

SCORES = {
    "vecdot": lambda s, b, h, q, kv: s + np.vecdot(Q_ROWS[b, q], K_ROWS[b, kv]),
    "slices": lambda s, b, h, q, kv: s + (Q_ROWS[b, q, :][..., :3] * K_ROWS[b, kv, ...][..., ::2]).mean(-1),
    "hidden-layer": lambda s, b, h, q, kv: (np.tanh(s[..., None] * Q_ROWS[0, h]) * K_ROWS[0, 0] * GAINS[0]).sum(-1),
    "two-axes": lambda s, b, h, q, kv: np.max(s[..., None, None] * GRID[h], (-1, -2)) + GRID[b].min(-2)[..., 1],
    "gather": lambda s, b, h, q, kv: s * np.prod(GAINS[CHOSEN[b, q]].clip(-1, 1), axis=-1, keepdims=True)[..., 0],
    "erf": lambda s, b, h, q, kv: s * (1 + scipy.special.erf(s / 2**0.5)) + scipy.special.erf((q - kv) / 50),
    "sigmoid": lambda s, b, h, q, kv: np.log(scipy.special.expit(20 * s)) + scipy.special.expit(s * (q > kv)),
    "logaddexp": lambda s, b, h, q, kv: np.logaddexp(s, np.where(q > kv, -np.inf, s * (kv % 2))),
}
MASKS = {
    "any": lambda b, h, q, kv: (CHOSEN[b, q] == (kv // 10)[..., None]).any(-1),
    "count": lambda b, h, q, kv: (CHOSEN[b, q] > CHOSEN[b, kv]).sum(-1) >= 2,
    "span": lambda b, h, q, kv: (SPANS[q][..., 0] <= kv) & (kv <= SPANS[q][..., -1]),
    "erf": lambda b, h, q, kv: scipy.special.erf((q - kv) / 20) > 0.3,
    "combined": gallery.or_masks(
        gallery.and_masks(gallery.chunked(32), gallery.sliding_window(9)), lambda *at: at[3] < 2
    ),
}
every_device = on_kernels(("cpu.parallel", F32), ("gpu.flash", F32))


@every_device
@pytest.mark.parametrize("name", SCORES)
def test_scores_and_their_gradients(stage, dtype, name):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), score_mod=SCORES[name])
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), score_mod=SCORES[name])


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda s: np.log(np.exp(s)), 1),
        (lambda s: np.log2(np.exp(s)), np.log2(np.e)),
        (lambda s: np.log10(np.exp(s)), np.log10(np.e)),
        (lambda s: np.exp(s) / (np.exp(s) + np.exp(s)), 0),
    ],
)
def test_slopes_through_a_subnormal_number(function, slope):
    variant = problem(F32, 4, score_mod=lambda s, *_: function(s)).variant
    code = derivative.derive(variant, frozenset(), F32).slope
    np.testing.assert_allclose(interpret(code, (), score=np.float32(-90))[1], slope, atol=1e-4, equal_nan=False)


@every_device
@pytest.mark.parametrize("name", MASKS)
def test_masks(stage, dtype, name):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), mask_mod=MASKS[name])


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("name", ["erf", "vecdot", "logaddexp", "sigmoid"])
def test_them_in_the_emulator(name):
    with lab.emulator():
        options = {"score_mod": SCORES[name], "mask_mod": MASKS["any"]}
        assert_accurate_gradients(attnkit.stage("gpu.flash"), *SHAPE.random_inputs(F32), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "deterministic"), [(4, False), (18, False), (18, True)]
)  # 36 reads take three passes
def test_a_table_that_is_read_by_rows_can_be_learned(width, deterministic):
    inputs, values, step = SHAPE.random_inputs(F64), *_generator.standard_normal((2, 90, width)) / 2

    def options(rows):
        return {"score_mod": lambda s, b, h, q, kv: s + np.vecdot(rows[q], rows[kv]), "deterministic": deterministic}

    out, backward = attnkit.attention_vjp(*inputs, **options(rows := attnkit.table(values)))
    ends = [attnkit.reference.attention(*inputs, **options(attnkit.table(values + x * step))) for x in (1e-6, -1e-6)]
    wanted = ((ends[0] - ends[1]) * out).sum() / 2e-6
    assert (backward(out, wrt=rows).tables[rows] * step).sum() == pytest.approx(wanted, 1e-6)


def test_a_wide_row_takes_few_arguments():
    wide = attnkit.table(np.ones((90, 128), np.float32))
    plan = attnkit.explain(*SHAPE.random_inputs(F32), score_mod=lambda s, b, h, q, kv: s + np.vecdot(wide[q], wide[kv]))
    assert plan.stage == "cpu.parallel"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, kv: SPANS[q][0], r"row\[\.\.\., 0\]"),
        (lambda q, kv: CHOSEN[0][q], "one pair of brackets"),
        (lambda q, kv: SPANS[q].sum(), r"from the end, as in sum\(-1\)"),
        (lambda q, kv: SPANS[q].any(1), "from the end"),
        (lambda q, kv: (SPANS[q] == kv).any(-1), r"write x\[\.\.\., None\]"),
        (lambda q, kv: (kv == SPANS[q]).any(-1), r"write x\[\.\.\., None\]"),
        (lambda q, kv: SPANS[q] > 0, "returned a row"),
        (lambda q, kv: SPANS[:, q], "no slice"),
        (lambda q, kv: Q_ROWS[q % 2].sum(-1), r"1 to 512 elements; got shape \(90, 6\)"),
    ],
)
def test_what_would_depend_on_the_number_of_axes_is_refused(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attnkit.explain(*SHAPE.random_inputs(F32), mask_mod=lambda b, h, q, kv: function(q, kv))


def test_combined_masks_keep_their_coordinates_and_can_be_pickled():
    def shifting(b, h, q, kv):
        q += 50
        return q > 0

    inputs, window = SHAPE.random_inputs(F32), gallery.sliding_window(9)
    for attend in (attnkit.attention, attnkit.reference.attention):
        wanted = attend(*inputs, mask_mod=window)
        for combined in (gallery.and_masks(shifting, window), pickle.loads(pickle.dumps(gallery.or_masks(window)))):
            np.testing.assert_allclose(attend(*inputs, mask_mod=combined), wanted, atol=1e-6, equal_nan=False)
    with pytest.raises(TypeError, match="one or more functions"):
        gallery.and_masks([window])
