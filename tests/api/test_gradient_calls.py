"""The reference gradient and its rule, the gradient of `merge`, and the arguments of the backward calls."""

import tracemalloc

import numpy as np
import pytest
from support.asserts import as_dict, assert_each_meets, assert_same_bits
from support.inputs import host, normal_like, on
from support.params import F16, F32, F64, both_devices
from support.score_functions import FUNCTIONS

import attnkit
from attnkit import reference
from attnkit.verify import gradients
from attnkit.verify.cases import Shape


def test_the_reference_agrees_with_finite_differences():
    generator, heads = np.random.default_rng(0), len(FUNCTIONS)
    values = dict(zip("qkv", Shape(2, heads, 3, 5, 9, 4, 3).random_inputs(F64), strict=True))
    values |= {name: generator.uniform(0, 0.3, heads) for name in ("sinks", "alibi_slopes")}
    values |= {"bias": generator.standard_normal((heads, 1, 9)), "table": np.linspace(1.1, 1.9, 7)}
    table = attnkit.table(values["table"])

    def by_head(score, b, h, q_pos, kv_pos):
        return sum(
            np.where(h == i, function(score, table[q_pos + 0], kv_pos), 0) for i, function in enumerate(FUNCTIONS)
        )

    options = {"score_mod": by_head, "softcap": 3, "dropout": 0.2, "seed": 1, "causal": True, "q_lengths": [5, 3]}
    d_out, d_lse = generator.standard_normal((2, heads, 5, 3)), generator.standard_normal((2, heads, 5))
    d_lse[1, :, 3:] = 0

    def loss(name, change):
        changed = values | {name: values[name] + change}
        table.update(changed.pop("table"))
        out, lse = reference.attention(**changed, return_lse=True, **options)
        return (out * d_out).sum() + (lse * d_lse).sum()

    arrays = {name: x for name, x in values.items() if name != "table"}
    expected = gradients.expect(d_out, d_lse=d_lse, wrt=("bias", "sinks", "alibi_slopes", table), **arrays, **options)
    for name in [*values] * 3:
        step = 1e-7 * generator.standard_normal(values[name].shape)
        predicted = (expected[table if name == "table" else name].values * step).sum()
        assert (loss(name, step) - loss(name, -step)) / 2 == pytest.approx(predicted, rel=1e-5)


@pytest.mark.parametrize("fault", ["a lost key", "a lost query", "tf32", "nan"])
def test_the_rule_catches(fault):
    q, k, v = Shape(1, 1, 1, 256, 256, 64, 64).random_inputs(F32 if fault == "tf32" else F16)
    d_out, mask = normal_like(q), np.ones((256, 256), bool)
    expected = gradients.expect(d_out, q, k, v)
    mask[:, 100], mask[100] = fault != "a lost key", fault != "a lost query"
    mask[100, 100] = fault in ("tf32", "nan")
    if fault == "tf32":
        q, k = (x.astype(F16).astype(F32) for x in (q, k))  # as many bits
    for name, wrong in gradients.expect(d_out * (np.nan if fault == "nan" else 1), q, k, v, mask=mask).items():
        assert not expected[name].judge(wrong.values).passed


@both_devices
@pytest.mark.parametrize("dtype", [F64, F16], ids=str)
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_gradients_pass_through_merge(device, dtype, layout):
    q, k, v = on(device, *Shape(2, 3, 1, 50, 90, 64, 64).random_inputs(dtype, layout))
    options, sinks, axis = {"causal": True, "q_offset": -5, "layout": layout}, [0, 3, -np.inf], layout.index("l")
    parts, backwards = [], []
    for first, end in ((0, 20), (20, 20), (20, 90)):
        keys = (slice(None),) * axis + (slice(first, end),)
        part, backward = attnkit.attention_vjp(q, k[keys], v[keys], kv_offset=first, return_lse=True, **options)
        parts.append(part)
        backwards.append(backward)
    (out, lse), merge_backward = attnkit.merge_vjp(parts, sinks=sinks, layout=layout)
    d_out, d_lse = normal_like(out), normal_like(lse)
    merged = merge_backward(d_out, d_lse)
    shares = [as_dict(backward(*part)) for backward, part in zip(backwards, merged.parts, strict=True)]
    found = {name: np.concatenate([share[name] for share in shares], axis) for name in "kv"}
    found |= {"q": sum(share["q"] for share in shares), "sinks": host(merged.sinks)}
    assert_each_meets(gradients.expect(d_out, q, k, v, d_lse, "sinks", sinks=sinks, **options), found)
    with pytest.raises(ValueError, match="d_out must have shape"):
        merge_backward(d_out[:1])


