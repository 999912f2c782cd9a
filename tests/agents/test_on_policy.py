import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import optim, random, tree
from functional_rl._compiler import program
from functional_rl.agents import a2c, ppo, reinforce
from functional_rl.samples import sample_batch

KEY = frl.key(0)
OBSERVATIONS = Box(-np.inf, np.inf, (3,))
ACTIONS = Box(np.float32([0, -3]), np.float32([1, 5]))
# A value that equals the first entry of the observation, times a weight that starts at 1.
FIRST_ENTRY = frl.nets.combine(
    {"weight": frl.nets.combinators.parameter((), 1.0)}, lambda calls, obs: calls["weight"]() * obs[:, 0]
)


def started(recipe, actions=ACTIONS, shape=(4, 3), settings=None, **parts):
    agent = recipe(OBSERVATIONS, actions, hidden=(8,), **parts)
    state = agent.init(KEY, **settings or {})
    return agent, state, sample_batch(agent, state, OBSERVATIONS, KEY, steps=shape[0], size=shape[1])


def learned(state):
    return state.variables, state.optimizers, state.metrics


def test_an_advantage_does_not_leak_across_a_time_limit():
    agent, state, rollout = started(a2c, shape=(3, 1), settings={"gamma": 0.9}, value=FIRST_ENTRY)
    obs, cut = torch.tensor([1.0, 1.0, 100.0]).view(3, 1, 1).expand(3, 1, 3), torch.tensor([[0], [1], [0]])
    rollout = rollout._replace(obs=obs, next_obs=obs, reward=0.0 * cut, terminated=0 * cut, truncated=cut)
    scored = agent.train_step.prepare(state, rollout)[1]
    assert_close(scored.advantage[0, :2], torch.tensor([-0.19, -0.1]))
    assert_close(scored.value_target[0, :2], torch.tensor([0.81, 0.9]))


def test_reinforce_weighs_each_step_by_its_own_episodes_return_less_the_baseline():
    parts = {"value": FIRST_ENTRY, "normalize_advantages": False}
    agent, state, _ = started(reinforce, shape=(4, 1), settings={"gamma": 0.5}, **parts)
    obs, ended = torch.full((4, 1, 3), 2.0), torch.tensor([[False], [True], [False], [False]])
    reward = torch.tensor([[1.0], [4.0], [100.0], [7.0]])
    action, extras, _ = tree.map(lambda x: x.unsqueeze(1), agent.explore(state, (), obs[:, 0], KEY))
    rollout = frl.Rollout(obs, action, reward, ended, obs, ended & False, extras)
    # The rollout's end cuts the second episode, so the baseline stands in for the rest.
    returns = torch.tensor([3.0, 4.0, 104.0, 8.0])
    metrics = agent.train_step(state, rollout).metrics
    assert_close(metrics["actor_loss"], -(rollout.extras["log_prob"][:, 0] * (returns - 2)).mean())
    assert_close(metrics["value_loss"], (returns - 2).square().mean())


@pytest.mark.parametrize("recipe", [ppo, a2c, reinforce])
def test_the_policy_gradient_does_not_reach_the_value_network(recipe):
    agent, state, rollout = started(recipe, settings={"value_weight": 0})
    before, after = (x.variables["actor_critic"].params for x in (state, agent.train_step(state, rollout)))
    assert_close(after["value"], before["value"], rtol=0, atol=0)
    assert not after["actor"]["mean"]["0.weight"].equal(before["actor"]["mean"]["0.weight"])


@pytest.mark.parametrize("shape", [(65, 1), (1, 1)])
def test_a_lone_advantage_is_left_as_it_is(shape):
    agent, state, rollout = started(ppo, shape=shape, epochs=1, settings={"lr": 0})
    last = tree.take(agent.train_step.prepare(state, rollout)[1], -1)
    after = agent.train_step(state, rollout)
    assert all(x.isfinite().all() for x in tree.leaves(after))
    assert_close(after.metrics["actor_loss"], -last.advantage[last.valid].squeeze(0))


def test_each_epoch_deals_every_row_once_in_a_new_order():
    agent, state, rollout = started(ppo, epochs=2, batch_size=5)
    orders = []
    for _ in range(2):
        state, dealt = agent.train_step.prepare(state, rollout)
        assert dealt.valid.sum(1).tolist() == [5, 5, 2] * 2
        orders += dealt.obs[dealt.valid][:, 0].view(2, 12).tolist()
    assert all(sorted(order) == sorted(rollout.obs[..., 0].flatten().tolist()) for order in orders)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("exploration", [frl.exploration.sampled(), frl.exploration.gsde()])
