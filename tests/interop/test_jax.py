"""`attnkit.interop.jax.attention`, against attention in plain `jax.numpy` and under JAX's transforms."""

from functools import partial

import numpy as np
import pytest
from support.frameworks import library
from support.params import BF16
from support.processes import run_python

import attnkit
from attnkit import gallery
from attnkit.verify import accuracy
from attnkit.verify.cases import VARIANTS, Shape

jax = library("jax")
jnp, attention = jax.numpy, library("attnkit.interop.jax").attention
SHAPE = Shape(2, 4, 2, 37, 50, 16, 24)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no GPU support")
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32)) for shape in shapes or SHAPE.arrays()]


def plain(q, k, v, score_mod=None, mask_mod=None, bias=0.0, sinks=None, return_lse=True):
    """Each function is mapped over the pairs."""
    at = (
        jnp.indices((*q.shape[:3], k.shape[2]))
        + jnp.array([0, 0, k.shape[2] - q.shape[2], 0])[:, None, None, None, None]
    )
    scores = q @ k.repeat(2, 1).mT / 4 + bias
    scores = jnp.vectorize(score_mod)(scores, *at) if score_mod else scores
    scores = jnp.where(jnp.vectorize(mask_mod)(*at), scores, -jnp.inf) if mask_mod else scores
    lse = jax.nn.logsumexp(scores, -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None])
    return jnp.exp(scores - lse[..., None]) @ v.repeat(2, 1), lse


def assert_close(found, wanted):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * max(1, np.abs(y).max()), equal_nan=False)


def with_gradients(function):
    def run(*inputs):
        results, pull_back = jax.vjp(function, *inputs)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return run


