import random
import re

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import testing

KEY = frl.key(0)
WEIGHTS = frl.random.normal(KEY, (3, 4))
TARGETS = frl.random.normal(frl.key(1), (3, 4))
W, Y = WEIGHTS[0], TARGETS[0]


def fails(words):
    return pytest.raises(AssertionError, match=re.escape(words))


def descend(weights, targets, lr=0.1):
    return weights - lr * torch.func.grad(lambda w: (w - targets).square().mean())(weights)


def descend_all(over_members):
    def step(weights, targets):
        loss = lambda w: over_members((w - targets).square().mean(1))  # noqa: E731
        return weights - 0.1 * torch.func.grad(loss)(weights)

    return step


def test_a_right_step_obeys_every_law():
    testing.assert_pure(descend, W, Y)
    testing.assert_stable_structure(descend, W, Y)
    testing.assert_functions_agree(descend, lambda w, y: w - 0.05 * (w - y), W, Y)
    testing.assert_population_equals_loop(descend, WEIGHTS, TARGETS)
    testing.assert_population_equals_loop(descend, WEIGHTS, TARGETS, batched=descend_all(torch.sum))
    testing.assert_members_independent(descend_all(torch.sum), WEIGHTS, TARGETS)
    testing.assert_compiled_equals_eager(descend, W, Y, 0.1, then=[(W, Y, 0.2)])
    testing.assert_settings_have_effect(lambda lr: descend(W, Y, lr), {"lr": 0.1}, {"lr": 0.2})


def test_an_in_place_optimizer_is_caught_and_harms_nothing():
    def step(params, grads):
        params["w"].grad = grads
        torch.optim.SGD([params["w"]], lr=0.5).step()
        return params

    params = {"w": torch.zeros(2)}
    with fails("step is not pure:\n  it changes its argument params/w: worst error 0.5"):
        testing.assert_pure(step, params, torch.ones(2))
    assert params["w"].tolist() == [0, 0]


def test_a_write_that_happens_to_change_nothing_is_caught():
    with fails("writes in place to its argument action"):
        testing.assert_pure(lambda action: action.clamp_(-1, 1), torch.zeros(2))


def test_a_changed_container_is_caught():
    with fails("changes its argument batch/reward: got nothing"):
        testing.assert_pure(lambda batch: batch.pop("reward"), {"reward": W})


@pytest.mark.parametrize(
    ("draw", "name"),
    [(lambda: torch.rand(()), "torch"), (np.random.rand, "NumPy"), (random.random, "Python")],
)
def test_a_global_generator_is_caught_and_put_back(draw, name):
    def states():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    before = states()
    with fails(f"draws from {name}'s global generator"):
        testing.assert_pure(lambda x: x + draw(), W)
    testing.assert_pure(descend, W, Y)
    assert states() == before


def test_a_generator_that_is_read_and_restored_is_caught():
    def noisy(x):
        with torch.random.fork_rng([]):
            return x + torch.rand(())

    with fails("A second call"):
        testing.assert_pure(noisy, W)


def test_hidden_state_is_caught_even_when_it_is_the_result():
    total = torch.zeros(4)
    with fails("A second call"):
        testing.assert_pure(lambda x: total.add_(x), W)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s: {**s, "loss": W.sum()}, "loss: got float32 [], expected nothing"),
        (lambda s: {"count": s["count"] + 1.0}, "count: got float32 [], expected int64 []"),
        (lambda s: {"count": s["count"][None] if s["count"] else s["count"] + 1}, "at step 2"),
    ],
)
def test_unstable_structure_is_caught(step, words):
    with fails(words):
        testing.assert_stable_structure(step, {"count": torch.tensor(0)})


def test_a_loss_averaged_over_members_is_caught():
    with fails("differs from a loop of descend"):
        testing.assert_population_equals_loop(descend, WEIGHTS, TARGETS, batched=descend_all(torch.mean))
    with fails("averaged over members"):
        testing.assert_members_independent(descend_all(torch.mean), WEIGHTS, TARGETS)


def test_one_norm_for_all_members_is_caught():
    with fails("member 0 of the function changes when only the other members' arguments do"):
        testing.assert_members_independent(lambda grads: grads / grads.norm(), WEIGHTS)


def test_independence_of_one_member_is_refused():
    with pytest.raises(frl.InputError, match="at least 2"):
        testing.assert_members_independent(torch.square, WEIGHTS[:1])


def test_a_stale_python_float_is_caught():
    lr = 1.0

    def decaying(weights, targets):
        nonlocal lr
        lr *= 0.5
        return descend(weights, targets, lr)

    with fails("Compiling freezes Python values"):
        testing.assert_compiled_equals_eager(decaying, W, Y)


def test_a_float_frozen_by_another_compiler_is_caught_by_later_calls():
    with fails("at call 3 of descend"):
        testing.assert_compiled_equals_eager(
            descend, W, Y, 0.1, then=[(W, Y, 0.2)], compiled=lambda w, y, lr: descend(w, y, 0.1)
        )


def test_a_function_that_cannot_compile_fails_with_the_reason():
    with fails("does not compile: jit cannot read a tensor's values"):
        testing.assert_compiled_equals_eager(lambda x: x if x.sum() > 0 else -x, W)


def advancing(key):
    key, noise_key = frl.split(key)
    return key, frl.random.normal(noise_key)


def test_fresh_noise_passes_from_splits_counters_and_members():
    testing.assert_fresh_noise(lambda s: advancing(s[0]), (KEY, W[0]))
    testing.assert_fresh_noise(lambda s: (s[0] + 1, frl.random.normal(frl.fold_in(KEY, s[0]))), (0, W[0]))
    testing.assert_fresh_noise(frl.jit(frl.tree.vmap(lambda s: advancing(s[0]))), (frl.split(KEY, 3), W[:3]))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s: (s[0], advancing(s[0])[1]), "step 2 draws from 1 of the keys of step 1"),
        (lambda s: (advancing(s[0])[0], frl.random.normal(KEY)), "such as [0, 0]"),
        (lambda s: (frl.split(s[0])[0], W[0]), "step 1 draws nothing"),
    ],
    ids=["key not advanced", "constant key", "noise drawn once"],
)
def test_frozen_noise_is_caught(step, words):
    with fails(words):
        testing.assert_fresh_noise(step, (frl.key(5), W[0]))


def test_a_dead_setting_is_caught_by_name():
    with pytest.raises(AssertionError) as caught:
        testing.assert_settings_have_effect(
            lambda lr, decay: descend(W, Y, lr), {"lr": 0.1, "decay": 0.0}, {"lr": 0.2, "decay": 0.5}
        )
    assert str(caught.value).splitlines()[1:] == ["  decay: 0.0 and 0.5 give the same result"]


def test_noise_is_not_taken_for_the_effect_of_a_setting():
    generator = torch.Generator().manual_seed(0)
    with fails("must repeat exactly"):
        testing.assert_settings_have_effect(
            lambda lr: torch.rand(2, generator=generator), {"lr": 1}, {"lr": 2}
        )


def test_functions_that_disagree_are_caught():
    with fails("huber (got) does not agree with its reference"):
        testing.assert_functions_agree(frl.ops.huber, frl.ops.half_mse, W, W + 2)


def test_the_compiled_law_compiles_where_jit_is_off():
    with frl.disable_jit(), pytest.raises(AssertionError, match="does not compile"):
        frl.testing.assert_compiled_equals_eager(lambda x: x * x.sum().item(), torch.ones(2))
