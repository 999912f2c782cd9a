"""TorchRL's TD3 and REDQ losses in the usual loop, with its replay, eager or under `torch.compile`."""

import warnings

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import REDQLoss, SoftUpdate, TD3Loss

from benchmarks.contenders.ours import random_rows
from benchmarks.harness import ACTIONS, OBSERVATIONS, Case, Stepper


def _replay(case: Case) -> ReplayBuffer:
    rows = random_rows(case.rows)
    ended = rows.terminated[:, None]
    after = {"observation": rows.next_obs, "reward": rows.reward[:, None], "done": ended, "terminated": ended}
    replay = ReplayBuffer(storage=LazyTensorStorage(case.rows), batch_size=case.batch)
    replay.extend(TensorDict({"observation": rows.obs, "action": rows.action, "next": after}, [case.rows]))
    return replay


def _loss(case: Case) -> TD3Loss | REDQLoss:
    def mlp(inputs: int, outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=[case.width] * 2, activation_class=nn.ReLU)

    spec = Bounded(-1, 1, (ACTIONS,))
    critic = ValueOperator(mlp(OBSERVATIONS + ACTIONS, 1), ["observation", "action"])
    shared = {"num_qvalue_nets": case.critics, "action_spec": spec, "loss_function": "l2"}
    if case.algorithm == "td3":
        actor = nn.Sequential(mlp(OBSERVATIONS, ACTIONS), nn.Tanh())
        return TD3Loss(TensorDictModule(actor, ["observation"], ["action"]), critic, **shared)
    body = nn.Sequential(mlp(OBSERVATIONS, 2 * ACTIONS), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    return REDQLoss(policy, critic, **shared)


def stepper(case: Case, *, compiled: bool) -> Stepper:
    warnings.simplefilter("ignore")
    replay, loss, is_td3 = _replay(case), _loss(case), case.algorithm == "td3"
    targets = SoftUpdate(loss, tau=0.005)
    critic_params = list(loss.qvalue_network_params.values(True, True))
    actor_params = [*loss.actor_network_params.values(True, True), *([] if is_td3 else [loss.log_alpha])]
    critic_optimizer, actor_optimizer = (
        torch.optim.Adam(x, 3e-4, fused=True) for x in (critic_params, actor_params)
    )

    def descend(value: torch.Tensor, *optimizers: torch.optim.Optimizer) -> None:
        value.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def td3_update(batch: TensorDict, with_actor: bool) -> None:
        descend(loss.value_loss(batch)[0], critic_optimizer)
        if with_actor:
            descend(loss.actor_loss(batch)[0], actor_optimizer)
            targets.step()

    def redq_update(batch: TensorDict, with_actor: bool) -> None:
        # The loss has one forward pass for all its terms.
        terms = loss(batch)
        if with_actor:
            total = terms["loss_qvalue"] + terms["loss_actor"] + terms["loss_alpha"]
            descend(total, critic_optimizer, actor_optimizer)
        else:
            descend(terms["loss_qvalue"], critic_optimizer)
        targets.step()

    update = td3_update if is_td3 else redq_update
    update = torch.compile(update) if compiled else update

    def step() -> None:
        for index in range(1, case.delay + 1):
            update(replay.sample(), index == case.delay)

    return Stepper(step, case.delay)
