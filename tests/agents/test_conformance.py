"""Every recipe against the laws and probes of `functional_rl.testing`."""

import pytest
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from functional_rl import testing
from functional_rl.samples import observed

OBSERVATIONS = Box(-2, 2, (5,))
ACTIONS = {"box": Box(0, 3, (2,)), "discrete": Discrete(4, start=1)}
TRACED_LAWS = ("constant_graph_size", "compiled_equals_eager")
FEW_MODELS = {"num_models": 3, "model_batch_size": 4, "model_epochs": 2}
FEW_PLANS = {"rounds": 2, "samples": 8, "elites": 4, "proposals": 2, "horizon": 2}
# Several minibatches that do not divide the 32 rows of a sampled rollout.
LAW_OPTIONS = {
    "td-mpc2": {**FEW_PLANS, "encoder_hidden": (8,), "num_bins": 11, "num_critics": 3},
    "mbpo": {**FEW_MODELS, "num_elites": 2, "model_patience": 1, "rollouts": 7, "horizon": 2, "fit_every": 3},
    "pets": {
        **FEW_MODELS,
        "horizon": 2,
        "particles": 3,
        "plans": 6,
        "elite_plans": 3,
        "rounds": 2,
        "fit_every": 3,
    },
    "pqn": {"epochs": 2, "batch_size": 12},
    "qr-dqn": {"num_quantiles": 5},
    "td7": {"long_trials_after": 3},
    "rlpd": {"policy_delay": 3, "num_critics": 3},
    "ppo": {"epochs": 2, "batch_size": 12},
    "ppo-lagrangian": {"epochs": 2, "batch_size": 12},
    "ppo-rnd": {"epochs": 2, "batch_size": 12, "features": 4},
    "dpo": {"epochs": 2, "batch_size": 12},
    "recurrent-ppo": {"epochs": 1, "batch_size": 12, "memory_size": 4},
    "recurrent-dqn": {"burn_in": 2, "sequence_length": 3, "memory_size": 4},
}
# At their usual sizes, these take long over a single action or fit.
PLANNING = ("mbpo", "pets", "td-mpc2")
# A new TD-MPC2 scores all plans alike but for rounding, so two back ends agree only if there is one to rank.
RUN_OPTIONS = {name: LAW_OPTIONS[name] for name in PLANNING}
RUN_OPTIONS["td-mpc2"] = LAW_OPTIONS["td-mpc2"] | {"rounds": 1, "samples": 1, "elites": 1, "proposals": 0}
PROBE_OPTIONS = {
    "td-mpc2": {**FEW_PLANS, "encoder_hidden": (8,), "num_critics": 2},
    "mbpo": {"rollouts": 8},
    # A probe may show one observation only, and batch normalisation would divide by its spread of 0.
    "flash-sac": {"actor": frl.nets.mlp(1, (32,), 2)},
    "c51": {"num_atoms": 11, "lowest_return": -2, "highest_return": 2},
    "qr-dqn": {"num_quantiles": 5},
    "ppo": {"epochs": 2},
    "ppo-lagrangian": {"epochs": 2},
    "ppo-rnd": {"epochs": 2, "features": 4},
    "dpo": {"epochs": 2},
    "recurrent-ppo": {"epochs": 2, "memory_size": 16},
    "recurrent-dqn": {"burn_in": 1, "sequence_length": 3, "memory_size": 16},
}
# Bonuses and penalties move values away from the true ones.
UNSHIFTED = {"alpha": 0.0, "conservative_weight": 0.0, "diversity_weight": 0.0}
QUICK = {"target_period": 4, "actor_lr": 5e-3}
# Its running statistics average 100 updates, and fall behind weights that move at a probe's usual rate.
PROBE_SETTINGS = {"flash-sac": {"lr": 1e-3}}


def accepts(name, kind):
    try:
        frl.agents.RECIPES[name](OBSERVATIONS, ACTIONS[kind], hidden=(8,))
    except frl.InputError as error:
        if "the action space is" not in str(error):
            raise
        return False
    return True


CASES = [(name, kind) for name in frl.agents.RECIPES for kind in ACTIONS if accepts(name, kind)]


def check(name, kind, law):
    agent = frl.agents.RECIPES[name](OBSERVATIONS, ACTIONS[kind], hidden=(8,), **LAW_OPTIONS.get(name, {}))
    testing.assert_agent_laws(agent, OBSERVATIONS, law)


def test_every_recipe_is_covered():
    assert {name for name, _ in CASES} == set(frl.agents.RECIPES)


@pytest.mark.parametrize("law", [law for law in testing.AGENT_LAWS if law not in TRACED_LAWS])
@pytest.mark.parametrize(("name", "kind"), CASES)
@pytest.mark.slow_unless("^(td3|sac|ppo)-box|^dqn|(?<!settings_have_effect)$")
def test_law(name, kind, law):
    check(name, kind, law)


@pytest.mark.parametrize(("name", "kind"), CASES)
@pytest.mark.slow_unless("^td3-box")
def test_the_graph_has_one_size_for_any_population(name, kind):
    check(name, kind, "constant_graph_size")


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_the_compiled_step_equals_eager(name, kind):
    check(name, kind, "compiled_equals_eager")


@pytest.mark.parametrize(("name", "kind"), dict(CASES).items())
@pytest.mark.parametrize(
    ("threads", "members"), [(1, 4), (4, 2)], ids=["by member", "4 threads an operation"]
)
@pytest.mark.slow_unless("(td3-box|droq-box|(?<!recurrent)-ppo-discrete)$")
def test_the_compiled_step_of_a_population_equals_eager_at_an_everyday_size(
    name, kind, threads, members, use_threads
):
    use_threads(threads)
    # Loops and products are chosen by shape. SGD, because Adam would blow rounding up to a whole step.
    options = {"hidden": (64, 64), "optimizer": frl.optim.sgd(), **LAW_OPTIONS.get(name, {})}
    agent = frl.agents.RECIPES[name](OBSERVATIONS, ACTIONS[kind], **options)
    keys, states, batches = frl.split(frl.key(0), members), [], []
    for key in keys:
        state = agent.init(key, lr=0.01)
        batches.append(testing.sample_batch(agent, state, OBSERVATIONS, frl.fold_in(key, 1), size=64))
        states.append(observed(agent, state, batches[-1]))
    step = frl.population(agent).train_step
    testing.assert_compiled_equals_eager(step, frl.tree.stack(states), frl.tree.stack(batches))


@pytest.mark.parametrize("probe", testing.PROBES)
@pytest.mark.parametrize(("name", "kind"), [x for x in CASES if x[0] not in ("bc", "pets")])
@pytest.mark.slow_unless("^td3-box")
def test_probe(name, kind, probe):
    """Cloning and PETS learn no value, and have tests of their own."""
    env = testing.ProbeEnv(probe, discrete=kind == "discrete")
    agent = frl.agents.RECIPES[name](
        env.observation_space, env.action_space, hidden=(32,), **PROBE_OPTIONS.get(name, {})
    )
    settings = {setting: x for setting, x in (UNSHIFTED | QUICK).items() if setting in agent.settings}
    testing.assert_solves_probe(agent, env, settings=settings | PROBE_SETTINGS.get(name, {}))
