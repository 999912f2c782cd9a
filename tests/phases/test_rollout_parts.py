"""The seams of agents that learn from rollouts, on numbers worked out on paper."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import nets, phases, testing

SPACE, ACTIONS, KEY = Discrete(3), Discrete(2, start=5), frl.key(0)
WHOLE = {"epochs": 1, "batch_size": None, "hidden": (4,)}
ZERO = nets.mlp(3, (), 1, output_init=lambda *_: (torch.zeros(3, 1), torch.zeros(1)))


def column(*values):
    return torch.tensor(values)[:, None]


ROLLOUT = frl.Rollout(
    obs=column(0, 1, 2),
    action=column(5, 6, 5),
    reward=column(1.0, 2.0, 4.0),
    terminated=column(False, False, True),
    next_obs=column(1, 2, 0),
    truncated=column(False, False, False),
    extras={"action": column(0, 1, 0), "log_prob": column(-0.7, -0.7, -0.7)},
    signals={"cost": column(8, 0, 16), "unasked": column(0.0, 0.0, 0.0)},
)


def seen_by_a_phase(recipe, names, rollout=ROLLOUT, **options):
    """What a phase gets under these names, from a compiled step with undiscounted returns."""

    def shapes(key):
        return {x: torch.zeros(3, 3) if "obs" in x else torch.zeros(3) for x in names}

    @frl.declare(extras={"rows": shapes})
    def look(state, rows, key):
        fields = {**rows._asdict(), **(rows.signals or {})}
        return state._replace(extras={**state.extras, "rows": {x: fields[x] for x in names}})

    is_ppo = recipe is frl.agents.ppo
    agent = recipe(
        SPACE, ACTIONS, extra_phases=[look], **WHOLE, **options, **{"value": ZERO} if is_ppo else {}
    )
    state = agent.init(KEY, gamma=1.0, **{"gae_lambda" if is_ppo else "trace_decay": 1.0})
    return {name: x.tolist() for name, x in frl.jit(agent.train_step)(state, rollout).extras["rows"].items()}


@pytest.mark.parametrize(("recipe", "target"), [(frl.agents.ppo, "value_target"), (frl.agents.pqn, "reward")])
@pytest.mark.slow
def test_parts_see_what_networks_see_and_their_changes_reach_the_rows(recipe, target):
    @frl.declare(signals=["cost"])
    def pay(state, rollout, key):
        assert rollout.signals.keys() == {"cost"}
        bonus = 100 * rollout.next_obs[..., 2] + 10 * rollout.action
        signals = {**rollout.signals, "bonus": bonus}
        return state, rollout._replace(reward=rollout.reward + bonus, signals=signals)

    def double(state, rollout, key):
        return state, rollout._replace(obs=2 * rollout.obs)

    rows = seen_by_a_phase(recipe, [target, "bonus", "cost", "obs", "next_obs"], prepare=[pay, double])
    assert (rows[target], rows["bonus"], rows["cost"]) == ([117, 116, 4], [0, 110, 0], [8, 0, 16])
    assert (rows["obs"], rows["next_obs"]) == ((2 * torch.eye(3)).tolist(), torch.eye(3)[[1, 2, 0]].tolist())


def cost_value(network):
    @frl.declare(phases.gae_advantage, signals=["cost"])
    def of_cost(state, rollout, *values):
        return phases.gae_advantage(state, rollout._replace(reward=rollout.signals["cost"]), *values)

    return phases.second_value(phases.Learner("second", network, frl.optim.sgd()), of_cost)


def test_a_second_value_changes_the_actors_advantage_but_not_the_first_target():
    def penalized(state, rollout, advantage):
        return advantage - rollout.signals["second_advantage"]

    ones = nets.mlp(3, (), 1, output_init=lambda *_: (torch.zeros(3, 1), torch.ones(1)))
    names = ["advantage", "value_target", "second_target"]
    rows = seen_by_a_phase(frl.agents.ppo, names, prepare=cost_value(ones)[:1], actor_advantage=penalized)
    assert rows == {"advantage": [-16, -9, -11], "value_target": [7, 6, 4], "second_target": [24, 16, 16]}


@pytest.mark.parametrize("recipe", [frl.agents.ppo, frl.agents.recurrent_ppo])
def test_a_second_value_steps_towards_its_own_target(recipe):
    score, fit = cost_value(ZERO)
    small = {"memory_size": 2} if recipe is frl.agents.recurrent_ppo else {}
    agent = recipe(SPACE, ACTIONS, prepare=[score], extra_phases=[fit], **WHOLE, **small)
    state = agent.init(KEY, gamma=1.0, gae_lambda=1.0, lr=1.5)
    extras = testing.sample_batch(agent, state, SPACE, KEY, size=1, steps=3).extras
    state = agent.train_step(state, ROLLOUT._replace(extras=extras))
    assert_close(state.variables["second"].params["0.weight"], column(24.0, 16.0, 16.0))
    assert state.metrics["second_loss"] == pytest.approx((24**2 + 2 * 16**2) / 3)


def test_a_step_that_a_part_leaves_out_cuts_the_returns():
    def skip(state, rollout, key):
        return state, rollout._replace(valid=rollout.valid & (rollout.reward != 2))

    rows = seen_by_a_phase(frl.agents.ppo, ["value_target"], prepare=[skip])
    assert rows["value_target"][::2] == [1, 4]


def test_plain_ppo_deals_nothing_new_and_a_part_leaves_bytes_as_they_are():
    images = Box(0, 255, (5,), "uint8")
    for parts in ([], [lambda state, rollout, key: (state, rollout)]):
        agent = frl.agents.ppo(images, ACTIONS, prepare=parts, **WHOLE)
        state = agent.init(KEY)
        rollout = testing.sample_batch(agent, state, images, KEY)
        _, rows = agent.train_step.prepare(state, rollout._replace(signals={"cost": rollout.reward}))
        assert rows.obs.dtype == torch.uint8 and not frl.tree.leaves((rows.next_obs, rows.signals))


def changing(**changes):
    return [lambda state, x, key: (state, x._replace(**{name: fn(x) for name, fn in changes.items()}))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prepare": [lambda state, rollout, key: rollout]}, "must return"),
        ({"prepare": lambda state, rollout, key: (state, rollout)}, "a list of functions"),
        ({"prepare": changing(reward=lambda x: x.reward + torch.zeros(3))}, "reward"),
        ({"prepare": changing(action=lambda x: 1 - x.action)}, "unclipped"),
        ({"prepare": changing(signals=lambda x: ())}, "keep the rollout's signals"),
        ({"prepare": [lambda state, x, key: (state, frl.tree.take(x, slice(2)))]}, "set its valid to false"),
        ({"actor_advantage": lambda state, rollout, advantage: advantage[:, 0]}, "the actor's advantage"),
        ({"extra_phases": cost_value(ZERO)[1:]}, "needs the part"),
    ],
)
def test_a_misused_seam_is_refused(options, message):
    with pytest.raises(frl.InputError, match=message):
        agent = frl.agents.ppo(SPACE, ACTIONS, **options, **WHOLE)
        agent.train_step(agent.init(KEY), ROLLOUT)


@pytest.mark.parametrize("recipe", [frl.agents.a2c, frl.agents.pqn])
@pytest.mark.slow_unless("a2c")
def test_a_periodic_stage_reads_the_latest_rollout(recipe, tmp_path):
    @frl.declare(extras={"paid": lambda key: 0.0})
    def count(state, replay, key):
        paid = replay.read(torch.arange(replay.capacity)).reward.sum()
        return state._replace(extras={"paid": state.extras["paid"] + paid})

    env = frl.pure.cartpole()
    agent = recipe(env.observation_space, env.action_space, hidden=(4,), periodic=[phases.every(16, count)])
    options = {"steps": 48, "rollout_steps": 4, "num_envs": 2, "eval_episodes": 1}
    assert frl.train(agent, env, out=tmp_path / "run", **options).state.extras["paid"].tolist() == [3 * 8]


def test_running_sums_refuse_more_environments_than_they_have_room_for():
    many = torch.ones(1, 16_385)
    with pytest.raises(frl.InputError, match="up to 16384 environments"):
        frl.ops.RunningSums.empty(many.device).added(many, many)
