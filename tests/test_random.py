import numpy as np
import pytest
import torch
from scipy import stats

import functional_rl as frl
from functional_rl import random
from functional_rl._base import threefry

# Random123's known answers for Threefry-2x32 with 20 rounds: counter, key, output.
KNOWN_ANSWERS = [
    ((0x00000000, 0x00000000), (0x00000000, 0x00000000), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]
KEY = frl.key(7)
SIGNIFICANT = 1e-3
DRAWS = {
    "split": lambda key: frl.split(key, 3),
    "fold_in": lambda key: frl.fold_in(key, 5),
    "uniform": lambda key: random.uniform(key, (2, 3), -1.0, 4.0),
    "normal": lambda key: random.normal(key, (2, 3)),
    "integers": lambda key: random.integers(key, (9,), -3, 100),
    "permutation": lambda key: random.permutation(key, 9),
}


def in_cpp(key, start, count):
    return frl.jit(lambda key, start: threefry.threefry(key, start, count))(key, start)


forms = pytest.mark.parametrize(
    "form", [threefry.in_tensor_ops, threefry.threefry, in_cpp], ids=["tensor-ops", "numpy", "cpp"]
)
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@forms
@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_threefry_gives_the_published_answers(form, counter, key, expected):
    start = torch.tensor(np.array(counter, "<u4").view("<i8")[0])
    assert form(torch.tensor(key), start, 1).flatten().tolist() == list(expected)


@forms
@pytest.mark.parametrize("count", [1, 17, 1500])
def test_a_range_of_counters_equals_each_counter_alone(form, count):
    keys = frl.split(KEY, 4)
    starts = torch.tensor([0, 2**32 - 5, 2**61, 2**62 + 12345])
    counters = starts[:, None] + torch.arange(count)
    alone = threefry.in_tensor_ops(keys[:, None].expand(4, count, 2), counters, 1)
    assert torch.equal(form(keys, starts, count), alone.squeeze(-1).mT)


def test_a_key_holds_both_halves_of_its_seed():
    assert frl.key(2**32 * 3 + 4).tolist() == [3, 4]
    assert frl.key(np.uint64(2**64 - 1)).tolist() == [2**32 - 1, 2**32 - 1]


def test_draws_are_pinned_to_the_published_answer():
    assert random.uniform(frl.key(0)).item() == 0x6B2001 / 2**24


def test_a_child_key_does_not_depend_on_how_many_are_made():
    assert torch.equal(frl.split(KEY, 64)[:3], frl.split(KEY, 3))


def test_children_of_neighbouring_seeds_never_collide():
    roots = torch.stack([frl.key(seed) for seed in range(8)])
    folded = frl.fold_in(roots[:, None], torch.arange(100))
    drawn = threefry.threefry(roots, torch.zeros(8, dtype=torch.int64), 100).mT
    keys = torch.cat([x.reshape(-1, 2) for x in (roots, frl.split(roots, 100), folded, drawn)])
    assert len(keys.unique(dim=0)) == len(keys)


@pytest.mark.parametrize("data", [np.int32(5), np.uint64(5), torch.tensor(5), torch.tensor(5).int()])
def test_fold_in_takes_any_kind_of_integer(data):
    assert torch.equal(frl.fold_in(KEY, data), frl.fold_in(KEY, 5))


def test_uniform_numbers_are_uniform():
    x = random.uniform(KEY, (50_000,), -2.0, 3.0)
    assert x.dtype == torch.float32 and x.min() >= -2 and x.max() <= 3
    assert stats.kstest(x, stats.uniform(-2, 5).cdf).pvalue > SIGNIFICANT


def test_normal_numbers_are_normal_into_the_tails():
    x = random.normal(KEY, (200_000,))
    assert stats.kstest(x, "norm").pvalue > SIGNIFICANT
    assert stats.binomtest(int((x.abs() > 3).sum()), len(x), 2 * stats.norm.sf(3)).pvalue > SIGNIFICANT


@pytest.mark.parametrize("word", [0, threefry.WORD])
def test_extreme_bits_stay_in_range(word, monkeypatch):
    monkeypatch.setattr(random, "threefry", lambda key, start, count: torch.full((2, count), word))
    assert 0 <= random.uniform(KEY) < 1
    assert random.normal(KEY).isfinite()
    assert 3 <= random.integers(KEY, (), 3, 10) < 10


def test_streams_are_uncorrelated():
    keys = torch.cat([frl.split(KEY, 3), torch.stack([KEY, frl.key(8), frl.fold_in(KEY, 0)])])
    x = random.normal(keys, (10_001,))
    correlation = torch.corrcoef(torch.cat([x[:, 1:], x[:, :-1]])) - torch.eye(12)
    assert correlation.abs().max() < 0.04


def test_integers_are_uniform_and_exclude_the_upper_bound():
    values, counts = random.integers(KEY, (20_000,), -3, 4).unique(return_counts=True)
    assert values.tolist() == list(range(-3, 4))
    assert stats.chisquare(counts).pvalue > SIGNIFICANT


def test_integers_take_wide_and_tensor_bounds():
    x = random.integers(KEY, (500, 2), 0, torch.tensor([2, 2**40]))
    assert x[:, 0].max() == 1 and 2**39 < x[:, 1].max() < 2**40 and x.min() >= 0


def test_every_permutation_is_equally_likely():
    orders, counts = random.permutation(frl.split(KEY, 6000), 4).unique(dim=0, return_counts=True)
    assert len(orders) == 24 and (orders.sort().values == torch.arange(4)).all()
    assert stats.chisquare(counts).pvalue > SIGNIFICANT


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), [2, 3], torch.Size([1])])
def test_any_shape_is_drawn(shape):
    assert random.normal(frl.split(KEY, 5), shape).shape == (5, *shape)


