"""`page_table`: keys and values in pages."""

import numpy as np
import pytest
from support.asserts import assert_meets, assert_same_bits, expect, run
from support.inputs import on, paged
from support.params import BF16, F16, F32, every_variant_kernel, on_kernels

import attnkit
from attnkit.verify.cases import VARIANTS, Shape

LENGTHS = [300, 0, 129, 512]


@every_variant_kernel
@pytest.mark.parametrize("page_size", [1, 7, 16, 24, 256, 1000])
@pytest.mark.parametrize("q_len", [1, 5, 140])
def test_any_page_size_gives_the_bits_of_plain_arrays(stage, dtype, page_size, q_len):
    q, k, v = Shape(4, 4, 2, q_len, 512, 64, 64).random_inputs(dtype)
    *pools, table = paged(k, v, LENGTHS, page_size)
    options = {"causal": True, "kv_lengths": LENGTHS, "deterministic": True}
    results = run(stage, q, *pools, page_table=table, **options)
    assert_meets(expect(stage, q, k, v, **options), results)
    for found, wanted in zip(results, run(stage, q, k, v, **options), strict=True):
        assert_same_bits(found, wanted)


@on_kernels(("cpu.simd", F16), ("cpu.parallel", BF16), *((f"gpu.{x}", F16) for x in ("flash", "mma", "hopper", "fp8")))
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (33, 7)], ids=str)
def test_a_packed_mix_of_decoding_and_long_queries(stage, dtype, dims):
    cu_seqlens = [0, 1, 3, 132, 148]
    q, k, v = Shape(4, 6, 2, 150, 512, *dims).random_inputs(dtype)
    *pools, table = paged(k, v, LENGTHS, 16)
    table, lengths, its_cuts = on(stage.device, table.astype(np.int32), LENGTHS, cu_seqlens)
    swapped = [x.swapaxes(-3, -2).copy() for x in (q[0], *pools)]
    options = {"page_table": table, "kv_lengths": lengths, "cu_seqlens_q": its_cuts, "layout": "blhd", "causal": True}
    out, lse = run(stage, *swapped, **options)
    for b, length in enumerate(LENGTHS):
        rows = slice(cu_seqlens[b], cu_seqlens[b + 1])
        expected = expect(stage, q[0, :, rows], k[b, :, :length], v[b, :, :length], causal=True)
        assert_meets(expected, (out[rows].swapaxes(0, 1), lse[:, rows]))
    assert (out[148:] == 0).all()


@every_variant_kernel
def test_every_option_at_once(stage, dtype):
    shape = Shape(3, 4, 2, 40, 320, 64, 64)
    q, k, v = shape.random_inputs(dtype)
    options = VARIANTS["everything"](shape)
    *pools, table = paged(k, v, options["kv_lengths"], 32)
    expected = expect(stage, q, k, v, **options)
    assert_meets(expected, run(stage, q, *pools, page_table=table, **options))
    assert np.array_equal(attnkit.reference.attention(q, *pools, page_table=table, **options), expected[0].values)


Q, PAGES = np.ones((2, 4, 1, 8), F32), np.ones((5, 2, 4, 8), F32)
GOOD = {"k": PAGES, "v": PAGES, "page_table": [[0, 1], [4, 99]], "kv_lengths": [8, 4]}


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"kv_lengths": [8, 5]}, ValueError, r"page_table\[1, 1\] is in use, so it must be from 0 to 4; got 99"),
        ({"page_table": [[-1, 1], [4, 0]]}, ValueError, r"page_table\[0, 0\]"),
        ({"kv_lengths": [9, 4]}, ValueError, "kv_lengths must be from 0 to 8"),
        ({"kv_lengths": [-1, 4]}, ValueError, "kv_lengths must be from 0 to 8"),
        ({"kv_lengths": None}, ValueError, "needs kv_lengths"),
        ({"cu_seqlens_k": [0, 1, 2]}, ValueError, "pass kv_lengths instead"),
        ({"page_table": [0, 1]}, ValueError, r"must be \(sequences, max_pages\)"),
        ({"page_table": [[0, 1]]}, ValueError, "a row for each of 2 sequences"),
        ({"page_table": [[0.0, 1], [2, 3]]}, TypeError, "must hold integers"),
        ({"k": PAGES[0]}, ValueError, r"k must be \(pages, kv_heads, page_size, dim\)"),
        ({"v": PAGES[:4]}, ValueError, "same number of pages"),
        ({"k": PAGES[:, :, :0], "v": PAGES[:, :, :0]}, ValueError, "a page must have a row"),
        ({"stage": "cpu.blocked"}, attnkit.UnsupportedError, "Stages that can: cpu.parallel, cpu.simd"),
    ],
)
def test_bad_arguments(changes, error, cause):
    assert (attnkit.attention(Q, **GOOD) == 1).all()
    with pytest.raises(error, match=cause):
        attnkit.attention(Q, **GOOD | changes)


def test_there_is_no_backward_pass():
    with pytest.raises(attnkit.UnsupportedError, match="no backward pass with page_table"):
        attnkit.attention_vjp(Q, **GOOD)


@pytest.mark.parametrize("changes", [{"page_table": [[], []]}, {"k": PAGES[:0], "v": PAGES[:0]}])
def test_no_pages(changes):
    assert (attnkit.attention(Q, **GOOD | changes | {"kv_lengths": [0, 0]}) == 0).all()
