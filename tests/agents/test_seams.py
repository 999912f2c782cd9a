"""`prepare`, `periodic`, `planner`, `encoder` and signals, against numbers worked out on paper."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import functional_rl as frl
from functional_rl._base.errors import InputError
from functional_rl.core.pure_replay import PureReplay, ReplayView
from functional_rl.wrappers.teams import as_team

OBS, ACTIONS = Box(-9, 9, (3,)), Box(-2, 2, (1,))
close = torch.testing.assert_close


def td3(**options):
    return frl.agents.td3(OBS, ACTIONS, hidden=(4,), **options)


def batch_of(*leading, **fields):
    obs, next_obs = frl.random.normal(frl.key(1), (2, *leading, 3))
    action, reward = frl.random.uniform(frl.key(2), (*leading, 1)), frl.random.normal(frl.key(3), leading)
    return frl.Transition(obs, action, reward, torch.zeros(leading, dtype=torch.bool), next_obs)._replace(
        **fields
    )


def keeping(name, read, shape):
    """A phase that stores what it reads of its batch."""

    @frl.declare(extras={name: lambda key: torch.zeros(shape)})
    def phase(state, batch, key):
        return state._replace(extras={**state.extras, name: read(batch)})

    return phase


# prepare


@frl.declare(extras={"calls": lambda key: torch.zeros(())})
def counted_bonus(state, batch, key):
    calls = state.extras["calls"] + 1
    state = state._replace(extras={**state.extras, "calls": calls})
    return state, batch._replace(reward=batch.reward + calls * batch.action[:, 0])


def test_a_bonus_gives_the_update_and_the_priorities_of_a_batch_that_has_it():
    exact = {"next_action": frl.phases.target_action}
    agent, plain, batch = td3(prepare=[counted_bonus], **exact), td3(**exact), batch_of(2, 5)
    # Minibatch k gets k times its action, in half-ranges.
    paid = batch._replace(reward=batch.reward + torch.tensor([[1.0], [2.0]]) * batch.action[..., 0] / 2)
    state, other = agent.init(frl.key(0)), plain.init(frl.key(0))
    close(agent.td_error(state, batch), plain.td_error(other, paid))
    state = agent.train_step(state, batch)
    close(state.variables, plain.train_step(other, paid).variables)
    assert state.extras["calls"] == 2


def test_the_critic_the_actor_and_the_priorities_see_the_same_random_rows():
    def noisy(state, batch, key):
        return state, batch._replace(reward=frl.random.normal(key, batch.reward.shape))

    learner = frl.phases.Learner("actor", frl.nets.mlp(3, (), 1))
    agent = frl.agents.assemble(
        frl.spaces.Observations(OBS),
        frl.spaces.BoxActions(ACTIONS),
        [learner],
        frl.phases.Policy(learner, frl.phases.tanh_head),
        frl.exploration.gaussian(),
        update=[keeping("update", lambda batch: batch.reward, 5)],
        finish=[keeping("finish", lambda batch: batch.reward, 5)],
        updates_per_call=2,
        td_error=lambda state, batch, key: batch.reward,
        prepare=[noisy],
    )
    state, batch = agent.init(frl.key(0)), batch_of(2, 5)
    first, last = agent.td_error(state, batch)
    state = agent.train_step(state, batch)
    assert torch.equal(state.extras["update"], last)
    assert torch.equal(state.extras["finish"], last)
    assert not torch.equal(first, last)
    assert not torch.equal(agent.td_error(state, batch)[1], last)


N_STEP = {"later_rewards": torch.zeros(2, 3, 2), "steps": torch.tensor([1, 2, 3]).expand(2, 3)}


def test_a_bonus_reaches_every_step_of_an_n_step_row_and_none_beyond_its_end():
    def plus_one(state, batch, key):
        return state, batch._replace(reward=batch.reward + 1, later_rewards=batch.later_rewards + 1)

    agent = td3(prepare=[plus_one], extra_phases=[keeping("later", lambda x: x.later_rewards, (3, 2))])
    state = agent.train_step(agent.init(frl.key(0)), batch_of(2, 3, **N_STEP))
    assert state.extras["later"].tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("part", "fields", "message"),
    [
        (
            counted_bonus,
            N_STEP,
            "counted_bonus changes the reward of an n-step row, but not its later_rewards",
        ),
        (
            lambda s, b, k: (s, b._replace(reward=b.reward + b.action)),
            {},
            r"reward from .* \[3\], got \[3, 3\]",
        ),
        (lambda s, b, k: b, {}, r"must return \(state, batch\)"),
        (lambda s, b, k: (s, b._replace(obs=b.obs[:1])), {}, r"obs has shape \[1, 3\]"),
        (lambda s, b, k: (s, frl.tree.take(b, slice(2))), {}, "changes the number of rows"),
        (
            lambda s, b, k: (s, b._replace(signals={"cost": b.signals["cost"] * 2})),
            {**N_STEP, "signals": {"cost": torch.ones(2, 3)}, "later_signals": {"cost": torch.ones(2, 3, 2)}},
            "but not its later_signals",
        ),
    ],
)
def test_a_part_that_would_give_wrong_numbers_is_refused(part, fields, message):
    agent = td3(prepare=[part])
    with pytest.raises(InputError, match=message):
        agent.td_error(agent.init(frl.key(0)), batch_of(2, 3, **fields))


# periodic


def test_a_stage_reads_each_members_rows_as_its_networks_do():
    @frl.declare(extras={"rows": lambda key: torch.zeros(2, 5)})
    def fit(state, replay, key):
        rows = replay.read(torch.arange(2))
        seen = torch.cat([rows.obs, rows.action, rows.reward[:, None]], 1)
        return state._replace(extras={**state.extras, "rows": seen})

    agent = frl.agents.normalize_observations(td3(periodic=[frl.phases.every(7, fit)]), OBS, eps=0.0)
    many = frl.population(frl.agents.normalize_rewards(agent, 2))
    # Two rows standardise to -1 and 1. Returns of -4 and 4 have a deviation of 4, and of -8 and 8 one of 8.
    obs = torch.tensor([[1.0, 3.0], [7.0, 2.0]])[..., None].expand(2, 2, 3)
    reward, flags = torch.tensor([[-4.0, 4.0], [8.0, -8.0]]), torch.zeros(2, 2, dtype=torch.bool)
    rows = frl.Transition(obs, torch.ones(2, 2, 1), reward, flags, obs, flags)
    keys = frl.split(frl.key(0))
    state = many.observe(many.init(keys), rows)
    [stage] = many.periodic
    view = ReplayView(PureReplay(rows, torch.tensor([2, 2])), lambda rows: rows._replace(action=-rows.action))
    low, high = [-1, -1, -1, -0.5, -1], [1, 1, 1, -0.5, 1]
    close(stage.run(state, view, keys).extras["rows"], torch.tensor([[low, high], [high, low]]))
    assert stage.steps == 7


def test_a_stage_of_a_masked_agent_reads_the_masks():
    @frl.declare(extras={"mask": lambda key: torch.zeros(1, 2, dtype=torch.bool)})
    def fit(state, replay, key):
        return state._replace(extras={"mask": replay.sample(key, (1,)).obs.mask})

    agent = frl.agents.dqn(OBS, Discrete(2), hidden=(4,), periodic=[frl.phases.every(1, fit)])
    agent = frl.agents.with_action_masks(agent, OBS)
    obs = {"observation": torch.zeros(1, 3), "action_mask": torch.tensor([[0, 1]])}
    view = ReplayView(
        PureReplay(batch_of(1, obs=obs, next_obs=obs, action=torch.ones(1).long()), torch.tensor(1))
    )
    assert agent.periodic[0].run(agent.init(frl.key(0)), view, frl.key(1)).extras["mask"].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"signals": ("cost",)}, "signals cost"), ({"periodic": (frl.phases.every(1, print),)}, "periodic")],
)
def test_a_team_refuses_what_it_cannot_keep(change, message):
    agent = dataclasses.replace(frl.agents.ppo(OBS, ACTIONS, hidden=(4,)), **change)
    with pytest.raises(InputError, match=message):
        as_team(agent, OBS, Box(-2, 2, (2, 1)), 2, False)


# signals


def costly():
    keep = keeping("cost", lambda batch: batch.signals["cost"], 3)
    return td3(extra_phases=[frl.declare(keep, signals=["cost"])(keep)])


def test_signals_reach_a_phase_as_float32_and_untouched_by_normalisers():
    agent = frl.agents.normalize_rewards(frl.agents.normalize_observations(costly(), OBS), 3)
    state = agent.observe(agent.init(frl.key(0)), batch_of(3, truncated=torch.zeros(3, dtype=torch.bool)))
    state = agent.train_step(state, batch_of(2, 3, signals={"cost": np.array([[0, 0, 0], [50, 0, 70]])}))
    close(state.extras["cost"], torch.tensor([50.0, 0.0, 70.0]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "the signal 'cost', which the batch lacks"),
        ({"signals": {"cost": torch.ones(2, 3, 1)}}, r"signal cost must have shape \[2, 3\]"),
        ({"signals": {"cost": torch.ones(2, 3)}, **N_STEP}, "later_signals of cost"),
    ],
)
def test_a_missing_or_misshapen_signal_is_refused(fields, message):
    agent = costly()
    for call in (agent.train_step, agent.td_error):
        with pytest.raises(InputError, match=message):
            call(agent.init(frl.key(0)), batch_of(2, 3, **fields))


# planner

HUGE = -(2**62) - 12345


def first_carry(state, obs, key):
    return {"sum": obs[:, :1] * 0 + 0.25, "count": torch.full((obs.shape[0],), HUGE), "odd": obs[:, 0] > 99}


def summing(state, carry, obs, key, explore):
    total = carry["sum"] + obs[:, :1]
    action = total + (carry["count"] - HUGE)[:, None] / 100 + carry["odd"][:, None] / 1000
    return -action if explore else action, {"sum": total, "count": carry["count"] + 1, "odd": ~carry["odd"]}


def drawing(state, carry, obs, key, explore):
    return frl.random.uniform(key, (obs.shape[0], 1)), carry


SUMMING = frl.phases.Planner(first_carry, summing)
DRAWING = frl.phases.Planner(lambda state, obs, key: (), drawing)


def played(act, memory, obs, steps=3):
    actions = []
    for _ in range(steps):
        action, memory = act(obs, memory)
        actions.append(action[..., 0])
    return torch.stack(actions, -1)


def test_a_planner_keeps_its_carry_and_knows_whether_it_explores():
    agent, obs = td3(planner=SUMMING), torch.full((1, 3), 0.1)
    state, wanted = agent.init(frl.key(0)), 2 * torch.tensor([[0.35, 0.461, 0.57]])
    memory = agent.init_memory(state, obs)
    assert not memory.any()
    close(played(lambda obs, memory: agent.act(state, obs, memory=memory), memory, obs), wanted)
    close(played(lambda obs, memory: agent.act(state, obs, frl.key(1), memory=memory), memory, obs), -wanted)
    assert "exploration_noise" not in agent.settings


def test_without_a_key_a_planner_draws_anew_at_each_step_and_alike_in_each_evaluation():
    agent, obs = td3(planner=DRAWING), torch.zeros(2, 3)
    state = agent.init(frl.key(0))
    first, second = (
        played(lambda obs, memory: agent.act(state, obs, memory=memory), torch.zeros(2, 1), obs) for _ in "ab"
    )
    assert torch.equal(first, second)
    assert len(first.unique()) == 6
    # Two episodes that end in turn.
    in_turn = [agent.act(state, obs, memory=memory[:, None])[0] for memory in torch.eye(2)]
    assert not torch.equal(*in_turn)


def test_a_planner_obeys_an_action_mask():
    planner = frl.phases.Planner(lambda *_: (), lambda s, carry, obs, *_: (obs.mask[:, 0].long() * 0, carry))
    agent = frl.agents.with_action_masks(frl.agents.dqn(OBS, Discrete(2), hidden=(4,), planner=planner), OBS)
    state = agent.init(frl.key(0))
    obs = {"observation": torch.zeros(2, 3), "action_mask": torch.tensor([[0, 1], [1, 1]])}
    assert agent.act(state, obs, memory=agent.init_memory(state, obs))[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda s, carry, obs, *_: (obs[:, 0], carry), r"action must have shape \[2, 1\]"),
        (lambda s, carry, obs, *_: (obs[:, :1], obs), "a carry like init_carry's"),
        (lambda s, carry, obs, *_: obs[:, :1], r"must return \(action, carry\)"),
    ],
)
def test_a_wrong_plan_is_refused(plan, message):
    agent = td3(planner=frl.phases.Planner(first_carry, plan))
    state, obs = agent.init(frl.key(0)), torch.zeros(2, 3)
    with pytest.raises(InputError, match=message):
        agent.act(state, obs, memory=agent.init_memory(state, obs))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("planner", [SUMMING, DRAWING])
def test_an_exported_planner_acts_as_the_agent_without_the_packages_operators(planner, suffix, tmp_path):
    agent, obs, path = td3(planner=planner), torch.full((5, 3), 0.1), tmp_path / f"policy{suffix}"
    runtime = pytest.importorskip("onnxruntime") if suffix == ".onnx" else None
    state = agent.init(frl.key(0))
    assert "functional_rl" not in frl.export(agent, state, OBS, path).code

    def by_onnx(obs, memory):
        given = {"obs": obs.numpy(), "memory": memory.numpy()}
        return map(torch.from_numpy, runtime.InferenceSession(path).run(None, given))

    memory = agent.init_memory(state, obs)
    wanted = played(lambda obs, memory: agent.act(state, obs, memory=memory), memory, obs)
    close(played(by_onnx if runtime else torch.export.load(path).module(), memory, obs), wanted)


# encoder


class Critic(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, features, action):
        return super().forward(torch.cat([features, action], 1))[:, 0]


def test_the_critics_loss_alone_trains_the_encoder_as_in_plain_torch():
    makers = {"encoder": lambda: nn.Linear(3, 2), "actor": lambda: nn.Linear(2, 1), "critic": Critic}
    networks = {name: frl.from_module(make) for name, make in makers.items()}
    agent = frl.agents.ddpg(OBS, ACTIONS, optimizer=frl.optim.sgd(), **networks)
    state, batch = agent.init(frl.key(0), lr=0.1, gamma=0.9, tau=0.25), batch_of(1, 6)
    online = {name: make() for name, make in makers.items()}
    for name, module in online.items():
        params = state.variables[name].params
        module.load_state_dict(frl.tree.take(params, 0) if name == "critic" else params)
    old, rows = copy.deepcopy(online), frl.tree.take(batch, 0)

    def descend(loss, *names):
        params = [x for name in names for x in online[name].parameters()]
        for x, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            x.data -= 0.1 * grad

    for _ in range(2):
        after = old["encoder"](rows.next_obs)
        wanted = (rows.reward + 0.9 * old["critic"](after, old["actor"](after).tanh())).detach()
        errors = online["critic"](online["encoder"](rows.obs), rows.action / 2) - wanted
        close(agent.td_error(state, batch)[0], errors.abs())
        descend(errors.square().mean(), "encoder", "critic")
        seen = online["encoder"](rows.obs).detach()
        descend(-online["critic"](seen, online["actor"](seen).tanh()).mean(), "actor")
        for name in online:
            for x, y in zip(old[name].parameters(), online[name].parameters(), strict=True):
                x.data.lerp_(y.data, 0.25)
        state = agent.train_step(state, batch)
    close(state.variables["encoder"].params, dict(online["encoder"].named_parameters()))
    close(state.targets["encoder"].params, dict(old["encoder"].named_parameters()))
    action = online["actor"](seen).tanh()
    close(agent.act(state, rows.obs), 2 * action)
    close(agent.value(state, rows.obs, 2 * action), online["critic"](seen, action))


ENCODER = frl.nets.mlp(3, (), 2)


def test_sacs_next_action_reads_the_online_encoder_and_its_value_the_target():
    seen = []

    def next_action(policy, state, next_obs, key):
        seen.append(next_obs)
        return next_obs[:, :1] * 0, 0.0

    agent = frl.agents.sac(OBS, ACTIONS, hidden=(4,), encoder=ENCODER, next_action=next_action)
    state, batch = agent.init(frl.key(0)), batch_of(1, 3)
    blind = frl.tree.map(torch.zeros_like, state.targets["encoder"])
    state = state._replace(targets={**state.targets, "encoder": blind})
    errors = agent.td_error(state, batch)
    close(seen[0], ENCODER.apply(state.variables["encoder"], batch.next_obs[0]))
    close(agent.td_error(state, batch._replace(next_obs=batch.next_obs + 1)), errors)


@pytest.mark.parametrize(
    "name",
    [
        "discrete-sac",
        "iql",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ["redq", "rlpd", "droq", "tqc", "oac", "simba", "td3-bc", "sac-n", "edac", "cql"]
        ),
    ],
)
def test_a_recipe_builds_its_networks_for_the_features_and_trains_the_encoder(name):
    actions = Discrete(2) if name == "discrete-sac" else ACTIONS
    agent = frl.agents.RECIPES[name](OBS, actions, hidden=(4,), encoder=ENCODER)
    state, batch = agent.init(frl.key(0)), batch_of(agent.updates_per_call, 4)
    batch = batch if actions is ACTIONS else batch._replace(action=batch.action[..., 0].round().long())
    after = agent.train_step(state, batch)
    for kind in ["variables", "targets"][: 1 + (name != "iql")]:
        assert not torch.equal(*(frl.tree.leaves(getattr(x, kind)["encoder"])[0] for x in (state, after)))
    assert agent.act(after, batch.obs[0], frl.key(1)).shape == batch.action[0].shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": ENCODER, "critic_only": ["secret"]}, "critic_only"),
        ({"encoder": frl.from_module(lambda: nn.Flatten(0))}, r"\[B, features\]"),
        ({"planner": DRAWING, "exploration": frl.exploration.gaussian()}, "exploration would have no effect"),
        ({"planner": drawing}, "must be a frl.phases.Planner"),
        ({"prepare": counted_bonus}, "prepare is a list"),
        ({"periodic": [print]}, "periodic is a list"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        td3(**options)


@pytest.mark.slow
def test_a_population_with_every_seam_compiles_to_its_eager_numbers():
    many = frl.population(td3(prepare=[counted_bonus], planner=SUMMING, encoder=ENCODER))
    state, batch = many.init(frl.split(frl.key(0))), batch_of(2, 2, 5)
    close(frl.jit(many.train_step)(state, batch), many.train_step(state, batch))
    close(frl.jit(many.td_error)(state, batch), many.td_error(state, batch))
    obs = batch.obs[:, 0]
    memory = many.act(state, obs, memory=many.init_memory(state, obs))[1]
    close(frl.jit(many.act)(state, obs, memory=memory), many.act(state, obs, memory=memory))


@pytest.mark.slow
def test_an_encoder_is_exported_and_starts_a_later_run(tmp_path):
    agent = frl.agents.sac(Box(-8, 8, (3,)), ACTIONS, hidden=(4,), encoder=ENCODER)
    options = {"batch_size": 4, "eval_episodes": 1, "jit": False}
    first = frl.train(agent, "Pendulum-v1", steps=8, warmup=4, out=tmp_path / "a", **options).state
    options |= {"init_from": tmp_path / "a", "out": tmp_path / "b", "settings": {"lr": 0.0}}
    second = frl.train(agent, "Pendulum-v1", steps=4, warmup=2, **options).state
    close(second.variables["encoder"], first.variables["encoder"], rtol=0, atol=0)
    state, obs = frl.tree.take(first, 0), batch_of(5).obs
    close(frl.export(agent, state, OBS)(obs), agent.act(state, obs))


def test_atoms_that_nobody_chose_refuse_a_part_that_may_add_to_rewards():
    spaces, keep = (Box(-1, 1, (2,)), Discrete(2)), [lambda state, batch, key: (state, batch)]
    with pytest.raises(frl.InputError, match="lowest_return and highest_return"):
        frl.agents.c51(*spaces, prepare=keep, lowest_return=0)
    assert not frl.agents.c51(*spaces, prepare=keep, lowest_return=0, highest_return=9).assumes.limits_rewards
