"""Forks whose shared pages are read once give the results of reading each apart."""

import copy

import numpy as np
import pytest
from support import small_llama, small_model
from support.forks import KV_HEADS, assert_attends_to_what_it_holds, forked_cache
from support.inputs import host, on
from support.params import BF16, F16, F32, F64

from attnkit import nn
from attnkit.cache import shared_prefix

pytestmark = pytest.mark.gpu


@pytest.fixture
def calls(monkeypatch):
    """For each call that shared a prefix, however short, the sets of sequences that read a piece together."""
    found, attend = [], shared_prefix.PackedCall.attend

    def noting(packed, *others):
        sequence, piece = host(packed.pieces.slots).T[:2]
        readers = {tuple(sequence[piece == each].tolist()) for each in piece}
        found.append(sorted(each for each in readers if len(each) > 1))
        return attend(packed, *others)

    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(shared_prefix, "MIN_PIECE_KEYS", 1)
    monkeypatch.setattr(shared_prefix.PackedCall, "attend", noting)
    return found


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        *((dtype, {}) for dtype in (F16, BF16, F32, F64)),
        (BF16, {"quantized": True}),
        (BF16, {"forks": 40, "page_size": 5}),
        (BF16, {"forks": 40, "dim": 320}),
        (F32, {"size": 1e9}),
    ],
    ids=str,
)
def test_groups_of_forks(calls, dtype, settings):
    assert_attends_to_what_it_holds(*forked_cache(dtype, "gpu", **settings))
    forks = settings.get("forks", 3)
    assert calls == [[tuple(range(forks)), (forks + 1, forks + 2, forks + 3)]]


def test_chosen_sequences_in_another_order(calls):
    assert_attends_to_what_it_holds(*forked_cache(F16, "gpu"), sequences=[5, 4, 2, 0, 3, 1], scale=0.3)
    assert calls == [[(0, 1), (2, 3)]]


def test_a_fork_that_is_cut_back_shares_less(calls):
    cache, q = forked_cache(F16, "gpu")
    assert_attends_to_what_it_holds(cache, q)
    cache.truncate(1, 40)
    cache.free(5)
    cache.append(*on("gpu", *np.ones((2, 2, KV_HEADS, 130, 32), F16)), sequences=[1, 5])
    assert_attends_to_what_it_holds(cache, q)
    assert calls == [[(0, 1, 2), (4, 5, 6)], [(0, 1, 2)]]


def test_suffixes_that_outgrow_their_pieces(calls):
    cache, q = forked_cache(F16, "gpu")
    for tokens in (1, 100, 130):
        new = np.random.default_rng(tokens).standard_normal((2, len(q), KV_HEADS, tokens, 32)).astype(F16)
        cache.append(*on("gpu", *new))
        assert_attends_to_what_it_holds(cache, q)
    assert len(calls) == 3


def test_a_new_scale_and_a_copy_get_calls_of_their_own(calls):
    cache, q = forked_cache(F16, "gpu")
    assert_attends_to_what_it_holds(cache, q)
    assert_attends_to_what_it_holds(cache, q, scale=0.3)
    twin = copy.deepcopy(cache)
    twin.append(*on("gpu", *np.ones((2, len(q), KV_HEADS, 1, 32), F16)))
    assert_attends_to_what_it_holds(twin, q, scale=0.3)
    assert_attends_to_what_it_holds(cache, q, scale=0.3)
    assert len(calls) == 4


def test_the_layout_and_out(calls):
    cache, q = forked_cache(F16, "gpu")
    (q,), (out,) = on("gpu", q), on("gpu", np.zeros((7, 1, 4, 64), F16))
    cache.attend(q.swapaxes(1, 2), layout="blhd", out=out[..., ::2])
    np.testing.assert_array_equal(host(out[..., ::2]).swapaxes(1, 2), host(cache.attend(q)))
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options", [{"deterministic": True}, {"softcap": 2.0}, {"q_offset": 9, "causal": True}], ids=str
)
def test_other_calls_read_each_fork_apart(calls, options):
    assert_attends_to_what_it_holds(*forked_cache(F16, "gpu"), **options)
    assert not calls


@pytest.mark.parametrize("small", [small_model, small_llama], ids=["gpt2", "llama"])
def test_each_layer_of_a_model_reads_its_own_prefix(calls, small):
    model, ids = nn.Transformer(small.CONFIG, small.WEIGHTS, device="gpu"), small.IDS.copy()
    cache, ids[1, :-1] = model.new_cache(2, 30), ids[0, :-1]
    model(ids[:1, :-1], cache, sequences=[0])
    cache.fork(0, 1)
    small_model.assert_near(model(ids[:, -1:], cache), small.reference(ids)[0][:, -1:])
    assert calls[0] == [(0, 1)]
