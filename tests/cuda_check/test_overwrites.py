"""The guards on the graph that Inductor gets. CI runs the tests that have `quick` in their names."""

import pytest
import torch

import functional_rl as frl
from functional_rl._compiler import inductor, overwrites, rewrites
from tests.compiler import hazards, programs
from tests.cuda_check.pretend_gpu import KERNEL

QUICK_HAZARDS = ("roll", "transpose", "put then roll", "put of a result's own rows", "round trip")


@pytest.mark.parametrize("name", hazards.HAZARDS, ids=lambda name: name + ", quick" * (name in QUICK_HAZARDS))
def test_a_hazard(gpu, name):
    hazards.check(name, gpu.jit)


@pytest.mark.parametrize("mode", programs.MODES)
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program(gpu, seed, mode):
    programs.check(seed, gpu.jit, [mode])


def test_a_quick_random_program(gpu):
    programs.check(8, gpu.jit, ["donated", "carry"])


@pytest.mark.parametrize(
    ("module", "guard", "hazard"),
    [
        (overwrites, "copy_destinations", "put of a result's own rows"),
        (overwrites, "buffer_operands", "put of the state's own rows"),
        (overwrites, "buffer_stored_values", "roll"),
        (rewrites, "keep_rounding", "round trip"),
    ],
)
def test_each_guard_is_needed(gpu, monkeypatch, module, guard, hazard):
    monkeypatch.setattr(module, guard, lambda *args: None)
    with pytest.raises(AssertionError, match=r"a race in|not equal"):
        hazards.check(hazard, gpu.jit)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the fault is that release's")
def test_reordered_loops_would_race(gpu, monkeypatch):
    monkeypatch.setattr(inductor, "_LOOP_REWRITES", ())
    with pytest.raises(AssertionError, match="a race in"):
        hazards.check("transpose", gpu.jit)


def test_results_share_no_memory_only_because_of_their_guard(gpu, monkeypatch):
    def count_memories():
        results = gpu.jit(lambda x: (x * 1, x * 1))(torch.ones(3))
        return len({x.untyped_storage() for x in results})

    assert count_memories() == 2
    monkeypatch.setattr(overwrites, "buffer_shared_results", lambda *args: None)
    assert count_memories() == 1


def test_a_race_is_caught_although_the_interpreter_gets_the_right_numbers(gpu, monkeypatch):
    """In one block, the interpreter loads every element before it stores any."""
    monkeypatch.setattr(overwrites, "buffer_stored_values", lambda *args: None)
    with pytest.raises(AssertionError, match="a race in"):
        gpu.jit(lambda x: x.roll(3), donate=True)(torch.arange(16.0).view(4, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32, quick", "bfloat16"])
def test_rows_go_into_a_donated_ring_in_place(gpu, dtype):
    def add_and_sample(state, at, rows):
        ring, _ = state
        members = torch.arange(2)[:, None]
        ring = ring.index_put((members, at), rows + ring[members, at - 1])
        return ring, ring[members, at + 1]

    given = (
        (torch.ones(2, 1000, 3, dtype=dtype), torch.zeros(2, 2, 3, dtype=dtype)),
        torch.tensor([[4, 5], [7, 1]]),
    )
    compiled = gpu.jit(add_and_sample, donate=True)
    gpu.assert_equals_the_cpu(add_and_sample, *given, torch.ones(2, 2, 3, dtype=dtype), compiled=compiled)
    assert 0 < gpu.stored < 100


def test_a_run_never_rewrites_its_replay(gpu_beside_every_jit, tmp_path):
    sizes = {
        "steps": 6,
        "seeds": 2,
        "warmup": 3,
        "batch_size": 2,
        "replay_size": 100_000,
        "n_step": 2,
        "utd": 1,
    }
    frl.train(
        frl.Recipe("dqn", {"hidden": [4], "optimizer": "sgd"}),
        "frl/CartPole-v1",
        env_kwargs={"max_episode_steps": 3},
        out=tmp_path,
        eval_episodes=1,
        quiet=True,
        **sizes,
    )
    assert len(set(gpu_beside_every_jit.compared)) == 3 and gpu_beside_every_jit.stored < 50_000


def test_an_environment_that_writes_to_its_state_and_rolls_it(gpu_beside_every_jit, tmp_path):
    options = {"steps": 8, "rollout_steps": 4, "seeds": 2, "eval_episodes": 1, "quiet": True}
    result = frl.train(
        frl.Recipe("a2c", {"hidden": [4], "optimizer": "sgd"}), hazards.BELT, out=tmp_path, **options
    )
    assert (
        result.returns.tolist() == [hazards.BELT_RETURN] * 2 and len(set(gpu_beside_every_jit.compared)) == 3
    )


def test_an_elementwise_update_is_one_quick_pass_in_place(gpu):
    def update(state, slope):
        weight, moment = state
        moment = 0.9 * moment + slope
        return weight - 0.1 * moment, moment

    x = torch.arange(2000.0).view(2, 40, 25) / 1000
    gpu.assert_equals_the_cpu(update, (x, -x), x.cos(), compiled=gpu.jit(update, donate=True))
    assert len(KERNEL.findall(gpu.code[0])) == 1 and gpu.stored == 2 * x.numel()
