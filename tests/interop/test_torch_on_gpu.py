"""The PyTorch adapter with streams, graphs, the allocator and several GPUs."""

import pytest
from support.frameworks import assert_same_with_gradients, library

from attnkit.device import cuda_runtime

torch = library("torch")
attention = library("attnkit.interop.torch").attention
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def leaves(device="cuda"):
    return [torch.randn(2, 4, 300, 64, dtype=torch.float16, device=device, requires_grad=True) for _ in range(3)]


def step(q, k, v, **options):
    out = attention(q, k, v, causal=True, **options)
    return out, *torch.autograd.grad(out.float().square().sum(), (q, k, v))


def test_a_side_stream_with_inputs_that_are_dropped():
    inputs, stream = leaves(), torch.cuda.Stream()
    wanted = step(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        found = step(*(x + 0 for x in inputs))
        [torch.full_like(x, torch.nan) for x in inputs]
    stream.synchronize()
    assert all(map(torch.equal, found, wanted))


def test_a_graph_sees_new_inputs_and_draws_new_dropout():
    inputs, documents, graph = leaves(), torch.zeros(300, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    options = {"mask_mod": lambda b, h, q, kv: documents[q] == documents[kv], "kv_lengths": [300, 200], "q_offset": 0}
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(*inputs, **options), step(*inputs, dropout=0.5)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        found, (dropped, *_) = step(*inputs, **options), step(*inputs, dropout=0.5)
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert not torch.equal(first, dropped)
    documents[100:] = 1
    inputs[0].data.neg_()
    graph.replay()
    assert all(map(torch.equal, found, step(*inputs, **options)))


def test_a_function_with_constants_on_the_cpu_which_is_the_default_device():
    inputs, gain, offsets = leaves(), torch.tensor(0.5), torch.arange(4.0)

    def score_mod(score, b, h, q, kv):
        return torch.where(q >= kv, score * gain, score.new_zeros(())) + offsets[h] * (kv % 2)

    found = step(*inputs, score_mod=score_mod, kv_lengths=torch.tensor([300, 9]), q_offset=0)
    gain, offsets = gain.cuda(), offsets.cuda()
    assert all(map(torch.equal, found, step(*inputs, score_mod=score_mod, kv_lengths=[300, 9], q_offset=0)))


def test_a_model_that_was_moved_to_the_gpu():
    transformers, ids = library("transformers"), torch.randint(99, (2, 40), device="cuda")
    library("attnkit.interop.transformers").register()
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "sliding_window": 9}
    model = transformers.MistralModel(transformers.MistralConfig(num_attention_heads=8, **sizes)).cuda()
    kept, found = torch.arange(40, device="cuda") >= torch.tensor([[0], [5]], device="cuda"), []
    for name in ("attnkit", "eager"):
        model.set_attn_implementation(name)
        found.append(model(ids, attention_mask=kept.long()).last_hidden_state[kept])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_compiled_with_graphs():
    inputs, attend = leaves(), lambda q, k, v: attention(q, k, v, window=(50, 0)).float()
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        wanted, found = (torch.autograd.grad(f(*inputs).square().sum(), inputs[0])[0] for f in (attend, compiled))
        torch.testing.assert_close(found, wanted)


def test_all_memory_is_pytorchs():
    pool, bias = cuda_runtime.cupy().get_default_memory_pool(), torch.randn(300, device="cuda", requires_grad=True)
    pool.free_all_blocks()
    before = pool.total_bytes()
    attention(*leaves(), bias=bias, kv_lengths=[300, 7], deterministic=True).sum().backward()
    assert pool.total_bytes() == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    inputs = leaves()
    assert_same_with_gradients(
        lambda: attention(*(x.cuda(1) for x in inputs)).cuda(0), lambda: attention(*inputs), *inputs
    )
    assert torch.cuda.current_device() == 0
