"""OpenES on the weights of a CartPole policy. `evosax_run` is the same program in JAX.

Usage: MEMBERS EPISODES WIDTH GENERATIONS. It prints the seconds of a generation after the first, and the
last candidates' mean return.
"""

import sys
import time

import torch

import functional_rl as frl


def first_layer(key, inputs, outputs):
    """Random biases would drown the small observations: all candidates would push one way, and tie."""
    return frl.random.normal(key, (inputs, outputs)) / inputs**0.5, torch.zeros(outputs)


class Search:
    def __init__(self, members: int, episodes: int, width: int) -> None:
        self.env, self.episodes = frl.pure.cartpole(), episodes
        self.policy = frl.nets.mlp(4, (width, width), 2, hidden_init=first_layer, output_init=first_layer)
        self.strategy = frl.OpenES(members)

    def init(self, key):
        return self.strategy.init(key, self.policy.init(key), sigma=0.05, lr=0.01)

    def score(self, variables, keys):
        """The mean return of one episode for each key. All take the steps of the longest possible one."""
        env = self.env
        constants = {name: torch.tensor(x.default) for name, x in env.settings.items()}

        def step(carry, count):
            episodes, playing, returns = carry
            action = self.policy.apply(variables, episodes.obs).argmax(-1)
            advance = frl.tree.vmap(env.advance, (0, 0, 0, None))
            episodes, outcome = advance(episodes, action, frl.fold_in(keys, count), constants)
            ended = outcome.terminated | outcome.truncated
            return (episodes, playing & ~ended, returns + playing * outcome.reward), None

        episodes = frl.tree.vmap(env.begin, (0, None))(keys, constants)
        first = episodes, torch.ones(len(keys), dtype=torch.bool), torch.zeros(len(keys))
        return frl.scan(step, first, torch.arange(env.max_steps))[0][2].mean()

    def generation(self, state, key):
        keys = frl.split(frl.fold_in(key, state.generation), self.episodes)
        scores = frl.tree.vmap(self.score, (0, None))(self.strategy.ask(state), keys)
        return self.strategy.tell(state, scores), scores.mean()


if __name__ == "__main__":
    *sizes, generations = map(int, sys.argv[1:])
    search, key = Search(*sizes), frl.key(0)
    advance = frl.jit(search.generation)
    state, score = advance(search.init(key), key)
    start = time.perf_counter()
    for _ in range(generations - 1):
        state, score = advance(state, key)
    print((time.perf_counter() - start) / (generations - 1), float(score))
