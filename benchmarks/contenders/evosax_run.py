"""The program of `open_es_run` with evosax and gymnax. It takes and prints the same."""

import sys
import time

import gymnax
import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import Open_ES

ENV, CONSTANTS = gymnax.make("CartPole-v1")


def first_layers(key, width):
    def layer(key, inputs, outputs):
        return jax.random.normal(key, (inputs, outputs)) / inputs**0.5, jnp.zeros(outputs)

    return list(map(layer, jax.random.split(key, 3), (4, width, width), (width, width, 2)))


def episode_return(layers, key):
    def step(carry, count):
        x, state, playing, total = carry
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        action = jnp.argmax(x @ layers[-1][0] + layers[-1][1])
        obs, state, reward, ended, _ = ENV.step(jax.random.fold_in(key, count), state, action, CONSTANTS)
        return (obs, state, playing & ~ended, total + playing * reward), None

    first = *ENV.reset(key, CONSTANTS), jnp.array(True), jnp.zeros(())
    return jax.lax.scan(step, first, jnp.arange(CONSTANTS.max_steps_in_episode))[0][3]


def main(members, episodes, width, generations):
    key = jax.random.key(0)
    layers = jax.jit(first_layers, static_argnums=1)(key, width)
    strategy = Open_ES(
        members, layers, optimizer=optax.adam(0.01), std_schedule=optax.constant_schedule(0.05)
    )
    params = strategy.default_params

    def advance(state):
        ask_key, play_key, tell_key = jax.random.split(jax.random.fold_in(key, state.generation_counter), 3)
        candidates, state = strategy.ask(ask_key, state, params)
        play = jax.vmap(jax.vmap(episode_return, (None, 0)), (0, None))
        scores = play(candidates, jax.random.split(play_key, episodes)).mean(1)
        return strategy.tell(tell_key, candidates, -scores, state, params)[0], scores.mean()

    state = strategy.init(key, layers, params)
    # Ahead of time, since a jit would compile again once the state's weak types have changed.
    compiled = jax.jit(advance).lower(state).compile()
    state, score = jax.block_until_ready(compiled(state))
    start = time.perf_counter()
    for _ in range(generations - 1):
        state, score = jax.block_until_ready(compiled(state))
    print((time.perf_counter() - start) / (generations - 1), float(score))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
