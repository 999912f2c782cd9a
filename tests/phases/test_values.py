"""Value heads, and the parts that make a Rainbow."""

import numpy as np
import pytest
import rlax
import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from functional_rl import nets, ops, phases, testing, tree
from functional_rl.ops.targets import project

SPACE, ACTIONS, KEY = Box(-1, 1, (3,)), Box(-1, 1, (1,)), frl.key(0)


def test_a_projection_is_rlaxs_and_keeps_its_mass():
    atoms, masses = torch.linspace(-2, 3, 11), frl.random.normal(KEY, (20, 11)).softmax(1)
    # Some fall exactly on an atom, and some beyond the ends.
    values = torch.cat([atoms[None], 3 * frl.random.normal(frl.key(1), (19, 11))])
    found = project(values, masses, -2, 3)
    expected = [
        rlax.categorical_l2_project(*(x.numpy() for x in (*row, atoms)))
        for row in zip(values, masses, strict=True)
    ]
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-6)
    torch.testing.assert_close(
        (found.sum(1), found @ atoms), (torch.ones(20), (values.clamp(-2, 3) * masses).sum(1))
    )


def constant(*rows):
    """An ensemble whose members give these outputs everywhere."""
    member = frl.Network(
        None, lambda variables, inputs, *_: (variables.params["x"].expand(len(inputs[0]), -1), {})
    )
    ensemble = frl.ensemble(member, len(rows))
    return type(ensemble)(
        lambda key: frl.Variables({"x": torch.tensor(rows)}, {}), *list(vars(ensemble).values())[1:]
    )


def test_a_categorical_critic_on_paper():
    # On the atoms 0, 2 and 4, their means are 3 and 1.
    critic = constant(*torch.tensor([[0, 0.5, 0.5], [0.75, 0, 0.25]]).log().clamp(min=-50).tolist())
    head = phases.categorical_values(3, 0, 4)
    agent = frl.agents.td3(SPACE, ACTIONS, critic=critic, value_head=head, policy_delay=1)
    state, obs = agent.init(KEY, gamma=0.5), torch.zeros(2, 3)
    assert agent.value(state, obs, obs[:, :1]).tolist() == [2, 2]
    critics = phases.Learner("critic", critic, has_target=True, value_head=head)
    target = phases.bootstrap(critics, None, lambda *_: (obs[:, :1], torch.tensor([0.0, 9.0])))
    batch = frl.Transition(obs, obs[:, :1], torch.tensor([1.0, 2.0]), torch.tensor([False, True]), obs)
    # The second member's atoms move to 1 and 3. A terminated row has all its mass at its reward.
    torch.testing.assert_close(target(state, batch, KEY), torch.tensor([[0.375, 0.5, 0.125], [0, 1, 0]]))
    two_steps = batch._replace(later_rewards=torch.tensor([[2.0], [0.0]]), steps=torch.tensor([2, 1]))
    torch.testing.assert_close(target(state, two_steps, KEY)[0], torch.tensor([0, 0.875, 0.125]))
    after = agent.train_step(state, tree.stack([batch]))
    torch.testing.assert_close(
        (after.metrics["q"], after.metrics["actor_loss"]),
        (torch.tensor(2.0), torch.tensor(-3.0)),
        atol=0.01,
        rtol=0,
    )


@pytest.mark.parametrize(
    "head", [phases.scalar_values(ops.huber), phases.quantile_values(4), phases.categorical_values(5, -3, 3)]
)
@pytest.mark.parametrize("name", ["td3", "redq", "dqn"])
def test_each_head_fits_each_kind_of_recipe(name, head):
    few = {} if name == "dqn" else {"num_critics": 3, "policy_delay": 2}
    agent = frl.agents.RECIPES[name](
        SPACE, Discrete(3) if name == "dqn" else ACTIONS, hidden=(4,), value_head=head, **few
    )
    testing.assert_agent_laws(agent, SPACE, ["pure", "finite", "follows_device"])


def test_outputs_without_a_head_are_not_averaged_in_silence():
    logits = nets.mlp(4, (4,), 5)
    agent = frl.agents.sac(
        SPACE, ACTIONS, hidden=(4,), critic=logits, critic_loss=lambda q, y: ops.mse(q, y).mean(1)
    )
    with pytest.raises(frl.InputError, match=r"5 outputs for each row.*quantile_values\(5, loss\)"):
        testing.assert_agent_laws(agent, SPACE, "finite")
    head = phases.quantile_values(5, lambda q, y: ops.mse(q, y).mean(1))
    agent = frl.agents.sac(SPACE, ACTIONS, hidden=(4,), critic=logits, value_head=head)
    testing.assert_agent_laws(agent, SPACE, "finite")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critic": nets.mlp(4, (4,), 6)}, "reads 5 outputs for each row, but the critic has 6"),
        ({"reduction": ops.mean}, "lowest mean"),
        ({"critic_loss": lambda q, y: q}, "give yours to the head"),
    ],
)
def test_what_does_not_fit_a_head_is_refused(options, message):
    with pytest.raises(frl.InputError, match=message):
        agent = frl.agents.sac(
            SPACE, ACTIONS, hidden=(4,), value_head=phases.categorical_values(5, 0, 1), **options
        )
        testing.assert_agent_laws(agent, SPACE, "finite")


def test_duelling_centres_the_advantages_of_each_atom_before_any_softmax():
    network = nets.dueling(constant([1.0, 2.0, 10.0, 0.0, 20.0, 4.0]).member, 2)
    variables = frl.Variables(
        {"network": {"x": torch.tensor([1.0, 2.0, 10.0, 0.0, 20.0, 4.0])}}, {"network": {}}
    )
    assert network.apply(variables, torch.zeros(1, 3)).tolist() == [[-4, 0, 6, 4]]


def test_noise_is_factorised_has_its_size_and_needs_a_key():
    network = nets.mlp(4, (), 3, noise=0.5)
    variables, rows = network.init(KEY), torch.cat([torch.zeros(1, 4), torch.eye(4)])
    plain = network.apply(variables, rows)
    torch.testing.assert_close(plain, rows @ variables.params["0.weight"] + variables.params["0.bias"])
    noise = torch.vmap(lambda key: network.apply(variables, rows, key=key))(frl.split(KEY, 4000)) - plain
    of_weights = noise[:, 1:] - noise[:, :1]
    assert torch.linalg.matrix_rank(of_weights[0], atol=1e-5) == 1
    # Each factor has a mean square of sqrt(2 / pi).
    assert float(of_weights.square().mean()) == pytest.approx(0.25**2 * 2 / np.pi, rel=0.05)


def test_a_rainbow_keeps_the_laws_and_learns_its_noise():
    agent = frl.agents.c51(
        SPACE,
        Discrete(3),
        hidden=(8,),
        num_atoms=5,
        dueling=True,
        noisy=True,
        next_action=phases.online_greedy,
    )
    testing.assert_agent_laws(
        agent, SPACE, ["pure", "fresh_noise", "population_equals_loop", "compiled_equals_eager"]
    )
    state = agent.init(KEY)
    after = agent.train_step(state, testing.sample_batch(agent, state, SPACE, KEY))
    sizes = (x.variables["critic"].params["network"]["0.weight_noise"] for x in (state, after))
    assert state.settings["epsilon_start"] == 0 and not torch.equal(*sizes)
