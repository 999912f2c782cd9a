import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import functional_rl as frl
from functional_rl.envs import Collector, Environments


@pytest.mark.parametrize("terminates", [False, True])
def test_every_kind_of_environment_gives_the_same_transitions(open_envs, counter, collect, terminates):
    def factory():
        return counter(terminates=terminates)

    steps, valid, _ = collect(open_envs(factory), 8 if open_envs.has_filler else 6)
    with Environments(factory, [0], num_envs=2) as plain:
        expected, *_ = collect(plain, 6)

    assert valid.sum(0).tolist() == [[6, 6]]
    real = frl.tree.take(steps, valid[:, 0, 0])
    assert real.obs[:, 0, 0, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert real.next_obs[:, 0, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    ended, other = (real.terminated, real.truncated) if terminates else (real.truncated, real.terminated)
    assert ended[:, 0, 0].tolist() == [False, False, True] * 2
    assert not other.any()
    torch.testing.assert_close(frl.tree.leaves(real), frl.tree.leaves(expected), rtol=0, atol=0)


def test_episode_statistics_count_each_step_once(open_envs, counter, collect):
    *_, collector = collect(open_envs(lambda: counter(5), seeds=[0, 1]), 18)
    assert collector.episodes == [[(5.0, 5)] * 6] * 2


def test_environments_of_one_member_end_at_their_own_times(open_envs, counter, collect):
    class Uneven(counter):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.length = 2 + seed % 2
            return super().reset(seed=seed)

    steps, valid, _ = collect(open_envs(Uneven), 9)
    for slot, expected in enumerate([[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]):
        real = frl.tree.map(lambda x, slot=slot: x[:, 0, slot][valid[:, 0, slot]][:6], steps)
        assert real.next_obs[:, 0].tolist() == expected
        assert torch.equal(real.obs + torch.tensor([1, 0]), real.next_obs)


@pytest.mark.parametrize("workers", [False, True])
def test_last_observation_survives_an_environment_that_reuses_its_buffer(counter, collect, workers):
    with Environments(lambda: counter(reuse=True), [0], workers=workers) as envs:
        steps, *_ = collect(envs, 4)
    assert steps.obs[:, 0, 0, 0].tolist() == [0, 1, 2, 0]
    assert steps.next_obs[:, 0, 0, 0].tolist() == [1, 2, 3, 1]


def test_last_observation_survives_the_ring_wrapping(open_envs, counter, collect):
    steps, valid, _ = collect(open_envs(counter), 15)
    replay = frl.data.Replay(frl.tree.take(steps, 0), 8)
    for index in range(15):
        replay.add(frl.tree.take(steps, index), valid[index].numpy())
    batch = replay.gather(torch.arange(8))
    assert torch.equal(batch.next_obs[:, 0], batch.obs[:, 0] + 1)
    assert batch.next_obs[batch.truncated, 0].unique().tolist() == [3]


class Mixed(gym.Env):
    observation_space = Dict(
        pixels=Box(0, 255, (2, 2, 1), np.uint8),
        rest=Tuple([Discrete(4, start=5), Box(-9, 9, (), np.float64), Box(0, 9, (1,), np.uint16)]),
    )
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return self.observe(), np.float64(0.5), self.count == 2, False, {}

    def observe(self):
        rest = 5 + self.count, np.array(-self.count, np.float64), np.array([self.count], np.uint16)
        return {"rest": rest, "pixels": np.full((2, 2, 1), 250 + self.count, np.uint8)}


def test_nested_observations_keep_their_structure_and_are_cast_once(open_envs, collect):
    steps, *_ = collect(open_envs(Mixed), 2, state=torch.tensor([0]), uniform=True)
    pixels, (discrete, double, wide) = steps.next_obs["pixels"], steps.next_obs["rest"]
    assert [x.dtype for x in (pixels, discrete, double, wide, steps.reward, steps.action)] == [
        *(torch.uint8, torch.int64, torch.float32, torch.int64, torch.float32, torch.int64)
    ]
    assert pixels.shape == (2, 1, 2, 2, 2, 1)
    assert [x[1, 0, 1].flatten()[0].item() for x in (pixels, discrete, double, wide)] == [252, 7, -2, 2]


def test_warm_up_actions_follow_the_key_and_fill_the_space(counter, collect):
    def actions(seeds):
        with Environments(counter, seeds, num_envs=8) as envs:
            return collect(envs, 10, seeds=seeds, uniform=True)[0].action

    both = actions([0, 1])
    assert both.unique().numel() == both.numel()
    assert -1 <= both.min() < -0.8 and 2.8 < both.max() <= 3
    assert torch.equal(actions([1])[:, 0], both[:, 1])


def test_a_nan_action_is_replaced_and_stored_as_the_environment_got_it(counter, collect):
    made = []
    with Environments(lambda: made.append(counter()) or made[-1], [0, 1]) as envs:
        steps, *_ = collect(envs, 1, state=torch.tensor([[torch.nan], [2.0]]))
    assert [env.received[0].item() for env in made] == [0, 2]
    assert steps.action.flatten().tolist() == [0, 2]


def test_an_environment_cannot_change_the_stored_action(counter, collect):
    class Scaling(counter):
        def step(self, action):
            action *= 10
            return super().step(action)

    with Environments(Scaling, [0]) as envs:
        assert collect(envs, 1, state=torch.ones(1, 1))[0].action.item() == 1


def test_a_reward_may_be_an_array_of_one_number(counter, collect):
    with Environments(
        lambda: gym.wrappers.TransformReward(counter(), lambda r: np.full(1, 2 * r)), [0]
    ) as envs:
        assert collect(envs, 1)[0].reward.tolist() == [[[2.0]]]


def test_the_carry_restarts_with_each_episode(open_envs, counter, collect):
    def explore(state, carry, obs, key):
        return torch.zeros(1, 2, 1), {"age": carry}, carry + 1

    steps, valid, _ = collect(
        open_envs(counter), 8, explore=explore, init_carry=lambda state, obs, key: torch.zeros(1, 2)
    )
    assert torch.equal(steps.extras["age"][valid], steps.obs[..., 0][valid])


def test_a_real_member_collects_what_it_would_alone():
    def run(seeds):
        with Environments("Pendulum-v1", seeds, num_envs=2) as envs:
            many = frl.population(frl.agents.td3(envs.observation_space, envs.action_space, hidden=(4,)))
            keys = torch.stack([frl.key(seed) for seed in seeds])
            state, collector = many.init(keys), Collector(many, envs, keys)
            example = collector.example(state)
            steps = [collector.step(state, uniform=step < 2)[0] for step in range(4)]
        kinds = [[(x.shape, x.dtype) for x in frl.tree.leaves(t)] for t in (example, steps[0])]
        assert kinds[0] == kinds[1]
        return [leaf[:, -1] for leaf in frl.tree.leaves(frl.tree.stack(steps))]

    torch.testing.assert_close(run([3, 7]), run([7]))