def test_indices():
    chosen = jax.lax.top_k(*normal((2, 4, 37, 10)), 3)[1]
    hidden = jnp.where(jax.nn.one_hot(chosen, 10).sum(-2), 0, -jnp.inf).repeat(5, -1)

    @jax.jit
    def ours(chosen, *inputs):
        return with_gradients(lambda *x: attention(*x, indices=chosen, index_block=(1, 5), return_lse=True))(*inputs)

    assert_close(ours(chosen, *normal()), with_gradients(lambda *x: plain(*x, bias=hidden))(*normal()))


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_gradients_reach_everything_and_come_from_lse_too(wrap):
    def using(attend):
        def function(q, k, v, bias, sinks, gains, scale):
            def score_mod(score, b, h, q_pos, kv_pos):
                return scale * jnp.tanh(score) + gains[h, kv_pos % 3]

            return attend(q, k, v, bias=bias, sinks=sinks, score_mod=score_mod, return_lse=True)

        return with_gradients(function)

    inputs = normal(*SHAPE.arrays(), (4, 1, 50), 4, (4, 3), ())
    assert_close(wrap(using(attention))(*inputs), using(plain)(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_option_of_the_matrix_as_it_is_written_for_numpy(name):
    inputs, options = normal(), VARIANTS[name](SHAPE)
    out, backward = attnkit.attention_vjp(*map(np.asarray, inputs), **options)
    wanted = backward(np.cos(out))
    assert_close(
        jax.jit(with_gradients(lambda *x: attention(*x, **options)))(*inputs), (out, wanted.q, wanted.k, wanted.v)
    )


# Each also takes a learned array of shape (heads, 3, 4).
SCORES = {
    "activations": lambda s, *_: jax.nn.relu(s) + jax.nn.gelu(s, False) + jax.nn.softplus(s) + jax.nn.silu(s) ** 2,
    "integers": lambda s, b, h, q, kv, w: s + (q - kv) // 7 / 4 + (q - kv) % 3 + jnp.exp2(-(h + 1.0)) * abs(q - kv),
    "overflow": lambda s, b, h, q, kv, w: s + ((q * 2**29 + kv * 123456789) >> 30),
    "where": lambda s, b, h, q, kv, w: jnp.where(
        q > kv, s.clip(-1, w[h, 0, 0] + 3), jnp.round(kv / 2) * w[0, 1, -1] / 9
    ),
    "rows": lambda s, b, h, q, kv, w: s + jnp.dot(w[h, q % 3], w[0, kv % 3]) + (s * jnp.sin(w)[h, :, b][1:]).max(),
    "negative-index": lambda s, b, h, q, kv, w: s * w[h, 0, (q - kv).clip(-4, 3)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORES)
def test_functions_in_jax_numpy(name):
    def using(attend):
        def function(q, k, v, weights, chosen):
            def mask_mod(b, h, q_pos, kv_pos):
                return (chosen[q_pos].astype(int) == kv_pos // 10).any() | ~(kv_pos > 3)

            return attend(q, k, v, score_mod=lambda *at: SCORES[name](*at, weights), mask_mod=mask_mod, return_lse=True)

        return jax.jit(with_gradients(function))

    inputs = normal(*SHAPE.arrays(), (4, 3, 4), (50, 3))
    assert_close(using(attention)(*inputs), using(plain)(*inputs))


@pytest.mark.slow
def test_the_gallery_takes_traced_arrays():
    def function(q, k, v, biases):
        ids = jnp.arange(50) // 20
        return attention(q, k, v, score_mod=gallery.relative_position_bias(biases), mask_mod=gallery.documents(ids))

    def wanted(q, k, v, biases):
        score_mod = lambda s, b, h, q, kv: s + biases[h, (kv - q).clip(-3, 3) + 3]  # noqa: E731
        return plain(q, k, v, score_mod, lambda b, h, q, kv: q // 20 == kv // 20)[0]

    inputs = normal(*SHAPE.arrays(), (4, 7))
    assert_close(jax.jit(with_gradients(function))(*inputs), with_gradients(wanted)(*inputs))


def test_a_closure_is_read_when_the_call_is_traced():
    def layers(attend, q, k, v):
        return [attend(q, k, v, mask_mod=lambda b, h, q, kv: np.abs(q - kv) < size) for size in (3, 30)]  # noqa: B023

    assert_close(
        jax.jit(layers, static_argnums=0)(attention, *normal()), layers(attnkit.attention, *map(np.asarray, normal()))
    )


def test_vmap_twice_with_gradients_and_traced_lengths():
    q, k, v = normal((3, 2, 2, 4, 37, 16), (2, 2, 2, 50, 16), (2, 2, 50, 24))
    lengths = jnp.array([[50, 7], [20, 41], [1, 2]])

    def using(attend):
        one = lambda q, k, n: with_gradients(lambda *x: attend(*x, n))(q, k, v)  # noqa: E731
        return jax.jit(jax.vmap(jax.vmap(one, (0, 0, None)), (0, None, 0)))(q, k, lengths)

    found = using(lambda q, k, v, n: attention(q, k, v, kv_lengths=n, return_lse=True))
    assert_close(found, using(lambda q, k, v, n: plain(q, k, v, mask_mod=lambda b, h, q, kv: kv < n[b])))


def test_dropout_from_a_key_or_an_integer():
    inputs, keys = normal(), jax.random.split(jax.random.key(0))
    attend = jax.jit(lambda seed, *x: attention(*x, dropout=0.5, seed=seed))
    assert_close(attend(7, *inputs), attnkit.attention(*map(np.asarray, inputs), dropout=0.5, seed=7))
    first, second = jax.vmap(attend, (0, None, None, None))(keys, *inputs)
    assert (first == attend(keys[0], *inputs)).all()
    assert not (first == second).all()
    d_v = jax.grad(lambda v: jax.checkpoint(attend)(keys[0], *inputs[:2], v).sum())(inputs[2])
    assert float((d_v * inputs[2]).sum()) == pytest.approx(float(first.sum()), abs=1e-3)


@pytest.mark.slow
def test_bfloat16_in_the_other_layout_and_float64():
    inputs = SHAPE.random_inputs(BF16, "blhd")
    found = jax.jit(lambda *x: attention(*x, layout="blhd", causal=True, return_lse=True))(*inputs)
    for wanted, x in zip(accuracy.expect(*inputs, layout="blhd", causal=True), found, strict=True):
        assert wanted.judge(np.asarray(x)).passed
    with jax.enable_x64():
        q, k, v = SHAPE.random_inputs(np.dtype(float))
        options = {"score_mod": lambda s, b, h, q, kv: s + (q - kv) / 7}
        np.testing.assert_allclose(
            attention(q, k, v, **options), attnkit.reference.attention(q, k, v, **options), atol=1e-12
        )


def test_a_table_keeps_its_64_bits():
    times, inputs = attnkit.table(1.7e9 + np.arange(50) / 7), normal()
    options = {"score_mod": lambda s, b, h, q, kv: s + (times[q] - times[kv])}
    assert_close(attention(*inputs, **options), attnkit.attention(*map(np.asarray, inputs), **options))


@pytest.mark.slow
def test_shard_map_sums_the_gradient_of_what_is_replicated():
    code = """
import jax, numpy as np
from attnkit.interop.jax import attention
attend = lambda sinks, x: attention(x, x, x, sinks=sinks)
mesh, P = jax.sharding.Mesh(jax.devices("cpu"), ("batch",)), jax.sharding.PartitionSpec
sharded = jax.shard_map(attend, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
inputs = np.ones(3, np.float32), np.random.default_rng(0).standard_normal((2, 3, 20, 16), np.float32)
found, wanted = (jax.jit(jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1)))(*inputs) for f in (sharded, attend))
print(mesh.size, all(np.allclose(x, y, 1e-4, 1e-4) for x, y in zip(found, wanted)))
"""
    assert run_python(code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu") == "2 True"


def test_a_derivative_that_it_lacks_is_an_error():
    q, k, v = normal()
    loss = lambda q: attention(q, k, v).sum()  # noqa: E731
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda q: jax.grad(loss)(q).sum())(q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda q: jax.jvp(loss, (q,), (q,))[1])(q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.jvp(lambda q: jax.jvp(loss, (q,), (q,))[1], (q,), (q,))
    with pytest.raises(NotImplementedError, match="q, k and v only"):
        jax.jvp(lambda bias: attention(q, k, v, bias=bias), *[(jnp.ones(50),)] * 2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_tangents_and_the_gradients_of_meanflows_loss(transform, is_mapped):
    *inputs, bias, t_q, t_k = normal(*SHAPE.arrays(), (4, 37, 50), *SHAPE.arrays()[:2])

    def results(function):
        def loss(q, k, v, bias):
            attend = partial(function, v=v, bias=bias, score_mod=lambda s, *_: jnp.tanh(s), return_lse=True)
            along = lambda factor: jax.jvp(attend, (q, k), (factor * t_q, t_k))  # noqa: E731
            values, tangents = jax.vmap(along)(jnp.arange(2.0)) if is_mapped else along(1)
            return sum(
                ((x - jax.lax.stop_gradient(t)) ** 2).sum() for x, t in zip(values, tangents, strict=True)
            ), tangents

        return jax.tree.leaves(jax.grad(transform(loss), range(4), has_aux=True)(*inputs, bias))

    for ours, theirs in zip(results(attention), results(plain), strict=True):
        assert abs(ours - theirs).max() <= 2e-5 * abs(theirs).max()


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, tangent: (straight_through(*x), *tangent))


@pytest.mark.parametrize(
    ("make_options", "error", "message"),
    [
        (lambda x: {"scale": x}, TypeError, "scale must be a plain number"),
        (lambda x: {"bias": jnp.ones((3, 3)) * x}, ValueError, "bias must broadcast"),
        (lambda x: {"out": x}, TypeError, "no option 'out'"),
        (lambda x: {"q_offset": np.array([2**32, 0])}, ValueError, "q_offset must be from"),
        (lambda x: {"score_mod": lambda s, *_: jax.lax.lgamma(s)}, TypeError, "JAX's lgamma cannot be traced"),
        (lambda x: {"score_mod": lambda s, *_: straight_through(s)}, TypeError, "custom_jvp_call cannot be traced"),
        (lambda x: {"score_mod": lambda s, *_: jax.lax.stop_gradient(s)}, TypeError, "cannot be traced"),
    ],
)
def test_bad_options_are_refused_while_tracing(make_options, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(lambda x: attention(*normal(), **make_options(x)))(1.0)
