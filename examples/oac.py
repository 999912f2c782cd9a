"""Optimistic Actor-Critic (Ciosek et al., 2019), with a model of the dynamics; see docs/tutorial.md."""

import torch

import functional_rl as frl


def optimistic(critics):
    @frl.declare(
        optimism=frl.Setting(4.66, help="deviations of the critics to add to their mean; the paper's beta"),
        shift=frl.Setting(23.53, help="the largest KL divergence from the policy; the paper's delta"),
    )
    def choose(state, policy, carry, key, obs):
        def upper_bound(mean):
            q = critics.apply(state.variables["critic"], obs, mean.tanh())
            return (q.mean(0) + state.settings["optimism"] * (q[0] - q[1]).abs() / 2).sum()

        slope, variance = torch.func.grad(upper_bound)(policy.mean), (2 * policy.log_std).exp()
        length = (slope.square() * variance).sum(1, keepdim=True).sqrt() + 1e-6
        mean = policy.mean + (2 * state.settings["shift"]).sqrt() * variance * slope / length
        return policy._replace(mean=mean).sample(key).action, (), carry

    return frl.exploration.Exploration(choose)


def fitting(model):
    @frl.declare(metrics=["model_loss"])
    def phase(state, batch, key):
        def loss(variables):
            change, variables = model.network.apply_train(variables, batch.obs, batch.action)
            error = (batch.obs + change - batch.next_obs).square().mean()
            return error, variables, {"model_loss": error}

        return model.descend(state, loss)

    return phase


def oac(observation_space, action_space, *, hidden: tuple[int, ...] = (256, 256), model_width: int = 64):
    observed, acted = observation_space.shape[0], action_space.shape[0]
    critics = frl.ensemble(frl.nets.mlp(observed + acted, hidden, 1), 2)
    model = frl.phases.Learner(
        "model", frl.nets.mlp(observed + acted, [model_width], observed), rate="model_lr"
    )
    return frl.agents.sac(
        observation_space,
        action_space,
        hidden=hidden,
        critic=critics,
        exploration=optimistic(critics),
        extra_learners=[model],
        extra_phases=[fitting(model)],
    )


if __name__ == "__main__":
    from gymnasium.spaces import Box

    space = Box(-1, 1, (3,))
    agent = oac(space, Box(-2, 2, (1,)), hidden=(8,))
    frl.testing.assert_agent_laws(agent, space)

    # Without a shift it must explore exactly as SAC does.
    sac, obs, key = frl.agents.sac(space, Box(-2, 2, (1,)), hidden=(8,)), torch.ones(5, 3), frl.key(1)
    unshifted = agent.act(agent.init(frl.key(0), shift=0.0), obs, key)
    frl.testing.assert_trees_close(unshifted, sac.act(sac.init(frl.key(0)), obs, key))
    print("OAC keeps the laws, and explores as SAC does without its shift.")
