"""DQN and Bootstrapped DQN, on inputs whose answers are known."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import optim, phases, random, tree
from functional_rl.agents import bootstrapped_dqn, dqn
from functional_rl.testing import assert_trees_equal

KEY, OBSERVATIONS, ACTIONS = frl.key(0), Box(-np.inf, np.inf, (3,)), Discrete(2)
# A network that answers its one parameter, whatever it is shown.
TABLE = frl.Network(
    lambda key: frl.Variables({"value": torch.zeros(2)}, {}),
    lambda variables, inputs, key, training: (variables.params["value"].expand(len(inputs[0]), -1), {}),
)


def make_batch(rows=4, **fields):
    x = random.normal(KEY, (1, rows, 8))
    batch = frl.Transition(x[..., :3], (x[..., 3] > 0).long(), x[..., 4], x[..., 4] > 9, x[..., 5:])
    return batch._replace(**{name: torch.tensor([value]) for name, value in fields.items()})


def tabular(online, target, actions=ACTIONS, settings=None, **parts):
    """A DQN with one member for each row of `online`."""
    agent = dqn(OBSERVATIONS, actions, critic=TABLE, num_critics=len(online), optimizer=optim.sgd(), **parts)
    online, target = ({"critic": frl.Variables({"value": torch.tensor(x)}, {})} for x in (online, target))
    state = agent.init(KEY, **{"gamma": 0.5, "lr": 1.0, **(settings or {})})
    return agent, state._replace(variables=online, targets=target)


def table(state):
    return state.variables["critic"].params["value"].tolist()


@pytest.mark.parametrize(
    ("recipe", "members", "width", "settings", "run"),
    [
        (dqn, 1, 64, {"lr": 1e-4, "target_period": 2500}, {"batch_size": 32, "utd": 0.25, "warmup": 100}),
        (bootstrapped_dqn, 20, 50, {"lr": 1e-3, "target_period": 4}, {"batch_size": 128, "utd": 1}),
    ],
)
def test_the_defaults_are_the_references(recipe, members, width, settings, run):
    agent = recipe(OBSERVATIONS, ACTIONS)
    state = agent.init(KEY)
    assert (members, width, width) in [x.shape for x in tree.leaves(state.variables)]
    assert {name: state.settings[name].item() for name in settings} == pytest.approx(settings)
    assert run.items() <= agent.run_defaults.items()


@pytest.mark.parametrize(("rule", "next_value"), [(phases.target_greedy, 8), (phases.online_greedy, 4)])
def test_double_q_lets_the_online_network_choose_and_the_target_value(rule, next_value):
    agent, state = tabular([[0.0, -1]], [[4.0, 8]], next_action=rule)
    batch = make_batch(2, action=[0, 0], reward=[1.0, 1], terminated=[False, True], truncated=[True, True])
    assert agent.td_error(state, batch).tolist() == [[1 + 0.5 * next_value, 1]]


def test_n_step_rows_are_discounted_by_their_own_length():
    agent, state = tabular([[0.0, 0], [0, 0]], [[4.0, 8], [24, 0]])
    batch = make_batch(3, reward=[1.0] * 3, later_rewards=[[0.0, 0], [2, 0], [2, 4]], steps=[1, 2, 3])
    assert agent.td_error(state, batch).tolist() == [[1 + 16 / 2, 2 + 16 / 4, 3 + 16 / 8]]


def test_each_member_follows_its_own_target_at_the_action_taken():
    agent, state = tabular([[0.0, 0], [0, 0]], [[1.0, 0], [0, 0.5]])
    assert table(agent.train_step(state, make_batch(2, action=[1, 1], reward=[0.0, 0]))) == [
        [0, 0.5],
        [0, 0.25],
    ]


@pytest.mark.parametrize(("weight", "first", "second"), [(None, 0.25, 0.5), ([1.0, 0.5], 0.25, 0.25)])
def test_a_member_learns_only_from_the_rows_of_its_stored_mask(weight, first, second):
    agent, state = tabular([[0.0, 0]] * 3, [[0.0, 0]] * 3)
    batch = make_batch(2, action=[0, 1], reward=[0.5, 1.0], **{"weight": weight} if weight else {})
    batch = batch._replace(extras={"mask": torch.tensor([[[True, False, True], [False, False, True]]])})
    for key in frl.split(KEY, 3):
        assert table(agent.train_step(state._replace(key=key), batch)) == [
            [first, 0],
            [0, 0],
            [first, second],
        ]


def test_importance_weights_scale_each_rows_gradient():
    agent, state = tabular([[0.0, 0]], [[0.0, 0]])
    batch = make_batch(2, action=[0, 1], reward=[1.0, 1], weight=[1.0, 0.25])
    assert table(agent.train_step(state, batch)) == [[0.5, 0.125]]


def test_a_mask_for_another_number_of_members_is_refused():
    agent, state = tabular([[0.0, 0]] * 3, [[0.0, 0]] * 3)
    with pytest.raises(frl.InputError, match="mask"):
        agent.train_step(state, make_batch()._replace(extras={"mask": torch.ones(1, 4, 1, dtype=torch.bool)}))


def test_each_member_is_clipped_alone():
    agent, state = tabular(
        [[-100.0, 0], [-0.1, 0]], [[0.0, 0]] * 2, settings={"max_grad_norm": 1}, critic_loss=frl.ops.half_mse
    )
    moved = table(agent.train_step(state, make_batch(1, action=[0], reward=[0.0])))
    assert_close(torch.tensor(moved), torch.tensor([[-99.0, 0], [0, 0]]))


def test_the_target_is_copied_after_every_period_of_updates():
    agent, state = tabular([[0.0, 0]], [[0.0, 0]], settings={"target_period": 3, "lr": 0.1})
    copied = state.targets
    for update in range(1, 8):
        state = agent.train_step(state, make_batch())
        copied = state.variables if update in (3, 6) else copied
        assert_trees_equal(state.targets, copied)
    assert table(state) != table(state._replace(variables=copied))


def test_actions_keep_the_spaces_own_numbers():
    agent, state = tabular([[0.0, 3], [2, 0]], [[0.0, 0]] * 2, Discrete(2, start=-1))
    obs = torch.zeros(2, 3)
    assert agent.act(state, obs).tolist() == [0, 0]
    assert agent.value(state, obs, torch.tensor([-1, 0])).tolist() == [1, 1.5]


def small_bootstrapped(**parts):
    return bootstrapped_dqn(OBSERVATIONS, ACTIONS, **{"hidden": (), "num_critics": 3, **parts})


def test_a_members_value_is_its_network_plus_five_times_its_own_prior():
    agent, obs = small_bootstrapped(), make_batch().obs[0]
    state = agent.init(KEY)
    trained, prior = state.variables["critic"].params["trained"], state.variables["critic"].buffers["prior"]
    weight, bias = (trained[name] + 5 * prior["params"][name] for name in ("0.weight", "0.bias"))
    expected = (obs @ weight + bias[:, None]).mean(0)[:, 1]
    assert_close(agent.value(state, obs, torch.ones(4, dtype=torch.long)), expected)
    assert len(torch.cat([trained["0.weight"], prior["params"]["0.weight"]]).unique(dim=0)) == 6


@pytest.mark.parametrize("rule", [phases.periodic_copy, phases.soft_update])
def test_priors_stay_frozen_in_members_and_targets_under_weight_decay(rule):
    agent = small_bootstrapped(optimizer=optim.adamw(weight_decay=0.5), target_rule=rule)
    start = state = agent.init(KEY, lr=0.1)
    for _ in range(4):
        state = agent.train_step(state, make_batch())
    before = start.variables["critic"]
    for after in (state.variables["critic"], state.targets["critic"]):
        assert_trees_equal(after.buffers, before.buffers)
        assert (after.params["trained"]["0.weight"] != before.params["trained"]["0.weight"]).all()


def test_replay_returns_the_mask_that_was_drawn_with_each_transition():
    agent, obs = small_bootstrapped(num_critics=8), torch.arange(6.0)[:, None].expand(6, 3)
    state = agent.init(KEY)
    action, extras, _ = agent.explore(state, agent.init_carry(state, obs, KEY), obs, frl.key(1))
    flag = torch.zeros(6, dtype=torch.bool)
    rows = tree.stack([frl.Transition(obs, action, flag.float(), flag, obs, flag, extras=extras)])
    replay = frl.data.Replay(rows, capacity=24)
    replay.add(rows)
    batch = tree.take(replay.sample(KEY[None], (1, 32)), 0)
    assert len(extras["mask"].unique(dim=0)) > 1
    assert torch.equal(batch.extras["mask"], extras["mask"][batch.obs[..., 0].long()])


def test_an_ensemble_is_refused_as_the_member_of_bootstrapped_dqn():
    with pytest.raises(frl.InputError, match="one member"):
        small_bootstrapped(critic=frl.ensemble(TABLE, 3))


@pytest.mark.parametrize("recipe", [dqn, bootstrapped_dqn])
def test_continuous_actions_and_a_network_of_the_wrong_width_are_refused(recipe):
    with pytest.raises(frl.InputError, match="Discrete"):
        recipe(OBSERVATIONS, Box(-1, 1, (2,)))
    agent = recipe(OBSERVATIONS, Discrete(3), critic=TABLE, num_critics=2)
    with pytest.raises(frl.InputError, match=r"\[B, 3\]"):
        agent.train_step(agent.init(KEY), make_batch())


@pytest.mark.parametrize("name", ["dqn", "c51", "qr_dqn"])
def test_an_action_out_of_range_spoils_the_loss(name):
    agent = getattr(frl.agents, name)(Box(-1, 1, (2,)), Discrete(2), hidden=(4,))
    obs, flags = torch.ones(1, 3, 2), torch.zeros(1, 3).bool()
    batch = frl.Transition(obs, torch.tensor([[0, 1, 2]]), torch.ones(1, 3), flags, obs)
    assert agent.train_step(agent.init(frl.key(0)), batch).metrics["critic_loss"].isnan()