@draws
def test_stacked_vmapped_and_jitted_keys_equal_a_loop(draw):
    keys = frl.split(KEY, 6)
    loop = torch.stack([draw(key) for key in keys])
    for result in (
        draw(keys),
        torch.vmap(draw)(keys),
        torch.vmap(draw, 1)(keys.T),
        torch.vmap(torch.vmap(draw))(keys.view(2, 3, 2)).flatten(0, 1),
        frl.jit(torch.vmap(draw))(keys),
    ):
        torch.testing.assert_close(result, loop, rtol=0, atol=1e-6)


def test_one_key_is_folded_with_vmapped_numbers():
    folded = torch.vmap(lambda step: frl.fold_in(KEY, step))(torch.arange(3))
    assert torch.equal(folded, torch.stack([frl.fold_in(KEY, step) for step in range(3)]))


@draws
def test_a_draw_is_pure_and_stays_on_the_keys_device(draw):
    key, generator = KEY.clone(), torch.get_rng_state()
    assert torch.equal(draw(key), draw(key))
    assert torch.equal(key, KEY) and torch.equal(torch.get_rng_state(), generator)
    assert draw(frl.key(0, "meta")).is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: frl.key(-1), "seed"),
        (lambda: frl.key(1.5), "seed"),
        (lambda: frl.key(2**64), "below 2"),
        (lambda: frl.split(KEY, 0), "count"),
        (lambda: frl.split(0), "expected a key"),
        (lambda: frl.split(KEY.float()), "expected a key"),
        (lambda: frl.split(torch.arange(3)), "expected a key"),
        (lambda: frl.fold_in(KEY, -1), "data"),
        (lambda: frl.fold_in(KEY, 2**62), "below 2"),
        (lambda: frl.fold_in(KEY, torch.tensor(0.5)), "integers"),
        (lambda: random.normal(KEY, 3), "shape"),
        (lambda: random.normal(KEY, (-1,)), "shape"),
        (lambda: random.integers(KEY, (), 3, 3), "low < high"),
        (lambda: random.integers(KEY, (), np.int64(3), np.int64(2)), "low < high"),
        (lambda: random.integers(KEY, (), 0, 2**63), "apart"),
        (lambda: random.integers(KEY, (), 0, 2.5), "whole numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()


def test_bits_are_uniform_and_their_halves_are_unrelated():
    keys = random.split(random.key(0), 2)
    words = random.bits(keys, (3, 3333))
    assert torch.equal(words[1], random.bits(keys[1], (3, 3333)))
    unit = words[0].flatten().double() / 2**32
    assert stats.kstest(unit, "uniform").pvalue > 1e-3
    assert stats.pearsonr(unit[:4999], unit[5000:]).pvalue > 1e-3


@pytest.mark.parametrize("size", [0, 1, 10, 32, 33])
def test_a_permutation_orders_its_draws_even_where_they_tie(monkeypatch, size):
    draws = torch.randint(5 if size < 33 else 2**62, (3, size), generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(frl.random, "_wide_integers", lambda key, shape: draws)
    assert torch.equal(frl.random.permutation(frl.split(frl.key(0), 3), size), draws.argsort(stable=True))
