"""`attnkit.top_blocks`."""

import numpy as np
import pytest
from support.inputs import host, on
from support.params import BF16, F32, both_devices

import attnkit
from attnkit import selection
from attnkit.verify.cases import Shape

SHAPE = Shape(2, 4, 2, 50, 83, 16, 16)


@both_devices
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_it_finds_the_block_that_each_list_was_made_to_match(device, layout):
    q, k, _ = SHAPE.random_inputs(F32)
    wanted = np.random.default_rng(0).integers(0, 11, (2, 2, 13))  # the last block of each side is short
    k += 5 * np.eye(16, dtype=F32)[np.arange(83) // 8]
    q += 5 * np.eye(16, dtype=F32)[wanted.repeat(2, 1).repeat(4, 2)[..., :50]]
    q, k = on(device, *((x.swapaxes(1, 2) if layout == "blhd" else x).astype(BF16) for x in (q, k)))
    chosen = host(attnkit.top_blocks(q, k, 3, index_block=(4, 8), layout=layout))
    assert (chosen.shape, chosen.dtype) == ((2, 2, 13, 3), np.int32)
    np.testing.assert_array_equal(chosen[..., 0], wanted)


@both_devices
def test_a_causal_list_has_the_diagonal_then_the_first_block_and_nothing_later(device):
    q, k, _ = on(device, *SHAPE.random_inputs(F32))
    chosen = host(attnkit.top_blocks(q, k, 6, index_block=(1, 8), causal=True))
    own = np.broadcast_to((np.arange(50) + 33) // 8, (2, 2, 50))
    np.testing.assert_array_equal(chosen[..., 0], own)
    assert not chosen[..., 1].any()
    assert (chosen[..., 1:] < own[..., None]).all()
    np.testing.assert_array_equal((chosen >= 0).sum(-1), np.minimum(own + 1, 6))


def test_no_later_key_changes_a_causal_choice():
    q, k, _ = SHAPE.random_inputs(F32)
    before = attnkit.top_blocks(q, k, 4, index_block=(1, 8), causal=True)
    k[:, :, 60:] *= -50
    after = attnkit.top_blocks(q, k, 4, index_block=(1, 8), causal=True)
    np.testing.assert_array_equal(after[:, :, :27], before[:, :, :27])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, SHAPE._replace(q_len=99), SHAPE._replace(kv_len=0)], ids=str)
def test_with_every_block_it_is_dense_attention(shape, causal, monkeypatch):
    monkeypatch.setattr(selection, "_SCORES_AT_ONCE", 500)
    (q, k, v), options = shape.random_inputs(F32), {"index_block": (7, 5), "causal": causal}
    found = attnkit.attention(q, k, v, indices=attnkit.top_blocks(q, k, 20, **options), **options)
    np.testing.assert_allclose(found, attnkit.reference.attention(q, k, v, causal=causal), atol=1e-5, equal_nan=False)


def test_bad_arguments():
    q, k, _ = SHAPE.random_inputs(F32)
    with pytest.raises(ValueError, match="count must be from 0"):
        attnkit.top_blocks(q, k, -1)
    with pytest.raises(TypeError, match="index_block must be"):
        attnkit.top_blocks(q, k, 1, index_block=8)
