"""`export`: one member's greedy policy as a module or a file that needs nothing of this package."""

import contextlib
import copy
import importlib.util
import io
import logging
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optree
import torch
from gymnasium import Space
from torch import Tensor, fx, nn

from functional_rl import checkpoint, random, tree
from functional_rl._base import threefry, torch_internals
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Agent
from functional_rl.core.state import TrainState
from functional_rl.nets import ensembles
from functional_rl.run.store import folder
from functional_rl.spaces import Observations, torch_dtype, with_open_masks
from functional_rl.tree import Tree

# A tracer takes a batch for one of at least two, and cannot see code that treats a single row apart.
_TRIAL_BATCHES = (1, 1, 1, 1, 1, 1, 5, 5)


def export(
    agent: Agent, state: Tree, observation_space: Space[object], to: str | Path | None = None
) -> nn.Module:
    """Return `agent.act(state, obs)` as a CPU module of torch operators, for batches of any size.

    The module holds copies of the tensors that acting reads, and no others. A member whose weights are not
    finite is refused, and so is a policy that tracing changes.

    Args:
        agent: One member's agent, such as the `agent` that `load_run` returns.
        state: One member's state, such as `frl.tree.take(states, 3)`.
        observation_space: The space of one observation, which gives the inputs' shapes and dtypes.
        to: A new `.pt2` or `.onnx` file to write the module to. ONNX needs the `onnx` extra.

    Returns:
        A module from observations, [N, ...], to greedy actions in the environment's units. It takes no entry
        that is `critic_only`. With memory, it maps `(obs, memory)` to `(action, memory)`, and an episode
        starts from zeros.

    >>> import torch
    >>> from gymnasium.spaces import Box
    >>> observations = Box(-1, 1, (3,))
    >>> agent = frl.agents.td3(observations, Box(-2, 2, (1,)), hidden=(8,))
    >>> policy = frl.export(agent, agent.init(frl.key(0)), observations)
    >>> policy(torch.zeros(5, 3)).shape
    torch.Size([5, 1])
    """
    if to is not None:
        check_destination(to := Path(to).expanduser())
    if isinstance(state, TrainState) and state.key.ndim > 1:
        raise InputError("this is a population's state; export one member, as in frl.tree.take(state, 0)")
    given = example(agent, state, observation_space)
    if "memory" in given and given["memory"].any():
        raise InputError(
            "an exported policy starts each episode from zeros, but this agent's init_memory gives other "
            "values; return zeros there, and add the first memory in act"
        )
    acting = _Acting(agent, state, observation_space)
    program = _traced(acting, given)
    _check_finite(program, acting, agent)
    policy = _standalone(program, given)
    _check_faithful(policy, acting, Observations(observation_space).without(agent.critic_only), given)
    if to is not None:
        encode = _onnx if to.suffix.lower() == ".onnx" else _pt2
        with _without_torch_notices():
            content = encode(_program(policy, given), given)
        check_destination(to)  # Tracing takes seconds, in which another export may have taken the name.
        checkpoint.write_atomically(to, content)
    return policy


def check_destination(path: Path) -> None:
    """Refuse a file that could not be written, or would replace another."""
    folder.check_new_file(path, (".pt2", ".onnx"))
    if path.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("writing ONNX needs the onnx extra: pip install onnx onnxscript")


def _blank(space: Space[object]) -> Tree:
    """A batch of two observations: a tracer takes a size of 1 for a constant."""
    return Observations(space).map(lambda leaf: torch.ones(2, *leaf.shape, dtype=torch_dtype(leaf)))


def example(agent: Agent, state: Tree, space: Space[object]) -> dict[str, Tree]:
    """The exported policy's arguments, by name."""
    given = {"obs": _blank(Observations(space).without(agent.critic_only).space)}
    return given | ({"memory": agent.init_memory(state, _blank(space)).cpu()} if agent.init_memory else {})


def named_inputs(given: dict[str, Tree]) -> dict[str, Tensor]:
    """The leaves as ONNX names them: `obs`, or `obs.position` and `obs.0` in a Dict or Tuple."""
    return {_name(path): leaf for path, leaf in _in_torch_order(given, ())}


def _name(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path))


def _in_torch_order(obs: Tree, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Tensor]]:
    """torch numbers a program's inputs in a dict's own order, where optree would sort the keys."""
    if isinstance(obs, Tensor):
        yield path, obs
    else:
        for step, part in obs.items() if isinstance(obs, dict) else enumerate(obs):
            yield from _in_torch_order(part, (*path, step))


