"""Writes in place, on a GPU whose blocks do run in any order."""

import pytest
import torch

import functional_rl as frl
from tests.compiler import hazards, programs

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICE = "cuda"


@pytest.mark.parametrize("name", hazards.HAZARDS)
def test_a_hazard(name):
    hazards.check(name, frl.jit, DEVICE)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(seed):
    """Each takes a third of the modes."""
    programs.check(seed, frl.jit, programs.MODES[seed % 3 :: 3], DEVICE)


def test_an_environment_that_writes_to_its_state_and_rolls_it(tmp_path):
    options = {"steps": 8, "seeds": 2, "eval_episodes": 1, "device": DEVICE, "quiet": True}
    recipe = frl.Recipe("a2c", {"hidden": [4]})
    result = frl.train(recipe, hazards.BELT, out=tmp_path, rollout_steps=4, **options)
    assert result.returns.tolist() == [hazards.BELT_RETURN] * 2


def test_stacked_frames_of_four_seeds_score_as_without_jit(tmp_path):
    """It is too short for rounding to change an action."""

    def returns(jit):
        options = {"steps": 12, "warmup": 8, "seeds": 4, "frame_stack": 4, "eval_episodes": 1, "quiet": True}
        recipe, out = frl.Recipe("dqn", {"hidden": [4]}), tmp_path / str(jit)
        return frl.train(
            recipe, "frl/Courier-v0", out=out, device=DEVICE, jit=jit, **options
        ).returns.tolist()

    assert returns(True) == pytest.approx(returns(False))


def test_a_state_of_more_blocks_than_run_at_once_is_rolled_and_transposed():
    def step(state):
        return state[0].roll(1, 0), state[1].T

    x = torch.arange(2048.0**2, device=DEVICE).view(2048, 2048)
    assert all(map(torch.equal, frl.jit(step, donate=True)((x, -x)), step((x, -x))))


def test_a_slice_of_a_result_that_is_not_given_back_never_changes():
    step = frl.jit(lambda x: x + 1, donate=True)
    kept = [step(torch.full((4,), float(value), device=DEVICE))[2:] for value in range(3)]
    assert torch.stack(kept).tolist() == [[1, 1], [2, 2], [3, 3]]
