"""One TD3 run in plain PyTorch, with `torch.compile` and, on a GPU, a CUDA graph: LeanRL's method."""

import copy

import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from benchmarks.contenders.ours import random_rows
from benchmarks.harness import ACTIONS, OBSERVATIONS, Case, Stepper


def stepper(case: Case, device: str) -> Stepper:
    def mlp(inputs: int, outputs: int) -> nn.Sequential:
        layers = nn.Linear(inputs, case.width), nn.ReLU(), nn.Linear(case.width, case.width), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(case.width, outputs)).to(device)

    actor = mlp(OBSERVATIONS, ACTIONS).append(nn.Tanh())
    template, target_actor = mlp(OBSERVATIONS + ACTIONS, 1), copy.deepcopy(actor).requires_grad_(False)
    critics, _ = stack_module_state([mlp(OBSERVATIONS + ACTIONS, 1) for _ in range(2)])
    target_critics = {name: x.detach().clone() for name, x in critics.items()}
    online = [*actor.parameters(), *critics.values()]
    targets = [*target_actor.parameters(), *target_critics.values()]
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(list(x), 3e-4, capturable=device != "cpu")
        for x in (actor.parameters(), critics.values())
    )
    columns = random_rows(case.rows, device=device)[:5]

    def q(params: dict, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return functional_call(template, params, torch.cat([obs, action], 1))[:, 0]

    @torch.compile
    def critic_loss() -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.randint(case.rows, (case.batch,), device=device)
        obs, action, reward, terminated, next_obs = (column[rows] for column in columns)
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
            next_action = (target_actor(next_obs) + noise).clamp(-1, 1)
            after = torch.vmap(q, (0, None, None))(target_critics, next_obs, next_action).amin(0)
        values = torch.vmap(q, (0, None, None))(critics, obs, action)
        return (values - (reward + 0.99 * ~terminated * after)).square().mean(1).sum(), obs

    @torch.compile
    def actor_loss(obs: torch.Tensor) -> torch.Tensor:
        return -q({name: x[0].detach() for name, x in critics.items()}, obs, actor(obs)).mean()

    @torch.compile
    @torch.no_grad()
    def move_targets() -> None:
        for target, source in zip(targets, online, strict=True):
            target.lerp_(source, 0.005)

    critic_step, actor_step = torch.compile(critic_optimizer.step), torch.compile(actor_optimizer.step)

    def cycle() -> None:
        for _ in range(2):
            loss, obs = critic_loss()
            critic_optimizer.zero_grad()
            loss.backward()
            critic_step()
        actor_optimizer.zero_grad()
        actor_loss(obs).backward()
        actor_step()
        move_targets()

    if device == "cpu":
        return Stepper(cycle, 2)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            cycle()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        cycle()
    # The closure keeps the tensors that the graph reads alive.
    return Stepper(lambda keep=cycle: graph.replay(), 2)