class _Acting(nn.Module):
    """`act` on flat arguments, with every tensor of the state as a buffer."""

    def __init__(self, agent: Agent, state: Tree, space: Any) -> None:
        super().__init__()
        self._act, self._unseen = agent.act, {name: Observations(space[name]) for name in agent.critic_only}
        self._trees = optree.tree_structure(state), optree.tree_structure(example(agent, state, space))  # type: ignore[arg-type]
        self.paths: dict[str, str] = {}  # Of each buffer, in the state.
        for path, leaf in tree.named_leaves(state).items():
            name = "state_" + re.sub(r"\W", "_", path, flags=re.ASCII)
            while hasattr(self, name):
                name += "_"
            self.paths[name] = path
            # A copy, because a member's row is a view that would bring the whole population with it.
            self.register_buffer(name, leaf.detach().to("cpu", copy=True).contiguous())

    def forward(self, leaves: list[Tensor]) -> Tree:
        given: Tree = self._trees[1].unflatten(leaves)
        obs, rows = given.pop("obs"), leaves[0].shape[0]
        for name, unseen in self._unseen.items():
            obs[name] = unseen.map(lambda x: torch.zeros(rows, *x.shape, dtype=torch_dtype(x)))
        return self._act(self._trees[0].unflatten(self.buffers()), obs, **given)


def _export(module: nn.Module, *given: Tree) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    return torch.export.export(module, given, dynamic_shapes=tree.map(lambda _: {0: batch}, given))


def _traced(acting: _Acting, given: dict[str, Tree]) -> torch.export.ExportedProgram:
    # A plain call first, so that a state or space that does not fit gets the agent's own message.
    acting(tree.leaves(given))
    try:
        with _looping_over_members(), _drawing_in_tensor_ops():
            program = _export(acting, tree.leaves(given))
    except RuntimeError as error:
        raise InputError(
            "the policy cannot be traced for a free batch size. A network must use x.shape[0], not len(x), "
            f"and must not read a tensor's values in Python. torch says: {str(error).strip()[:400]}"
        ) from error
    with _without_torch_notices():
        # This turns in-place writes into values, so that what is unused can be told by the graph alone.
        functional: torch.export.ExportedProgram = program.run_decompositions({})
    return functional


def _check_finite(program: torch.export.ExportedProgram, acting: _Acting, agent: Agent) -> None:
    """Refuse NaN in what acting reads, and infinity that a new state lacks: a mask may hold it by design."""
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    tensors: dict[str | None, Tree] = {**program.state_dict, **program.constants}
    for spec in program.graph_signature.input_specs:
        if spec.target is None or spec.arg.name not in used or tensors[spec.target].isfinite().all():
            continue
        tensor, path = tensors[spec.target], acting.paths.get(spec.target)
        if tensor.isnan().any():
            raise InputError(f"this member has diverged: {path or 'a constant of its policy'} holds NaN")
        if path and not path.startswith("settings/"):
            first = tree.named_leaves(agent.init(random.key(0)) if callable(agent.init) else {}).get(path)
            if first is None or first.shape != tensor.shape or (tensor != first.cpu())[tensor.isinf()].any():
                raise InputError(f"this member has diverged: {path} holds an infinite number")


def _check_faithful(policy: nn.Module, acting: _Acting, seen: Observations, given: dict[str, Tree]) -> None:
    """A trace keeps one path through the code, and whatever Python or NumPy worked out on the way."""
    differing = 0
    for seed, rows in enumerate(_TRIAL_BATCHES):
        trial = tree.map(lambda x, rows=rows: x[:1].repeat_interleave(rows, 0), given)
        # A mask that is drawn at random might allow nothing.
        trial["obs"] = with_open_masks(_drawn(seen, rows, seed), torch.ones(rows, dtype=torch.bool))
        results = []
        for act, arguments in ((acting, [tree.leaves(trial)]), (policy, [trial[name] for name in given])):
            with torch.random.fork_rng([]), torch.no_grad():  # Both get the same draws from torch.
                results.append(tree.leaves(act(*tree.map(torch.clone, arguments))))
        differing += not all(
            x.shape == y.shape and torch.allclose(x.double(), y.double(), 1e-3, 1e-3, equal_nan=True)
            for x, y in zip(*results, strict=True)
        )
    # Rounding may tip one tie between discrete actions.
    if differing > 1:
        raise InputError(
            "the traced policy acts otherwise than the agent. act must treat a batch of one like any other, "
            "keep nothing between calls, and draw nothing from NumPy's or Python's generator"
        )


