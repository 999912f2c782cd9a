"""PPO-Lagrangian beside OmniSafe, random network distillation beside TorchRL, and both on paper."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import nets, testing
from functional_rl.agents import ppo_lagrangian, ppo_rnd

SPACE, KEY = Box(-9, 9, (1,)), frl.key(0)
WHOLE = {"epochs": 1, "batch_size": None, "hidden": (4,)}


def linear(*weights):
    layer = torch.tensor([weights]), torch.zeros(len(weights))
    return nets.mlp(1, (), len(weights), output_init=lambda *_: frl.tree.map(torch.clone, layer))


def rollout_of(cost, ends, **fields):
    cost, ends = torch.tensor(cost).float(), torch.tensor(ends).bool()
    obs, action = torch.linspace(-1, 2, cost.numel()).view(*cost.shape, 1), torch.zeros_like(cost).long()
    extras = {"action": action, "log_prob": torch.full_like(cost, -0.7)}
    plain = frl.Rollout(obs, action, -cost, ends & False, obs + 0.5, ends, extras, signals={"cost": cost})
    return plain._replace(**fields)


def two_episodes(scale):
    """One terminates and one is truncated. They cost 4 and 6, times `scale`."""
    obs = torch.tensor([[0.1, -0.4], [0.7, 0.3], [-0.2, 0.9], [0.5, -0.8], [1.2, 0.6]])[..., None]
    action = torch.tensor([[0, 1], [1, 1], [0, 0], [1, 0]])
    log_prob = torch.tensor([[-0.7, -0.3], [-0.9, -1.4], [-0.5, -0.8], [-1.1, -0.6]])
    reward = torch.tensor([[1.0, -1], [0, 2], [0.5, 0], [-2, 1]])
    cost = scale * torch.tensor([[1.0, 0], [0, 3], [2, 1], [1, 2]])
    terminated, truncated = torch.zeros(2, 4, 2, dtype=torch.bool)
    terminated[-1, 0] = truncated[-1, 1] = True
    extras = {"action": action, "log_prob": log_prob}
    return frl.Rollout(obs[:-1], action, reward, terminated, obs[1:], truncated, extras, (), {"cost": cost})


# From omnisafe 0.5.0 (Apache-2.0) on `two_episodes(scale)`, one after another, with the networks below: its
# VectorOnPolicyBuffer, Lagrange, PPOLag._compute_adv_surrogate and PPO._loss_pi, and the MSE of its targets.
OMNISAFE = [
    (0.5, 0, 0.03664552, 3.872076, 3.179545),
    (2.0, 0.1678511, 0.0560551, 3.872076, 48.54776),
    (3.0, 0.3984863, 0.15531, 3.872076, 111.2922),
    (1.0, 0.6005981, 0.08444032, 3.872076, 11.80249),
    (0.1, 0.721583, 0.09190363, 3.872076, 0.9610454),
]


def test_the_multiplier_and_losses_agree_with_omnisafe():
    networks = {"actor": linear(0.5, -0.3), "value": linear(0.8), "cost_value": linear(-1.5)}
    agent = ppo_lagrangian(SPACE, Discrete(2), normalize_cost_advantages=False, **networks, **WHOLE)
    state = agent.init(KEY, lr=0.0, cost_limit=4.0, multiplier_lr=0.3, multiplier_gain=0.0)
    step = frl.jit(agent.train_step)
    for scale, *expected in OMNISAFE:
        state = step(state, two_episodes(scale))
        names = "multiplier", "actor_loss", "value_loss", "cost_value_loss"
        assert [float(state.metrics[x]) for x in names] == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_by_default_the_units_of_reward_and_cost_do_not_matter():
    agent = ppo_lagrangian(SPACE, Discrete(2), value=linear(0.0), cost_value=linear(0.0), **WHOLE)
    usual, other = two_episodes(1), two_episodes(100)
    first = agent.train_step(agent.init(KEY, cost_limit=3.0), usual)
    second = agent.train_step(agent.init(KEY, cost_limit=300.0), other._replace(reward=other.reward / 50))
    assert first.metrics["multiplier"] == pytest.approx(0.001 + 0.035 + 5 * (5 - 3) / (5 + 3))
    assert_close(second.metrics["multiplier"], first.metrics["multiplier"])
    assert_close(second.metrics["actor_loss"], first.metrics["actor_loss"])


def test_an_episodes_cost_is_summed_across_rollouts_and_without_filler():
    agent = ppo_lagrangian(SPACE, Discrete(2), **WHOLE)
    state = agent.init(KEY, cost_limit=1.0, multiplier_lr=0.0, multiplier_gain=1.0)
    state = agent.train_step(state, rollout_of([[1, 10], [2, 20]], [[0, 0], [0, 0]]))
    assert state.metrics["multiplier"] == pytest.approx(0.001)
    valid = torch.tensor([[True, True], [False, True]])
    state = agent.train_step(state, rollout_of([[4, 30], [torch.nan, 40]], [[1, 0], [0, 0]], valid=valid))
    assert state.metrics["multiplier"] == pytest.approx(0.001 + (7 - 1) / (7 + 1))
    state = agent.train_step(state, rollout_of([[3, 1], [5, 9]], [[0, 1], [1, 0]]))
    assert state.metrics["multiplier"] == pytest.approx(0.001 + (54.5 - 1) / (54.5 + 1))
    testing.assert_finite(state)


def test_a_rollout_without_a_cost_is_refused():
    agent = ppo_lagrangian(SPACE, Discrete(2), **WHOLE)
    with pytest.raises(frl.InputError, match="signal 'cost'"):
        agent.train_step(agent.init(KEY), two_episodes(1)._replace(signals=()))


def rows_of(agent, state, rollout):
    state, minibatches = frl.jit(agent.train_step.prepare)(state, rollout)
    return state, frl.tree.take(minibatches, 0)


def test_the_bonus_and_the_predictors_loss_agree_with_torchrl():
    from tensordict import TensorDict
    from torchrl.envs.transforms import RNDTransform
    from torchrl.objectives import RNDLoss

    def module():
        return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 5))

    space, network = Box(-3, 7, (3,)), frl.from_module(module)
    agent = ppo_rnd(space, Discrete(2), predictor=network, target=network, **WHOLE)
    state = agent.init(KEY, lr=0.0, bonus_gamma=0.9, scale_memory=1.0)
    target, predictor = (
        nets.to_module(network, x) for x in (state.extras["rnd"]["target"], state.variables["predictor"])
    )
    theirs, step = RNDTransform(target, predictor, normalize_reward=False), frl.jit(agent.train_step)
    prepare, discounted, history = frl.jit(agent.train_step.prepare), torch.zeros(8), []
    for index in range(2):
        rollout = testing.sample_batch(agent, state, space, frl.key(index), steps=40)
        rollout.next_obs[0, 0, 0] = 500.0  # beyond the clip
        after = TensorDict({"observation": rollout.next_obs.flatten(0, 1)}, [320])
        errors = theirs._step(after, after)["intrinsic_reward"].view(40, 8)
        # TorchRL would divide by the deviation of the errors, and the paper by that of their discounted sum.
        for row in errors:
            discounted = 0.9 * discounted + row
            history.append(discounted)
        bonus = prepare(state, rollout)[1].signals["bonus"].view(40, 8)
        assert_close(bonus, errors / torch.stack(history).std(correction=0), rtol=1e-4, atol=1e-5)
        state = step(state, rollout)
        loss = RNDLoss(predictor, target, obs_rms=theirs.obs_rms, update_fraction=1.0)
        wanted = loss(TensorDict({"next": after}, [320]))["loss_predictor"]
        assert_close(state.metrics["predictor_loss"], wanted.detach(), rtol=1e-4, atol=1e-6)


def test_the_bonus_has_its_own_value_which_passes_over_episode_ends_and_filler():
    agent = ppo_rnd(SPACE, Discrete(2), value=linear(0.0), bonus_value=linear(1.0), **WHOLE)
    state = agent.init(KEY, gamma=1.0, bonus_gamma=0.5, gae_lambda=0.5, bonus_weight=3.0)
    valid = torch.tensor([[True], [False], [True], [True]])
    rollout = rollout_of([[1], [torch.nan], [2], [4]], [[1], [0], [0], [0]], valid=valid)
    _, rows = rows_of(agent, state, rollout._replace(terminated=rollout.truncated))
    # The values of the three real steps are -1, 1 and 2, and 2.5 after them.
    bonus, real = rows.signals["bonus"], [0, 2, 3]
    last = bonus[3] + 0.5 * 2.5 - 2
    middle = bonus[2] + 0.5 * 2 - 1 + 0.25 * last
    wanted = torch.stack([bonus[0] + 0.5 * 1 + 1 + 0.25 * middle, middle, last])
    task = torch.tensor([-1.0, -2 - 0.5 * 4, -4])
    assert_close(rows.signals["bonus_value_target"][real], wanted + torch.tensor([-1.0, 1, 2]))
    assert_close(rows.advantage[real], task + 3 * wanted)
    assert_close(rows.value_target[real], task)


@pytest.mark.parametrize("recipe", [ppo_lagrangian, ppo_rnd])
@pytest.mark.parametrize("actions", [Discrete(2), Box(-1, 1, (2,))], ids=["discrete", "box"])
def test_what_filler_holds_changes_nothing(recipe, actions):
    agent = recipe(SPACE, actions, hidden=(4,), epochs=1, batch_size=12)
    agent = frl.agents.normalize_observations(agent, SPACE)
    state = agent.init(KEY, **{"cost_limit": 0.1} if "cost_limit" in agent.settings else {})
    rollout = testing.sample_batch(agent, state, SPACE, KEY)._replace(
        valid=torch.arange(32).view(4, 8) % 5 > 0
    )

    def spoiled(x):
        valid = rollout.valid.view(4, 8, *[1] * (x.ndim - 2))
        return torch.where(
            valid, x, torch.nan if x.is_floating_point() else ~x if x.dtype == torch.bool else 1
        )

    other = frl.tree.map(spoiled, rollout)._replace(valid=rollout.valid)
    testing.assert_trees_equal(agent.train_step(state, other), agent.train_step(state, rollout))
    after = agent.train_step(state, other._replace(valid=rollout.valid & False))
    testing.assert_trees_equal((after.variables, after.extras), (state.variables, state.extras))


@pytest.mark.parametrize("recipe", [ppo_lagrangian, ppo_rnd])
def test_masks_and_observations_of_several_parts(recipe):
    space = Dict(place=Discrete(3), speed=Box(-1, 1, (2, 2)), action_mask=MultiBinary(2))
    agent = frl.agents.with_action_masks(recipe(space, Discrete(2), critic_only=["place"], **WHOLE), space)
    plain = recipe(space, Discrete(2), critic_only=["place"], **WHOLE)
    state = agent.init(KEY)
    rollout = testing.sample_batch(plain, state, space, KEY)
    for obs in (rollout.obs, rollout.next_obs):
        obs["action_mask"].fill_(1)
    testing.assert_trees_close(agent.train_step(state, rollout), plain.train_step(state, rollout))


@pytest.mark.slow
def test_a_run_from_anothers_weights_keeps_the_multiplier_but_not_the_cost_of_open_episodes(tmp_path):
    from benchmarks.tasks import SPEEDING

    agent = ppo_lagrangian(SPEEDING.observation_space, SPEEDING.action_space, **WHOLE)
    options = {"rollout_steps": 60, "eval_episodes": 1, "settings": {"cost_limit": 0.0}}
    first = frl.train(agent, SPEEDING, steps=120, out=tmp_path / "first", **options).state
    assert first.extras["episode_costs"].carried.any() and first.extras["multiplier"]["value"] > 1
    with pytest.warns(UserWarning, match="no update"):
        later = frl.train(
            agent, SPEEDING, steps=1, out=tmp_path / "later", init_from=tmp_path / "first", **options
        )
    assert not later.state.extras["episode_costs"].carried.any()
    testing.assert_trees_equal(later.state.extras["multiplier"], first.extras["multiplier"])
