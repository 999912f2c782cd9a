import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops, optim, phases, random, tree
from functional_rl.agents import ddpg, td3

KEY = frl.key(0)
OBSERVATIONS = Box(-np.inf, np.inf, (3,))
ACTIONS = Box(np.float32([0, -3]), np.float32([1, 5]))
LOW, HIGH = torch.tensor(ACTIONS.low), torch.tensor(ACTIONS.high)


def small(recipe=td3, observations=OBSERVATIONS, actions=ACTIONS, **parts):
    return recipe(observations, actions, **{"hidden": (8,), **parts})


def make_batch(key=KEY, updates=2, rows=6):
    x = random.normal(key, (updates, rows, 10))
    action = LOW + (HIGH - LOW) * x[..., 3:5].sigmoid()
    return frl.Transition(x[..., :3], action, x[..., 5], x[..., 6] > 0.7, x[..., 7:])


def assert_same(actual, expected, tolerance=0.0):
    assert_close(tree.named_leaves(actual), tree.named_leaves(expected), atol=tolerance, rtol=0)


def distance(a, b):
    return max(tree.leaves(tree.map(lambda x, y: (x - y).abs().max().item(), a, b)))


def constant(value, outputs):
    """A network that answers its one parameter, whatever it is shown."""

    def forward(variables, inputs, key, training):
        return variables.params["value"].expand(len(inputs[0]), outputs), {}

    return frl.Network(lambda key: frl.Variables({"value": torch.full((outputs,), value)}, {}), forward)


def spy_on_critic_actions(actions, batch, **settings):
    """The actions that the target critic and the online critic see in the first update."""
    seen, critic = [], constant(0.0, 1)

    def forward(variables, inputs, key, training):
        seen.append(inputs[1])
        return critic.forward(variables, inputs, key, training)

    agent = small(actions=actions, actor=constant(0.0, 2), critic=frl.Network(critic.init, forward))
    agent.train_step(agent.init(KEY, **settings), batch)
    return seen[:2]


# Stable-Baselines3 as the oracle

SETTINGS = {"lr": 1e-3, "gamma": 0.9, "tau": 0.05}


def weights_of(actor, critic):
    """SB3's networks, in our layout."""

    def params(layers):
        linear = [layer for layer in layers if isinstance(layer, torch.nn.Linear)]
        named = {f"{i}.{name}": x for i, layer in enumerate(linear) for name, x in layer.named_parameters()}
        return frl.Variables({name: x.detach().t().contiguous().clone() for name, x in named.items()}, {})

    return {"actor": params(actor.mu), "critic": tree.stack([params(q) for q in critic.q_networks])}


def error_against_sb3(monkeypatch, name, recipe, settings=None, **parts):
    """The largest difference in any parameter or target after 10 updates from the same start."""
    sb3 = pytest.importorskip("stable_baselines3")
    env = gymnasium.Env()
    env.observation_space, env.action_space = OBSERVATIONS, ACTIONS
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = getattr(sb3, name)(
            "MlpPolicy",
            env,
            learning_rate=SETTINGS["lr"],
            gamma=SETTINGS["gamma"],
            tau=SETTINGS["tau"],
            buffer_size=1,
            policy_kwargs={"net_arch": [16, 16]},
            device="cpu",
        )
    model.set_logger(sb3.common.logger.Logger(None, []))
    agent, data = small(recipe, hidden=(16, 16), **parts), make_batch(updates=10, rows=32)
    state = agent.init(KEY, **{**SETTINGS, **(settings or {})})._replace(
        variables=weights_of(model.actor, model.critic),
        targets=weights_of(model.actor_target, model.critic_target),
    )

    noise, draw = [], random.normal
    monkeypatch.setattr(random, "normal", lambda key, shape: noise.append(draw(key, shape)) or noise[-1])
    for first in range(0, 10, agent.updates_per_call):
        state = agent.train_step(state, tree.take(data, slice(first, first + agent.updates_per_call)))

    samples = (
        sb3.common.type_aliases.ReplayBufferSamples(
            observations=data.obs[i],
            actions=torch.tensor(model.policy.scale_action(data.action[i].numpy())),
            next_observations=data.next_obs[i],
            dones=data.terminated[i, :, None].float(),
            rewards=data.reward[i, :, None],
        )
        for i in range(10)
    )
    monkeypatch.setattr(model.replay_buffer, "sample", lambda *args, **kwargs: next(samples))
    # SB3's DDPG draws noise too, and clips it to zero.
    replayed = iter(noise or torch.ones(10, 32, 2))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x, mean, std: mean + std * next(replayed))
    model.train(gradient_steps=10, batch_size=32)
    expected = weights_of(model.actor, model.critic), weights_of(model.actor_target, model.critic_target)
    return distance((state.variables, state.targets), expected)