def test_the_unclipped_action_is_stored_and_learned_from(exploration):
    agent, state, rollout = started(a2c, shape=(50, 40), exploration=exploration)
    own, low, high = rollout.extras["action"], torch.tensor(ACTIONS.low), torch.tensor(ACTIONS.high)
    assert own.abs().max() > 1
    assert_close(rollout.action, low + (high - low) * (own.clamp(-1, 1) + 1) / 2)
    assert agent.train_step(state, rollout).metrics["approx_kl"].abs() < 1e-6


def test_unbounded_actions_keep_the_environments_units():
    space = Box(np.float32([-np.inf, 0, -4]), np.float32([np.inf, np.inf, 4]))
    agent, state, rollout = started(ppo, space, shape=(8, 8), epochs=1)
    free, floored, bounded = rollout.extras["action"].unbind(-1)
    assert_close(rollout.action, torch.stack([free, floored.clamp(min=0), 4 * bounded.clamp(-1, 1)], -1))
    assert all(x.isfinite().all() for x in tree.leaves(agent.train_step(state, rollout)))


def test_discrete_actions_may_start_anywhere():
    runs = [started(a2c, Discrete(3, start=start)) for start in (0, -5)]
    assert_close(runs[1][2].action, runs[0][2].action - 5)
    assert_close(*(agent.train_step(state, rollout) for agent, state, rollout in runs), rtol=0, atol=0)


def with_filler(rollout, junk):
    """End every episode at step 1, and insert after it the step that a next-step reset makes."""
    rollout = rollout._replace(truncated=rollout.truncated | (torch.arange(4) == 1).unsqueeze(1))
    whole = rollout._replace(valid=torch.ones_like(rollout.truncated))
    filler = tree.map(lambda x: torch.full_like(x[:1], junk if x.is_floating_point() else 0), whole)
    return rollout, tree.map(lambda x, row: torch.cat([x[:2], row, x[2:]]), whole, filler)


@pytest.mark.parametrize("junk", [3.0, -1e4, torch.nan])
@pytest.mark.parametrize("actions", [ACTIONS, Discrete(3)])
@pytest.mark.parametrize("recipe", [ppo, a2c, reinforce])
def test_filler_rows_change_nothing(recipe, actions, junk):
    parts = {"epochs": 2} if recipe is ppo else {}
    agent, state, rollout = started(recipe, actions, optimizer=optim.sgd(), settings={"lr": 0.1}, **parts)
    assert_close(*(learned(agent.train_step(state, x)) for x in with_filler(rollout, junk)))


def test_a_minibatch_of_filler_alone_makes_no_step():
    agent, state, rollout = started(a2c, optimizer=optim.adam())
    state = agent.train_step(state, rollout)
    after = agent.train_step(state, rollout._replace(valid=torch.zeros_like(rollout.truncated)))
    assert_close(learned(after), learned(state), rtol=0, atol=0)


def test_only_the_member_without_rows_stands_still_in_a_donating_jit():
    agent, state, rollout = started(a2c, optimizer=optim.adam())
    state = agent.train_step(state, rollout)
    rollouts = [rollout._replace(valid=torch.full_like(rollout.truncated, flag)) for flag in (False, True)]
    after = frl.jit(frl.population(agent).train_step, donate=True)(
        tree.stack([state] * 2), tree.stack(rollouts)
    )
    assert_close(learned(after), learned(tree.stack([state, agent.train_step(state, rollout)])))


@pytest.mark.slow
def test_the_graphs_of_ppo_do_not_grow_with_the_rollout(monkeypatch):
    sizes, compile_graph = [], program.compile_graph

    def count(graph, *args, **kwargs):
        sizes.append(len(graph.nodes))
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(program, "compile_graph", count)
    for steps in (40, 2048):
        agent, _, rollout = started(ppo, shape=(steps, 1), batch_size=4, epochs=2)
        agent = frl.agents.normalize_rewards(agent, 1)
        frl.jit(agent.train_step)(agent.init(KEY), rollout)
    assert len(sizes) == 4 and sizes[:2] == sizes[2:]


def test_the_extras_of_explore_are_required_in_the_rollouts_shape():
    agent, state, rollout = started(ppo)
    with pytest.raises(frl.InputError, match="needs the extras"):
        agent.train_step(state, rollout._replace(extras=()))
    for name, x in rollout.extras.items():
        with pytest.raises(frl.InputError, match=f"{name}.* must have shape"):
            agent.train_step(state, rollout._replace(extras={**rollout.extras, name: x.transpose(0, 1)}))


def test_noise_that_is_not_the_policys_is_refused():
    with pytest.raises(frl.InputError, match="drawn from the policy"):
        ppo(OBSERVATIONS, ACTIONS, exploration=frl.exploration.gaussian())


def test_the_deviation_ignores_the_observation():
    agent, state, rollout = started(a2c, settings={"lr": 0.01})
    state = agent.train_step(state, rollout)
    noise = []
    for obs in random.normal(KEY, (2, 5, 3)):
        noise.append(agent.explore(state, (), obs, KEY)[1]["log_prob"])
    assert_close(*noise)
