"""functional_rl, as its own training loop runs it and as a user's plain `jit` does."""

import itertools

import torch
from gymnasium.spaces import Box
from torch.utils.flop_counter import FlopCounterMode

import functional_rl as frl
from benchmarks.harness import ACTIONS, OBSERVATIONS, Case, Stepper

_ROWS_AT_ONCE = 1000


def agent_of(case: Case) -> frl.Agent:
    return frl.agents.RECIPES[case.algorithm](
        Box(-1, 1, (OBSERVATIONS,)),
        Box(-1, 1, (ACTIONS,)),
        hidden=(case.width, case.width),
        num_critics=case.critics,
        policy_delay=case.delay,
    )


def random_rows(*leading: int, device: str = "cpu") -> frl.Transition:
    obs, next_obs = torch.randn(2, *leading, OBSERVATIONS, device=device)
    action, reward = torch.rand(*leading, ACTIONS, device=device) * 2 - 1, torch.randn(leading, device=device)
    return frl.Transition(obs, action, reward, reward > 3, next_obs)


def filled(kind: type[frl.data.Replay], members: int, rows: int, device: str = "cpu") -> frl.data.Replay:
    replay = kind(random_rows(members, _ROWS_AT_ONCE, device=device), rows)
    for _ in range(rows // _ROWS_AT_ONCE):
        replay.add(random_rows(members, _ROWS_AT_ONCE, device=device))
    return replay


def stepper(case: Case, *, plain: bool = False, bfloat16: bool = False, device: str = "cpu") -> Stepper:
    """With `plain`, no donation and a ready batch. Otherwise donation, and sampling from replay."""
    agent = frl.agents.with_bfloat16(agent_of(case)) if bfloat16 else agent_of(case)
    many, keys = frl.population(agent), frl.split(frl.key(0, device), case.members)
    state, shape = many.init(keys), (agent.updates_per_call, case.batch)
    train_step = frl.jit(many.train_step, donate=not plain)
    if plain:
        batches = itertools.cycle([random_rows(case.members, *shape, device=device) for _ in range(4)])
    else:
        replay = filled(frl.data.Replay, case.members, case.rows, device)
        sample = frl.jit(lambda keys, call: replay.sample(frl.fold_in(keys, call), shape))
        sampled = (sample(keys, torch.tensor(call, device=device)) for call in itertools.count())
        # `frl.train` too rehearses on a ready batch before it compiles its sampling.
        batches = itertools.chain([replay.sample(keys, shape)], sampled)

    def step() -> None:
        nonlocal state
        state = train_step(state, next(batches))

    return Stepper(step, case.members * agent.updates_per_call)


def flops(case: Case) -> float:
    """The floating-point operations in the matrix products of one member's update."""
    agent = agent_of(case)
    with FlopCounterMode(display=False) as counter:
        agent.train_step(agent.init(frl.key(0)), random_rows(agent.updates_per_call, case.batch))
    return counter.get_total_flops() / agent.updates_per_call


def products(*, compiled: bool) -> Stepper:
    """Cache-sized square products alone, by torch's BLAS or by `jit`. A unit is 10^6 operations."""
    x, weight = torch.randn(2, 2, 256, 256) / 16

    def chain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(32):
            x = torch.bmm(x, weight)
        return x

    run = frl.jit(chain) if compiled else chain
    return Stepper(lambda: run(x, weight), round(32 * 2 * 2 * 256**3 / 1e6))