@pytest.mark.parametrize(("name", "recipe"), [("TD3", td3), ("DDPG", ddpg)])
def test_ten_updates_match_stable_baselines3(monkeypatch, record_property, name, recipe):
    error = error_against_sb3(monkeypatch, name, recipe)
    record_property("largest_error", error)
    assert error < 1e-4


@pytest.mark.parametrize(
    "fault",
    [
        {"reduction": ops.mean},
        {"policy_delay": 1},
        {"critic_loss": ops.huber},
        {"actor_objective": lambda q, sample, *_: -q(sample.action).mean(0)},
        {"settings": {"tau": 0.025}},
        {"settings": {"gamma": 0.8}},
        {"settings": {"target_noise": 0.0}},
    ],
    ids=["reduction", "delay", "loss", "objective", "tau", "gamma", "smoothing"],
)
def test_the_comparison_catches_a_planted_fault(monkeypatch, fault):
    assert error_against_sb3(monkeypatch, "TD3", td3, **fault) > 1e-4


# Spaces


def test_an_actor_output_of_zero_is_the_middle_of_the_bounds():
    agent = small(actor=constant(0.0, 2))
    assert agent.act(agent.init(KEY), torch.zeros(1, 3)).tolist() == [[0.5, 1]]


def test_exploration_is_scaled_by_the_bounds_and_stays_inside_them():
    agent, obs = small(actor=constant(0.0, 2)), torch.zeros(4000, 3)
    assert_close(agent.act(agent.init(KEY), obs, KEY).std(0), torch.tensor([0.05, 0.4]), rtol=0.05, atol=0)
    wild = agent.act(agent.init(KEY, exploration_noise=5.0), obs, KEY)
    assert_close(tuple(wild.aminmax(dim=0)), (LOW, HIGH), rtol=0, atol=0)


def test_target_noise_differs_by_row_and_scales_with_the_bounds():
    bounds, batch = np.float32([0.4, 10]), make_batch(rows=4000)
    noisy, _ = spy_on_critic_actions(Box(-bounds, bounds), batch)
    assert_close(noisy.std(0) * torch.tensor(bounds), torch.tensor([0.08, 2.0]), rtol=0.05, atol=0)
    assert noisy.abs().max() == 0.5
    assert not spy_on_critic_actions(Box(-bounds, bounds), batch, target_noise=0)[0].any()


def test_the_critic_sees_stored_and_chosen_actions_in_the_same_units():
    batch = make_batch(rows=1)._replace(action=torch.tensor([10.0, 5.0]).expand(2, 1, 2))
    chosen, stored = spy_on_critic_actions(Box(0, 10, (2,)), batch, target_noise=0)
    assert chosen.tolist() == [[0, 0]] and stored.tolist() == [[1, 0]]


def test_float64_and_numpy_data_are_cast_once():
    agent, batch = small(observations=Box(-9, 9, (3,), np.float64)), make_batch()
    state = agent.init(KEY)
    assert_same(
        agent.train_step(state, tree.map(lambda x: x.double().numpy(), batch)), agent.train_step(state, batch)
    )
    assert_close(agent.act(state, batch.obs[0].double().numpy()), agent.act(state, batch.obs[0]))


def test_nested_observations_and_matrix_actions_equal_their_flat_forms():
    nested = small(
        observations=Dict(a=Discrete(2, start=4), b=Tuple([Box(-9, 9, ())])),
        actions=Box(ACTIONS.low[:, None], ACTIONS.high[:, None]),
    )
    flat, batch = small(), make_batch()
    index, number = batch.terminated.long(), batch.reward
    obs, flat_obs = {"a": index + 4, "b": (number,)}, torch.stack([1 - index, index, number], -1)
    state = nested.train_step(
        nested.init(KEY), batch._replace(obs=obs, next_obs=obs, action=batch.action[..., None])
    )
    assert_same(state, flat.train_step(flat.init(KEY), batch._replace(obs=flat_obs, next_obs=flat_obs)))
    assert_close(nested.act(state, tree.take(obs, 0)), flat.act(state, flat_obs[0])[..., None])


@pytest.mark.parametrize("recipe", [td3, ddpg])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actions": Box(-np.inf, np.inf, (2,))}, "finite action bounds"),
        ({"actions": Discrete(2)}, "continuous"),
        ({"observations": Text(3)}, "Text"),
        ({"num_critics": 0}, "at least 1"),
        ({"policy_delay": 0}, "policy_delay"),
        ({"optimizer": torch.optim.Adam}, r"frl\.optim"),
    ],
)
def test_an_unusable_space_or_part_is_refused_at_construction(recipe, options, message):
    with pytest.raises(frl.InputError, match=message):
        small(recipe, **options)


# Targets and counters