def _drawn(seen: Observations, rows: int, seed: int) -> Tree:
    def draw(leaf: Space[object]) -> Tensor:
        own = copy.deepcopy(leaf)  # Drawing moves a space's generator.
        own.seed(seed)
        return torch.tensor(np.array([own.sample() for _ in range(rows)]), dtype=torch_dtype(leaf))

    return seen.map(draw)


def _looping_over_members() -> contextlib.AbstractContextManager[object]:
    """vmap's rule for a convolution would fix the batch size, so an ensemble is traced member by member."""
    over_members = ensembles.over_members
    return mock.patch.object(ensembles, "over_members", lambda fn, sequential: over_members(fn, True))


@contextlib.contextmanager
def _drawing_in_tensor_ops() -> Iterator[None]:
    """The package's own operator would be missing where the policy is loaded, and takes a fixed size."""
    with (
        mock.patch.object(random, "threefry", threefry.in_tensor_ops),
        mock.patch.object(random, "SMALL_BYTES", math.inf),  # Checking a draw's size would bound the batch.
    ):
        yield


@contextlib.contextmanager
def _without_torch_notices() -> Iterator[None]:
    """Hide what torch says about its own internals, which no user can act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")
        warnings.filterwarnings("ignore", ".*The axis name: .* will not be used")
        logger = logging.getLogger("torch.onnx._internal.exporter._registration")
        with mock.patch.object(logger, "disabled", True):  # It lists torchvision's operators.
            yield


def _standalone(program: torch.export.ExportedProgram, given: dict[str, Tree]) -> fx.GraphModule:
    """The program's graph as an ordinary module, without what the action does not depend on."""
    torch_internals.drop_dtype_checks(program.graph_module)
    root, graph = nn.Module(), fx.Graph()
    inputs = iter(_inputs(graph, given))
    tensors: dict[str | None, Tree] = {**program.state_dict, **program.constants}
    sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    nodes = {}
    for node in program.graph.find_nodes(op="placeholder"):
        if sources[node.name] is None:
            nodes[node] = next(inputs)
        elif node.users:
            name = node.name.removeprefix("b_state_").replace("c_lifted_tensor", "constant")
            name = name if name.isidentifier() and not hasattr(root, name) else node.name
            root.register_buffer(name, tensors[sources[node.name]].detach().clone())
            nodes[node] = graph.get_attr(name)
    for node in program.graph.nodes:
        if node.op == "get_attr":  # The branches of a torch.cond.
            root.add_module(node.target, program.graph_module.get_submodule(node.target))
        if node.op not in ("placeholder", "output"):
            nodes[node] = graph.node_copy(node, nodes.__getitem__)
            nodes[node].meta = {}
    results = [nodes[x] for x in program.graph.output_node().args[0][-len(given) :]]  # type: ignore[index, union-attr]
    graph.output(tuple(results) if "memory" in given else results[0])
    return fx.GraphModule(root, graph, "Policy").eval()


def _inputs(graph: fx.Graph, given: dict[str, Tree]) -> list[fx.Node]:
    """Nodes that take each leaf out of the arguments, check its shape and cast it."""
    arguments, nodes = {name: fx.Proxy(graph.placeholder(name)) for name in given}, []
    for path, leaf in zip(optree.tree_paths(given), tree.leaves(given), strict=True):  # type: ignore[arg-type]
        x: Tree = arguments
        for step in path:
            x = x[step]
        shape = tuple(leaf.shape[1:])
        wanted = ", ".join(map(str, ("N", *shape)))
        torch_internals.graph_assert(
            (x.ndim == leaf.ndim) & (x.shape[1:] == shape), f"{_name(path)} must have shape [{wanted}]"
        )
        nodes.append(x.to(leaf.dtype).node)
    return nodes


def _program(policy: nn.Module, given: dict[str, Tree]) -> torch.export.ExportedProgram:
    program = _export(policy, *given.values())
    torch_internals.drop_dtype_checks(program.graph_module)
    return program


def _pt2(program: torch.export.ExportedProgram, given: dict[str, Tree]) -> bytes:
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def _onnx(program: torch.export.ExportedProgram, given: dict[str, Tree]) -> bytes:
    outputs = ["action", "next_memory"][: len(given)]
    converted: Any = torch.onnx.export(
        program, input_names=list(named_inputs(given)), output_names=outputs, verbose=False
    )
    converted.rename_axes({converted.model.graph.inputs[0].shape[0].value: "batch"})
    content: bytes = converted.model_proto.SerializeToString()
    return content
