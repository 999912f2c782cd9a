"""Evolve a term of PPO's loss: each candidate is scored by a whole, very short run on CartPole."""

import torch

import functional_rl as frl

MEMBERS, GENERATIONS, STEPS = 64, 50, 2048
# The term starts at 0, so the search starts at PPO.
START = {"hidden": frl.random.normal(frl.key(0), (3, 8)), "output": torch.zeros(8)}


@frl.declare(frl.phases.clipped_objective, term=frl.Setting(START, help="the weights of the learned term"))
def objective(log_prob, old_log_prob, advantage, state):
    weights, gap = state.settings["term"], log_prob - old_log_prob
    features = torch.stack([gap, advantage, old_log_prob], -1)
    term = gap * (torch.tanh(features @ weights["hidden"]) @ weights["output"])
    return frl.phases.clipped_objective(log_prob, old_log_prob, advantage, state) + term


env = frl.pure.cartpole()
spaces = env.observation_space, env.action_space
agent = frl.agents.ppo(*spaces, hidden=(16,), epochs=4, batch_size=None, actor_objective=objective)
loop, strategy = frl.pure.Loop(agent, env, num_envs=8, rollout_steps=16), frl.OpenES(MEMBERS)
learn = frl.jit(lambda carry, keys: loop.evaluate(loop.train(carry, STEPS), keys, episodes=4).mean(1))


def returns(term, keys):
    return learn(loop.init(keys, lr=1e-2, term=term), keys)


search_key, unseen_key = frl.split(frl.key(1))
state = strategy.init(search_key, START, sigma=0.2, lr=0.05)
for generation in range(GENERATIONS):
    # Both candidates of a pair get the same seed, so that luck cancels in their difference.
    keys = frl.split(frl.fold_in(search_key, generation), MEMBERS // 2).repeat(2, 1)
    state = strategy.tell(state, returns(strategy.ask(state), keys))

unseen = frl.split(unseen_key, 4 * MEMBERS).chunk(4)
before, after = (torch.cat([returns(term, keys) for keys in unseen]) for term in (START, state.mean))
gain, error = (after - before).mean(), (after - before).std() / len(after) ** 0.5
print(f"on unseen seeds, PPO scores {before.mean():.0f}, and the evolved loss {gain:.0f} ± {error:.0f} more")
assert gain > 3 * error