def test_a_time_limit_is_bootstrapped_and_an_ending_is_not():
    agent = small(critic=constant(10.0, 1))
    batch = make_batch(rows=3)._replace(
        reward=torch.ones(2, 3),
        terminated=torch.tensor([False, True, True]).expand(2, 3),
        truncated=torch.tensor([True, False, True]).expand(2, 3),
    )
    assert_close(agent.td_error(agent.init(KEY), batch)[0], (torch.tensor([10.9, 1, 1]) - 10).abs())


def test_targets_start_equal_and_share_no_storage():
    state = small().init(KEY)
    assert_same(state.targets, state.variables)
    leaves = tree.leaves((state.targets, state.variables))
    assert len({leaf.untyped_storage().data_ptr() for leaf in leaves}) == len(leaves)


def test_targets_move_by_tau_once_per_call_and_copy_statistics():
    critic = constant(1.0, 1)
    buffers = {"mean": torch.tensor(5.0), "count": torch.tensor(7)}
    with_statistics = frl.Network(
        lambda key: critic.init(key)._replace(buffers=buffers),
        lambda variables, *rest: (critic.forward(variables, *rest)[0], variables.buffers),
    )
    agent = small(actor=constant(1.0, 2), critic=with_statistics)
    state = agent.init(KEY, lr=0)
    state = agent.train_step(state._replace(targets=tree.map(torch.zeros_like, state.targets)), make_batch())
    for target in state.targets.values():
        assert_close(target.params["value"], torch.full_like(target.params["value"], 0.005))
    assert_same(tree.take(state.targets["critic"].buffers, 1), buffers)


def test_tau_given_as_the_retained_share_warns():
    with pytest.warns(UserWarning, match=r"pass 0\.005"):
        small().init(KEY, tau=0.995)


@pytest.mark.parametrize("delay", [1, 2, 3])
def test_the_actor_and_its_optimizer_step_once_per_delay(delay):
    agent = small(policy_delay=delay)
    state = agent.init(KEY)
    for _ in range(12 // delay):
        state = agent.train_step(state, make_batch(updates=delay))
    counts = {
        name: {
            int(n) for leaf in tree.leaves(moments) if not leaf.is_floating_point() for n in leaf.flatten()
        }
        for name, moments in state.optimizers.items()
    }
    assert state.step == 12 and counts == {"critic": {12}, "actor": {12 // delay}}


def test_a_critic_update_leaves_the_actor_its_moments_and_the_targets_alone():
    agent = small()
    before = agent.train_step(agent.init(KEY), make_batch())
    after = agent.train_step.update(before, tree.take(make_batch(), 0))
    assert_same(*[(s.variables["actor"], s.optimizers["actor"], s.targets) for s in (after, before)])
    assert distance(after.variables["critic"], before.variables["critic"]) > 0


def test_each_row_of_a_call_is_used_once():
    # At this rate a constant critic moves halfway to each minibatch's mean reward.
    agent = small(critic=constant(0.0, 1), optimizer=optim.sgd(), policy_delay=4)
    batch = make_batch(updates=4, rows=8)._replace(reward=torch.arange(32.0).view(4, 8))
    state = frl.jit(agent.train_step)(agent.init(KEY, lr=0.25, gamma=0), batch)
    expected = 3.5 / 16 + 11.5 / 8 + 19.5 / 4 + 27.5 / 2
    assert state.variables["critic"].params["value"].flatten().tolist() == [expected] * 2


def test_every_update_draws_new_noise(monkeypatch):
    keys, draw, agent = [], random.normal, small()
    state, batch = agent.init(KEY), make_batch()
    monkeypatch.setattr(
        random, "normal", lambda key, shape: keys.append(tuple(key.tolist())) or draw(key, shape)
    )
    agent.train_step(agent.train_step(state, batch), batch)
    assert len(set(keys)) == 4


# Swapped parts


@pytest.mark.parametrize(
    ("part", "changed"),
    [
        ({"optimizer": optim.rmsprop()}, {"actor", "critic"}),
        ({"critic_loss": ops.huber}, {"actor", "critic"}),
        ({"reduction": ops.mean}, {"actor", "critic"}),
        ({"next_action": phases.target_action}, {"actor", "critic"}),
        ({"actor_objective": lambda q, sample, *_: -q(sample.action).amax(0)}, {"actor"}),
        ({"target_rule": lambda target, online, state: online}, set()),
    ],
    ids=["optimizer", "critic_loss", "reduction", "next_action", "actor_objective", "target_rule"],
)
def test_a_swapped_part_changes_what_depends_on_it_and_nothing_else(part, changed):
    usual, swapped = (
        agent.train_step(agent.init(KEY, lr=0.1), make_batch(rows=32))
        for agent in (small(optimizer=optim.sgd()), small(**{"optimizer": optim.sgd(), **part}))
    )
    assert {name for name, x in usual.variables.items() if distance(x, swapped.variables[name])} == changed
    assert distance(usual.targets, swapped.targets) > 0


def test_a_swapped_part_brings_its_own_setting():
    @frl.declare(pull=frl.Setting(0.0))
    def objective(q, sample, state, batch, key):
        return state.settings["pull"] * sample.action.sum(1)

    agent = small(actor=constant(0.0, 2), actor_objective=objective, optimizer=optim.sgd(), num_critics=5)
    state = agent.train_step(agent.init(KEY, lr=0.5, pull=3.0), make_batch())
    assert_close(state.variables["actor"].params["value"], torch.full((2,), -1.5))
    assert tree.leading_size(state.variables["critic"], "critics") == 5


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"critic_loss": lambda a, b: a - b[:, None]}, "one value per row"),
        ({"reduction": lambda values, key: values.amin(1)}, "a reduction must"),
        ({"actor_objective": lambda q, sample, *_: q(sample.action)}, "one value per row"),
        ({"critic": constant(0.0, 3)}, "shape|row"),
    ],
)
def test_a_part_of_the_wrong_shape_is_named(part, message):
    agent = small(**part)
    with pytest.raises(frl.InputError, match=message):
        agent.train_step(agent.init(KEY), make_batch())