X = np.ones((1, 2, 3, 4), F32)
FLOATS, OTHER, INTEGERS = attnkit.table([1.0]), attnkit.table([2.0]), attnkit.table([1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"d_out": X[0]}, r"d_out must have shape \(1, 2, 3, 4\)"),
        ({"d_out": X.astype(F64)}, "d_out must have the dtype of q"),
        ({"d_out": None}, "d_out must be a NumPy"),
        ({"out": X[..., :2]}, "out must have shape"),
        ({"lse": X[..., 0].astype(F16)}, "lse must be float32"),
        ({"d_lse": X[0, ..., 0]}, r"d_lse must have shape \(1, 2, 3\)"),
        ({"wrt": ["bias"]}, "the call has no bias"),
        ({"wrt": ["mask"]}, "wrt takes 'bias', 'sinks', 'alibi_slopes' and tables; got 'mask'"),
        ({"wrt": X}, "in a tuple or list; got ndarray"),
        ({"wrt": [X]}, "tables; got ndarray"),
        ({"wrt": [INTEGERS]}, "only a table of floats"),
        ({"wrt": [OTHER]}, "score_mod does not read"),
        ({"wrt": [OTHER], "score_mod": lambda s, *_: s * FLOATS[0]}, "score_mod does not read"),
        ({"deterministic": 1}, "deterministic must be True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attnkit.attention_backward(**{"d_out": X, "q": X, "k": X, "v": X, "out": X, "lse": X[..., 0]} | arguments)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cpu.blocked", "no backward pass. Stages that can: cpu.parallel, cpu.simd, cpu.naive"),
        pytest.param("gpu.tiled", "no backward pass. Stages that can: gpu.mma, gpu.flash", marks=pytest.mark.gpu),
    ],
)
def test_a_stage_with_no_backward_pass_refuses_before_the_forward_pass(name, message):
    x, out = on(name[:3], X, 7 * X)
    with pytest.raises(attnkit.UnsupportedError, match=message):
        attnkit.attention_vjp(x, x, x, stage=name, out=out)
    assert (out == 7).all()


def test_the_closure_keeps_its_numbers_and_notices_a_changed_table():
    q, k, v = Shape(1, 1, 1, 9, 9, 4, 4).random_inputs(F32)
    gain, table = 2.0, attnkit.table([0.5])
    out, backward = attnkit.attention_vjp(q, k, v, score_mod=lambda s, *_: gain * table[0] * s)
    gain = 5.0
    assert_each_meets(gradients.expect(out, q, k, v), as_dict(backward(out, wrt=("q", "k"))))
    table.update([0.6])
    with pytest.raises(ValueError, match="updated after the forward pass"):
        backward(out)


def test_memory_is_linear_in_the_length():
    q, k, v = Shape(1, 1, 1, 8192, 8192, 8, 8).random_inputs(F32)
    options = {"bias": q[..., 0], "stage": "cpu.simd"}
    out, backward = attnkit.attention_vjp(q, k, v, **options)
    backward(out, wrt="bias")  # compiles
    tracemalloc.start()
    attnkit.attention_vjp(q, k, v, **options)[1](out, wrt="bias")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8192**2 / 10  # a fortieth of the scores


@both_devices
@pytest.mark.parametrize(
    "options",
    [
        {"kv_lengths": [30, 9], "q_lengths": [20, 9], "causal": True},
        {"q_offset": [3, 9], "kv_offset": [2, 4], "causal": True},
        {"cu_seqlens_q": [0, 7, 20], "cu_seqlens_k": [0, 9, 30]},
        {"sinks": np.ones(2, F32), "alibi_slopes": np.full(2, 0.5, F32)},
        {"mask": np.arange(30) % 3 > 0, "bias": np.linspace(0, 3, 30)},
    ],
    ids=lambda options: "-".join(options),
)
def test_backward_has_its_own_copy_of_the_options_and_of_lse(device, options):
    inputs = on(device, *Shape(2, 2, 1, 20, 30, 8, 8).random_inputs(F32))
    inputs = [x[0] for x in inputs] if "cu_seqlens_q" in options else inputs
    arrays = {name: on(device, np.array(x))[0] for name, x in options.items() if name != "causal"}
    (out, lse), backward = attnkit.attention_vjp(*inputs, return_lse=True, **options | arrays)
    wanted = backward(out)
    for array in (lse, *arrays.values()):
        array[...] = 0
    for name in "qkv":
        assert_same_bits(getattr(backward(out), name), getattr(wanted, name))
