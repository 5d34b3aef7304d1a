"""`attnkit.interop.torch.attention`, against attention in plain PyTorch and under PyTorch's transforms."""

import copy
import math
from functools import partial

import numpy as np
import pytest
from support.frameworks import assert_same_with_gradients, library
from support.params import needs_nvrtc
from support.processes import run_python

import attnkit
from attnkit import gallery, lab
from attnkit.dispatch import plans
from attnkit.verify import accuracy
from attnkit.verify.cases import VARIANTS, Shape

torch = library("torch")
attention = library("attnkit.interop.torch").attention
forward_ad = torch.autograd.forward_ad
operators = library("attnkit.interop.torch.operators")
pytestmark = pytest.mark.usefixtures("torch_device")
SHAPE = Shape(2, 4, 2, 37, 50, 16, 24)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes or SHAPE.arrays()]


def plain(q, k, v, causal=False, edit=lambda scores: scores, sinks=None):
    """The result and lse."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = edit(q @ k.mT / math.sqrt(q.shape[-1]))
    if causal:
        scores = scores.masked_fill(distances(q, k) < 0, -math.inf)
    lse = scores.logsumexp(-1) if sinks is None else torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def distances(q, k):
    return torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None] - torch.arange(k.shape[-2])


def as_numpy(x):
    return x.detach().double().cpu().numpy()


def test_gradients_reach_everything_and_come_from_lse_too():
    q, k, v, bias, sinks, slopes, gains, scale = everything = leaves(*SHAPE.arrays(), (4, 1, 50), 4, 4, (4, 3), ())

    def ours():
        def score_mod(score, b, h, q_pos, kv_pos):
            return scale * score + gains[h, kv_pos % 3]

        options = {"bias": bias, "sinks": sinks, "alibi_slopes": slopes / 20, "score_mod": score_mod}
        return attention(q, k, v, causal=True, return_lse=True, **options)

    def edit(scores):
        biased = scores + bias - slopes[:, None, None] / 20 * distances(q, k).abs()
        return scale * biased + gains[:, None, torch.arange(50) % 3]

    assert_same_with_gradients(ours, lambda: plain(q, k, v, True, edit, sinks), *everything)
    assert_same_with_gradients(lambda: ours()[1], lambda: plain(q, k, v, True, edit, sinks)[1], q, k, sinks)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_indices(compiles):
    q, k, v = leaves()
    chosen = torch.rand(2, 4, 37, 10).topk(3).indices
    hidden = torch.full((2, 4, 37, 10), -math.inf).scatter(-1, chosen, 0).repeat_interleave(5, -1)

    def ours():
        return attention(q, k, v, indices=chosen, index_block=(1, 5))

    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    assert_same_with_gradients(ours, lambda: plain(q, k, v, edit=lambda scores: scores + hidden)[0], q, k, v)


def test_gradients_are_laid_out_as_their_inputs_are():
    inputs = [x.transpose(1, 2) for x in leaves(*SHAPE.arrays("blhd"))]
    gradients = torch.autograd.grad(attention(*inputs).sum(), inputs)
    assert [x.stride() for x in gradients] == [x.stride() for x in inputs]
    torch.testing.assert_close(gradients, torch.autograd.grad(plain(*inputs)[0].sum(), inputs), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_option_of_the_matrix_as_it_is_written_for_numpy(name):
    q, k, v = inputs = leaves()
    arrays, options = [x.detach().cpu().numpy() for x in inputs], VARIANTS[name](SHAPE)
    out, backward = attnkit.attention_vjp(*arrays, **options)
    (found := attention(q, k, v, **options)).backward(torch.tensor(out))
    wanted = backward(out)
    for x, y in zip((found, q.grad, k.grad, v.grad), (out, wanted.q, wanted.k, wanted.v), strict=True):
        np.testing.assert_allclose(as_numpy(x), y, atol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize(("axes", "layout"), [(4, "blhd"), (3, "blhd"), (3, "bhld"), (2, "bhld")])
def test_dtypes_layouts_and_fewer_axes(dtype, axes, layout):
    shapes = [shape[-axes:] for shape in SHAPE.arrays(layout)]
    q, k, v = leaves(*shapes, dtype=getattr(torch, dtype))
    out, lse = attention(q, k, v, layout=layout, causal=True, return_lse=True)
    arrays = [as_numpy(x).astype(attnkit.device.formats.DTYPES[dtype]) for x in (q, k, v)]
    for wanted, found in zip(accuracy.expect(*arrays, layout=layout, causal=True), (out, lse), strict=True):
        assert wanted.judge(as_numpy(found)).passed
    out.sum().backward()  # whose gradient is one broadcast number
    assert (out.dtype, v.grad.dtype) == (q.dtype, q.dtype)
    assert v.grad.sum().item() == pytest.approx(out.numel(), 0.01)


def test_packed_sequences_pages_out_and_empty_calls():
    q, k, v = leaves((2, 30, 16), (2, 30, 16), (2, 30, 16))
    cuts = torch.tensor([0, 12, 30], dtype=torch.int32)
    assert_same_with_gradients(
        lambda: attention(q, k, v, causal=True, cu_seqlens_q=cuts, cu_seqlens_k=[0, 12, 30]),
        lambda: torch.cat([plain(q[:, x], k[:, x], v[:, x], True)[0] for x in (slice(12), slice(12, 30))], 1),
        *(q, k, v),
    )
    pages = {"page_table": torch.tensor([[0]]), "kv_lengths": [30]}
    paged = attention(q[None], k[None], v[None], **pages)
    assert paged.allclose(plain(q, k, v)[0], atol=1e-5)
    with pytest.raises(attnkit.UnsupportedError, match="backward"):
        paged.sum().backward()
    out = torch.empty(2, 30, 16)
    assert attention(q, k, v, out=out) is out
    assert out.requires_grad
    attention(q, k[:, :0], v[:, :0]).sum().backward()
    assert (q.grad == 0).all()


@pytest.mark.slow
def test_gradcheck():
    def function(q, k, v, bias, sinks, gains):
        options = {"bias": bias, "sinks": sinks, "score_mod": lambda score, b, h, q, kv: torch.tanh(score * gains[h])}
        return attention(q, k, v, causal=True, return_lse=True, dropout=0.2, seed=5, **options)

    inputs = leaves((1, 2, 5, 4), (1, 1, 6, 4), (1, 1, 6, 3), (5, 6), 2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)


@pytest.mark.slow
def test_opcheck():
    inputs, constants = leaves(*SHAPE.arrays(), 4), ("{'sinks': ('array', 0), 'scale': ('float', 0)}", [], [0.3])
    torch.library.opcheck(operators.forward_op, (inputs, *constants, "bhld", 3))
    inputs = [x.detach() for x in inputs]
    out, rows = operators.forward_op(inputs, *constants, "bhld", 3)
    torch.library.opcheck(operators.backward_op, ([torch.randn_like(out), out, rows, *inputs], None, *constants, [0]))


def test_a_derivative_that_it_lacks_is_an_error_and_never_zero():
    q, k, v = leaves()
    (d_q,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (d_q.square().sum() + q.sum()).backward()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(lambda y: attention(y, k, v).sum())(x).sum())(q)
    _, tangent = torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        tangent.sum().backward()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.jvp(lambda x: torch.func.jvp(lambda y: attention(y, k, v), (x,), (q,))[1], (q,), (q,))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.jvp(torch.func.grad(lambda x: attention(x, k, v).sum()), (q,), (q,))
    with pytest.raises(NotImplementedError, match="q, k and v only"):
        torch.func.jvp(lambda bias: attention(q, k, v, bias=bias), *[(torch.ones(50),)] * 2)
    with pytest.raises(TypeError, match="scale has no gradient"):
        attention(q, k, v, scale=leaves(())[0]).sum().backward()


@pytest.mark.parametrize("transform", ["func", "forward_ad", "vmap inside", "vmap outside"])
def test_tangents_and_the_gradients_of_meanflows_loss(transform):
    (*inputs, bias), tangents = leaves(*SHAPE.arrays(), (4, 37, 50)), tuple(x.detach() for x in leaves())

    def with_tangents(function):
        if transform == "forward_ad":
            with forward_ad.dual_level():
                duals = function(*map(forward_ad.make_dual, inputs[:2], tangents), inputs[2])
                return zip(*map(forward_ad.unpack_dual, duals), strict=True)
        if transform == "vmap outside":
            return torch.vmap(lambda *six: torch.func.jvp(function, six[:3], six[3:]))(*inputs, *tangents)
        return torch.func.jvp(function if transform == "func" else torch.vmap(function), tuple(inputs), tangents)

    def residuals(function):
        return tuple(x - t.detach() for x, t in zip(*with_tangents(function), strict=True))

    assert_same_with_gradients(
        lambda: residuals(partial(attention, causal=True, bias=bias, softcap=4, return_lse=True)),
        lambda: residuals(partial(plain, causal=True, edit=lambda s: 4 * torch.tanh(s / 4) + bias)),
        *inputs,
        bias,
    )


def test_a_jvp_takes_one_pass(monkeypatch):
    inputs = tuple(leaves((1, 1, 20, 3), (1, 1, 4, 3), (1, 1, 4, 2)))
    wanted = torch.func.jacrev(attention, (0, 1, 2))(*inputs)
    monkeypatch.setattr(plans.Plan, "forward", None)
    torch.testing.assert_close(torch.func.jacfwd(attention, (0, 1, 2))(*inputs), wanted)


@pytest.mark.slow
def test_the_same_under_compile():
    q, k, v = leaves()
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    slope = torch.func.grad(lambda q: attention(q, k, v).sum())
    assert_same_with_gradients(lambda: compiled(slope)(q), lambda: slope(q))
    assert_same_with_gradients(lambda: compiled(torch.vmap(attention))(q, k, v), lambda: attention(q, k, v), q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        compiled(torch.func.grad(lambda q: slope(q).sum()))(q.detach())
    with forward_ad.dual_level():  # this breaks the graph
        dual = forward_ad.make_dual(q.detach(), q.detach()), k.detach(), v.detach()
        found = compiled(attention, fullgraph=False)(*dual)
        torch.testing.assert_close(*(forward_ad.unpack_dual(x).tangent + 0 for x in (found, plain(*dual)[0])))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["documents", "relative-bias", "numpy", "attribute"])
def test_a_function_that_compile_cannot_follow_runs_as_it_does_without(name):
    functions = {"numpy": lambda s, *_: np.tanh(s), "attribute": lambda s, *_: s.data}
    inputs, options = leaves(), {"score_mod": functions[name]} if name in functions else VARIANTS[name](SHAPE)
    compiled = torch.compile(lambda: attention(*inputs, **options).sin(), backend="aot_eager")
    if name == "attribute":
        with pytest.raises(AttributeError, match=r"no \.data"):
            compiled()
    else:
        assert_same_with_gradients(compiled, lambda: attention(*inputs, **options).sin(), *inputs)


def test_the_plain_call_points_to_the_adapter():
    with pytest.raises(TypeError, match=r"q needs gradients.*attnkit\.interop\.torch"):
        attnkit.attention(*leaves())


def test_backward_sees_the_call_as_it_was():
    q, k, v = leaves()
    size, table, lengths = 5, attnkit.table(np.ones(4, np.float32)), torch.tensor([50, 9])

    def run():
        functions = {"mask_mod": lambda b, h, q, kv: q - kv < size, "score_mod": lambda s, b, h, q, kv: s * table[h]}
        return attention(q, k, v, kv_lengths=lengths, **functions).sum()

    wanted, loss = torch.autograd.grad(run(), q), run()
    size = 9
    table.update(np.zeros(4, np.float32))
    assert torch.equal(torch.autograd.grad(loss, q, retain_graph=True)[0], wanted[0])
    lengths += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_gallery_learns_a_tensor():
    *inputs, biases = leaves(*SHAPE.arrays(), (4, 7))
    edit = lambda scores: scores + biases[:, (-distances(*inputs[:2])).clamp(-3, 3) + 3]  # noqa: E731
    assert_same_with_gradients(
        lambda: attention(*inputs, score_mod=gallery.relative_position_bias(biases)),
        lambda: plain(*inputs, edit=edit)[0],
        biases,
    )


def test_dropout_follows_the_generator_and_survives_checkpointing():
    q, k, v = leaves()

    def run(wrap=lambda function, *inputs, **_: function(*inputs)):
        torch.manual_seed(3)
        return wrap(lambda *x: attention(*x, dropout=0.5).sin(), q, k, v, use_reentrant=False)

    assert not torch.equal(run(), attention(q, k, v, dropout=0.5).sin())
    assert_same_with_gradients(lambda: run(torch.utils.checkpoint.checkpoint), run, q, k, v, tolerance=0)


def test_pytorchs_switch_for_determinism(monkeypatch):
    problems, forward = [], plans.Plan.forward
    monkeypatch.setattr(plans.Plan, "forward", lambda *given: (problems.append(given[1]), forward(*given)))
    for is_on in (False, True):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", partial(bool, is_on))
        attention(*leaves())
    assert [problem.deterministic for problem in problems] == [False, True]


@pytest.mark.slow
def test_autocast(torch_device):
    q, k, v, bias = inputs = leaves(*SHAPE.arrays(), 50)
    with torch.autocast(torch_device, torch.bfloat16):
        out = attention(q, k.bfloat16(), v, bias=bias)
    assert out.dtype == torch.bfloat16
    assert_same_with_gradients(lambda: out, lambda: plain(q, k, v, edit=bias.add)[0], *inputs, tolerance=0.03)


@pytest.mark.parametrize("options", [{}, {"score_mod": lambda s, b, h, q, kv: s * (b + 1)}], ids=["joined", "looped"])
def test_vmap_and_per_sample_gradients(options):
    q, k, v = leaves((2, 4, 3, 37, 16), (3, 2, 2, 50, 16), (2, 2, 50, 24))
    attend = lambda q, k, v: attention(q, k, v, causal=True, return_lse=True, **options)  # noqa: E731
    looped = lambda f: tuple(map(torch.stack, zip(*(f(q[:, :, i], k[i], v) for i in range(3)), strict=True)))  # noqa: E731
    assert_same_with_gradients(lambda: torch.vmap(attend, (2, 0, None))(q, k, v), lambda: looped(attend), q, k, v)
    grad = torch.func.grad(lambda *x: sum(each.square().sum() for each in attend(*x)), (0, 1, 2))
    assert_same_with_gradients(lambda: torch.vmap(grad, (2, 0, None))(q, k, v), lambda: looped(grad))


def test_torch_func_reaches_a_captured_tensor():
    q, k, v, gains = leaves(*SHAPE.arrays(), (3, 4))
    ours = torch.func.grad(lambda g: attention(q, k, v, score_mod=lambda s, b, h, q, kv: s * g[h]).square().sum())
    theirs = torch.func.grad(lambda g: plain(q, k, v, edit=g[:, None, None].mul)[0].square().sum())
    assert_same_with_gradients(lambda: torch.vmap(ours)(gains), lambda: torch.vmap(theirs)(gains))


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.gains, self.sinks = (torch.nn.Parameter(torch.randn(4)) for _ in range(2))
        self.options = options

    def forward(self, x, documents, size):
        def score_mod(score, b, h, q, kv):
            return 3 * torch.tanh(score * self.gains[h] / 3) + (q - kv).clamp(max=4) * 0.1

        def mask_mod(b, h, q, kv):
            return (documents[b, q] == documents[b, kv]) & (torch.abs(q - kv) < size)

        return attention(x, x.cos(), x.sin(), sinks=self.sinks, score_mod=score_mod, mask_mod=mask_mod, **self.options)


def layer_inputs(length):
    return leaves((2, 4, length, 16))[0], torch.randint(2, (2, length)), length // 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_new_lengths_numbers_and_tensors(backend, torch_device):
    layer = Layer(
        causal=True, window=(20, None), stage=attnkit.stage("cpu.simd" if torch_device == "cpu" else "gpu.flash")
    )
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for length in (30, 41, 52, 63):
        with torch.compiler.set_stance("fail_on_recompile" if length > 41 else "default"):
            inputs = layer_inputs(length)
            assert_same_with_gradients(
                partial(compiled, *inputs), partial(layer, *inputs), inputs[0], *layer.parameters()
            )


@pytest.mark.slow
def test_compiled_dropout_is_new_at_each_call():
    q, k, v = leaves()
    compiled = torch.compile(lambda: attention(q, k, v, dropout=0.5, kv_lengths=[50, 9]), fullgraph=True)
    out, again = compiled(), compiled()
    assert not torch.equal(out, again)
    assert (v * torch.autograd.grad(out.sum(), v)[0]).sum().item() == pytest.approx(out.sum().item(), abs=1e-3)


@pytest.mark.slow
def test_export_and_meta_tensors():
    layer, inputs = Layer(), layer_inputs(30)
    exported = torch.export.export(layer, inputs).module()
    assert_same_with_gradients(lambda: exported(*inputs), lambda: layer(*inputs), inputs[0])
    assert attention(*(x.to("meta") for x in leaves())).shape == (2, 4, 37, 24)


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, torch_device):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        layer, inputs = Layer(), layer_inputs(30)
        wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
        for model in (layer, layer, wrapped, wrapped):
            model(*inputs).sum().backward()
        torch.testing.assert_close(wrapped.module.gains.grad, layer.gains.grad)
    finally:
        torch.distributed.destroy_process_group()


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("stage", ["gpu.hopper", "draft"])
def test_a_gpu_stage_in_the_emulator(stage, in_empty_folder):
    with torch.device("cpu"):
        layer, (x, documents, size) = Layer(), layer_inputs(37)
        half = lambda **options: attention(*[torch.cat([x] * 2, -1).half()] * 3, causal=True, **options)  # noqa: E731
        with lab.emulator():
            if stage == "draft":
                assert_same_with_gradients(lambda: half(stage=lab.copy("draft", "mine.cu")), half, x, tolerance=4e-3)
                return
            (emulated := copy.copy(layer)).options = {"stage": stage}
            ours, theirs = (lambda each=each: each(x.half(), documents, size) for each in (emulated, layer))
            assert_same_with_gradients(ours, theirs, x, *layer.parameters(), tolerance=4e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"casual": True}, TypeError, "no option 'casual'"),
        ({"layout": "x')y"}, ValueError, "layout must be"),
        ({"window": 5}, TypeError, r"window must be \(left, right\)"),
        ({"mask_mod": 5}, TypeError, "mask_mod must be a function"),
        ({"softcap": object()}, TypeError, "softcap cannot take a"),
        ({"stage": "cpu.none"}, ValueError, "there is no stage"),
        ({"kv_lengths": [1.5, 2]}, TypeError, "one integer per sequence"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        attention(*leaves(), **options)


@pytest.mark.slow
def test_attnkit_itself_loads_no_framework():
    code = (
        "import sys, attnkit.lab, attnkit.nn, attnkit.interop; print({'torch', 'jax', 'transformers'} & {*sys.modules})"
    )
    assert run_python(code) == "set()"