# Bad batches


@pytest.mark.parametrize("wrap", [lambda step: step, frl.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b._replace(reward=b.reward[..., None]), "reward must"),
        (lambda b: b._replace(terminated=b.terminated[..., None]), "terminated must"),
        (lambda b: b._replace(action=b.action[..., :1]), "action must"),
        (lambda b: b._replace(obs=b.obs[:, :1]), "obs must"),
        (lambda b: b._replace(next_obs=b.next_obs[..., :2]), "next_obs must"),
        (lambda b: b._replace(weight=b.reward[0]), "weight must"),
        (lambda b: b._replace(steps=b.terminated.long()), "both later_rewards and steps"),
        (lambda b: tree.take(b, 0), "updates_per_call"),
        (lambda b: tree.take(b, [0, 1, 0]), "updates_per_call"),
        (lambda b: tree.map(lambda x: x[:, :0], b), "updates_per_call"),
        (lambda b: b._asdict(), r"frl\.Transition"),
    ],
)
def test_a_bad_batch_is_named(wrap, spoil, message):
    agent = small()
    with pytest.raises(frl.InputError, match=message):
        wrap(agent.train_step)(agent.init(KEY), spoil(make_batch()))


# Compiling and saving


def advance(state, first, last):
    agent = small()
    for call in range(first, last):
        state = agent.train_step(state, make_batch(frl.key(call)))
    return state


def resume(path):
    frl.checkpoint.save(path, advance(frl.checkpoint.load(path, small().init(frl.key(99))), 4, 10))


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_is_identical(tmp_path):
    path, start = tmp_path / "state.safetensors", small().init(KEY, lr=0.01)
    frl.checkpoint.save(path, advance(start, 0, 4))
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['resume'](sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, __file__, path], check=True, timeout=300)
    assert_same(frl.checkpoint.load(path, start), advance(start, 0, 10))


@pytest.mark.slow
def test_a_compiled_population_matches_eager_in_every_leaf(use_threads):
    use_threads(4)
    # Adam would hide a gradient of the wrong size.
    many, keys = frl.population(small(hidden=(8, 8), optimizer=optim.sgd())), frl.split(KEY, 3)
    states, batches = many.init(keys, lr=[0.05, 0.1, 0.2], tau=0.3), make_batch(keys)
    step = frl.jit(many.train_step)
    result = step(states, batches)
    assert_same(result, many.train_step(states, batches), 1e-5)
    assert_same(step(result, batches), many.train_step(result, batches), 1e-5)
    poisoned = batches._replace(reward=tree.put(batches.reward, 1, torch.nan))
    reordered = step(*tree.take((states, poisoned), [2, 0, 1]))
    assert_same(tree.take(reordered, [0, 1]), tree.take(result, [2, 0]))


def test_a_misspelt_default_is_refused(tmp_path):
    agent = frl.agents.td3(Box(-1, 1, (3,)), Box(-2, 2, (1,)), hidden=(4,))
    assert frl.agents.with_defaults(agent, lr=0.5).init(frl.key(0)).settings["lr"] == 0.5
    with pytest.raises(frl.InputError, match="learning_rate"):
        frl.agents.with_defaults(agent, learning_rate=0.5)
    with pytest.raises(frl.InputError, match="warmpu"):
        frl.train(frl.agents.with_defaults(agent, run={"warmpu": 1}), "Pendulum-v1", steps=9, out=tmp_path)
