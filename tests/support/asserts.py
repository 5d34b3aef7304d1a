"""Run a stage, and check what it gives."""

import numpy as np
import pytest

import attnkit
from attnkit.arguments.call import check_call
from attnkit.variants import promotion, tape
from attnkit.verify import gradients, stats, tangents
from attnkit.verify.rules import rule
from support.inputs import host, normal_like, on


def require(stage):
    if reason := stage.why_unavailable():
        pytest.skip(reason)


def run(stage, q, k, v, **options):
    """The result and lse, on the host. The result is written over NaN, which shows any part left out."""
    require(stage)
    q, k, v = on(stage.device, q, k, v)
    (out,) = on(stage.device, np.full(check_call(q, k, v, **options).out_shape, np.nan, q.dtype))
    out, lse = attnkit.attention(q, k, v, stage=stage, return_lse=True, out=out, **options)
    return host(out), host(lse)


def assert_meets(expected, results):
    for what, wanted, result in zip(("result", "lse"), expected, results, strict=False):
        verdict = wanted.judge(result)
        assert verdict.passed, f"{what}: {verdict}"


def expect(stage, q, k, v, **options):
    """By the stage's own accuracy rule."""
    return rule(stage.is_approximate).expect(q, k, v, **options)


def assert_accurate(stage, q, k, v, **options):
    results = run(stage, q, k, v, **options)
    assert_meets(expect(stage, *on(stage.device, q, k, v), **options), results)
    return results


def assert_same_bits(first, second):
    first, second = host(first), host(second)
    assert (first.dtype, first.shape) == (second.dtype, second.shape)
    assert not np.isnan(first.astype(np.float64)).any()
    are_same = first.tobytes() == second.tobytes()  # pytest would take minutes to show the difference
    assert are_same, f"they differ at {np.argwhere(first != second)[:5].tolist()}"


def as_dict(gradients):
    found = {**vars(gradients), **gradients.tables, "tables": None}
    return {key: host(value) for key, value in found.items() if value is not None}


def run_backward(stage, q, k, v, d_out=None, d_lse=None, wrt=(), closure=True, **options):
    """The gradients on the host, by name or table; then the `d_out` and `d_lse` that they are for."""
    require(stage)
    q, k, v = on(stage.device, q, k, v)
    (out, lse), backward = attnkit.attention_vjp(q, k, v, stage=stage, return_lse=True, **options)
    if d_out is None:
        d_out, d_lse = normal_like(out), normal_like(lse)
    d_out, d_lse = (None if x is None else on(stage.device, x)[0] for x in (d_out, d_lse))
    # The gradients are likely to get this memory, which shows any part left out.
    on(stage.device, *(np.full(x.shape, np.nan, x.dtype) for x in (q, k, v)))
    if closure:
        return as_dict(backward(d_out, d_lse, wrt)), d_out, d_lse
    found = attnkit.attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, wrt=wrt, stage=stage, **options)
    return as_dict(found), d_out, d_lse


def assert_each_meets(expected, found):
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        verdict = wanted.judge(found[key])
        assert verdict.passed, f"{key}: {verdict}"


def assert_accurate_gradients(stage, q, k, v, d_out=None, wrt=(), closure=True, **options):
    found, d_out, d_lse = run_backward(stage, q, k, v, d_out, None, wrt, closure, **options)
    expected = gradients.expect(d_out, *on(stage.device, q, k, v), d_lse, wrt, **options)
    assert_each_meets(expected, found)
    assert {found[name].dtype for name in "qkv"} == {q.dtype}
    return found, expected


def run_jvp(stage, primals, along, **options):
    """The result, lse and their tangents, on the host."""
    require(stage)
    along = [None if x is None else on(stage.device, x)[0] for x in along]
    results = attnkit.attention_jvp(on(stage.device, *primals), along, stage=stage, return_lse=True, **options)
    return [host(x) for pair in results for x in pair]


def assert_accurate_jvp(stage, primals, along=None, **options):
    along = along or [normal_like(x, seed) for seed, x in enumerate(primals, 7)]
    results = run_jvp(stage, primals, along, **options)
    primals, along = ([None if x is None else on(stage.device, x)[0] for x in three] for three in (primals, along))
    assert_meets(expect(stage, *primals, **options), results[:2])
    assert_meets(tangents.expect(primals, along, **options), results[2:])
    return results


def run_stats(stage, q, k, **options):
    require(stage)
    found = attnkit.attention_stats(*on(stage.device, q, k), stage=stage, **options)
    return {name: host(x) for name, x in vars(found).items()}


def assert_accurate_stats(stage, q, k, **options):
    found = run_stats(stage, q, k, **options)
    assert_each_meets(stats.expect(*on(stage.device, q, k), **options), found)
    return found


def interpret(code, arguments, **inputs):
    """Runs lowered code on NumPy arrays, in exactly the types that it names."""
    words, values = tape.by_word(arguments), []
    for op, dtype, operands, detail in code.instructions:
        x = [values[i] for i in operands]
        if op in ("constant", "number"):
            value = detail if op == "constant" else words[detail]
        elif op == "load":
            assert (x[0] >= 0).all()
            value = words[detail].on(None).ravel()[x[0]]
        elif op == "bit_length":
            value = np.frexp(x[0])[1]
        else:
            value = inputs[op] if not x else x[0] if op == "cast" else promotion.function_named(op)(*x)
        values.append(np.asarray(value).astype(dtype))
    return [values[i] for i in code.results]
