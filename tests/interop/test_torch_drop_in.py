"""`scaled_dot_product_attention` and `flex_attention`, against PyTorch's."""

import inspect
from functools import partial

import pytest
from support.frameworks import assert_same_with_gradients, library

torch = library("torch")
ours, flex = library("attnkit.interop.torch"), library("torch.nn.attention.flex_attention")
attention, bias = library("torch.nn.attention"), library("torch.nn.attention.bias")
sdpa = torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("torch_device")


def leaves(q=(2, 4), k=None, v=None):
    shapes = (*q, 30, 16), (*(k or q), 41, 16), (*(v or k or q), 41, 8)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("leading", "make_options"),
    [
        ([(2, 4)], lambda: {"is_causal": True, "scale": 0.5}),
        ([(2, 4)], lambda: {"attn_mask": (torch.rand(2, 1, 30, 41) < 0.5) & (torch.arange(30) > 2)[:, None]}),
        ([(2, 4)], lambda: {"attn_mask": torch.randn(30, 41, requires_grad=True)}),
        ([(2, 4)], lambda: {"dropout_p": 1.0}),
        ([(2, 4), (2, 2)], lambda: {"enable_gqa": True}),
        ([(2, 6), (2, 2), (2, 3)], lambda: {"enable_gqa": True}),
        ([(2, 4), (1, 1)], dict),
        ([(1, 1), (2, 4)], dict),
        ([(2, 4), (4,)], dict),
        ([()], lambda: {"is_causal": True}),
        ([(3,)], lambda: {"attn_mask": torch.randn(3, 1, 41)}),
        ([(2, 3, 4), (2, 1, 4)], lambda: {"attn_mask": torch.randn(3, 1, 30, 41, requires_grad=True)}),
    ],
    ids=lambda value: None if callable(value) else str(value),
)
def test_sdpa(leading, make_options):
    inputs, options = leaves(*leading), make_options()
    learned = [x for x in options.values() if getattr(x, "requires_grad", False)]
    both = (partial(each, *inputs, **options) for each in (ours.scaled_dot_product_attention, sdpa))
    with attention.sdpa_kernel(attention.SDPBackend.MATH):  # with a dropout of 1, the GPU's fused kernels give NaN
        assert_same_with_gradients(*both, *inputs, *learned)


@pytest.mark.parametrize(("make", "diagonal"), [(bias.causal_upper_left, 0), (bias.causal_lower_right, 11)])
def test_sdpa_with_a_causal_bias(make, diagonal):
    inputs, mask = leaves(), torch.ones(30, 41, dtype=torch.bool).tril(diagonal)
    assert_same_with_gradients(
        lambda: ours.scaled_dot_product_attention(*inputs, make(30, 41)), lambda: sdpa(*inputs, mask)
    )


def test_merging_the_heads_needs_no_copy():
    q, k, v = torch.randn(2, 30, 3, 4, 16).permute(2, 0, 3, 1, 4)
    found = ours.scaled_dot_product_attention(q, k, v).transpose(1, 2).view(2, 30, 64)
    torch.testing.assert_close(found, sdpa(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("attend", [ours.scaled_dot_product_attention, ours.flex_attention])
def test_grouped_heads_must_be_asked_for(attend):
    with pytest.raises(ValueError, match="enable_gqa=True"):
        attend(*leaves((2, 4), (2, 2)))


def test_flex_has_pytorchs_signature():
    theirs = list(inspect.signature(flex.flex_attention).parameters)
    assert list(inspect.signature(ours.flex_attention).parameters) == [*theirs, "mask_mod"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiles", [False, True])
def test_flex_with_a_block_mask(torch_device, compiles):
    limits, inputs = torch.tensor([25, 9]), [x.detach() for x in leaves((2, 4), (1, 2))]
    mask_mod = flex.or_masks(lambda b, h, q, kv: kv < limits[b], lambda b, h, q, kv: q == kv)
    options = {"score_mod": lambda s, b, h, q, kv: s + (q - kv) / (9 + h), "enable_gqa": True}
    options["block_mask"] = flex.create_block_mask(mask_mod, 2, None, 30, 41, torch_device, BLOCK_SIZE=8)
    attend = torch.compile(ours.flex_attention, fullgraph=True, backend="aot_eager", disable=not compiles)
    out, extras = attend(*inputs, return_aux=flex.AuxRequest(lse=True), **options)
    wanted, their_extras = flex.flex_attention(*inputs, return_aux=flex.AuxRequest(lse=True), **options)
    torch.testing.assert_close((out, extras.lse), (wanted, their_extras.lse))
    with pytest.raises(ValueError, match=r"for lengths \(30, 41\), and the call has \(29, 41\)"):
        ours.flex_attention(inputs[0][:, :, 1:], *inputs[1:], **options)


def test_flex_keeps_to_the_blocks_of_a_mask_that_was_built_by_hand():
    counts, columns = (
        torch.tensor([[[2, 1]]], dtype=torch.int32),
        torch.tensor([[[[2, 0, 1], [1, 0, 0]]]], dtype=torch.int32),
    )
    mask, inputs = flex.BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=16, seq_lengths=(30, 41)), leaves()
    visible = (
        torch.tensor([[True, False, True], [False, True, False]]).repeat_interleave(16, 0).repeat_interleave(16, 1)
    )
    assert_same_with_gradients(
        lambda: ours.flex_attention(*inputs, block_mask=mask), lambda: sdpa(*inputs, visible[:30, :41]), *inputs
    )
