"""The records of a whole run, and their comparison."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl._base.rehearsals import rehearsing
from functional_rl._base.tracer.switches import gradients_without_dynamo
from functional_rl._migrate import outline_alone
from functional_rl.envs import Batched, pure
from functional_rl.envs.checks.checking import watching_global_generators
from functional_rl.envs.host.batched import ENVPOOL
from functional_rl.run.behaviour import agent, environment
from functional_rl.run.outline import hashed
from functional_rl.run.plan import Plan
from functional_rl.run.recipes import Recipe, is_built_in
from functional_rl.run.store.checkpoints import digest
from functional_rl.run.store.folder import Json
from functional_rl.transforms.jit import disable_jit

Records = dict[str, Json]
# To train, all code counts. To score, the policy and the task do; to act, the policy and the spaces.
Use = Literal["train", "score", "act"]
_WHOSE = {"agent": "agent", "env": "environment", "eval_env": "eval_env"}
# By the checksum of a record, the one that its run in this process ended with.
_left_by_runs: Records = {}


def records_of(plan: Plan, use: Use = "train", earlier: Mapping[str, Json] = {}) -> Records:
    """One for each part of the run. A built-in recipe has none, since its name and arguments say all."""
    found, recipe = {}, plan.sources["recipe"]
    if not recipe or not is_built_in(recipe["algorithm"]) or "agent" in earlier:
        with _repeatably():
            found["agent"] = agent.record(*plan.bare, earlier.get("agent", {}), learning=use == "train")
    scored = "eval_env" if plan.options.eval_env else "env"
    for part, source, name in (
        ("env", plan.env, plan.sources["env"]),
        ("eval_env", plan.eval_env, plan.options.eval_env),
    ):
        if source is None or (part == "eval_env" and scored == "env"):
            continue
        outline = plan.outlines[part]
        is_known = isinstance(name, str) and (
            name in pure.ENVS or name.startswith(ENVPOOL) or outline.is_stock
        )
        is_played = use == "train" or (use == "score" and part == scored)
        is_alone = isinstance(source, Batched) and not source.evaluates
        with _repeatably():
            plays = is_played and not is_known and not is_alone
            found[part] = environment.record(source, plan.spaces, outline, plays=plays)
    return found


def checked(plan: Plan, stored: Json, use: Use, out: object, *, allow_changes: bool) -> Records:
    """Refuse a plan whose code is not that of the stored run, and return the records to go on with."""
    earlier = dict(stored.get("behaviour", {}))
    recipe = stored["recipe"]
    if recipe and not plan.sources["recipe"] and is_built_in(recipe["algorithm"]):
        with _repeatably():
            built = Recipe(**recipe).build(*plan.agent_spaces)
            earlier["agent"] = agent.record(built, plan.agent_spaces[0], {}, learning=use == "train")
    now = records_of(plan, use, earlier)
    if "env" not in earlier and "env" in now and use != "act" and not allow_changes:
        check_outline(hashed(outline_alone(stored)), plan.outlines["env"].text, out)
    scored = "eval_env" if plan.options.eval_env else "env"
    played = {"train": ("env", "eval_env"), "score": (scored,), "act": ()}[use]
    return continued(earlier, now, out, allow_changes=allow_changes, learning=use == "train", played=played)


def note_as_left(plan: Plan, records: Records) -> None:
    """A run's callback may change what its code reads, as for a curriculum. That is no edit to the code."""
    for part, record in records_of(plan, "train", records).items():
        if part in records:
            _left_by_runs[digest(records[part])] = record


def check_outline(was: str, now: str, out: object) -> None:
    if was and was != now:
        raise _refusal(out, f"its environment was {was}, and is now {now}")


def continued(
    earlier: Mapping[str, Json],
    now: Records,
    out: object,
    *,
    allow_changes: bool,
    learning: bool = True,
    played: tuple[str, ...] = ("env", "eval_env"),
) -> Records:
    """The earlier records, but for those that have changed. These keep a hash of what they `follow`."""
    found = {**now, **earlier}
    for part in [part for part in now if part in earlier]:
        try:
            how = _difference(earlier[part], now[part], learning, part in played)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the behaviour in {out} is damaged: {error!r}") from None
        left = _left_by_runs.get(digest(earlier[part]))
        if how and left and not _difference(left, now[part], learning, part in played):
            continue
        if how and not allow_changes:
            raise _refusal(out, f"on fixed inputs, its {_WHOSE[part]} now {how}")
        if how:
            found[part] = {**now[part], "follows": digest(earlier[part])[:8]}
    return found


def agree(one: Json, other: Json) -> bool:
    """Whether two runs' records of one part stand for the same code, from their first step to their last."""
    if one.get("follows") != other.get("follows"):
        return False
    return not _difference(one, other, True, True) and not _difference(other, one, True, True)


def _difference(old: Json, new: Json, learning: bool, playing: bool) -> str | None:
    if "spaces" in old:
        return environment.difference(old, new, playing=playing)
    return agent.difference(old, new, learning=learning)


def _refusal(out: object, cause: str) -> InputError:
    return InputError(
        f"the code behind {out} has changed: {cause}. Put it back as it was or, if you mean the change, add "
        "--allow-changes, or allow_changes=True"
    )


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """The global generators are seeded. The run gives its own warnings."""
    with (
        watching_global_generators(),
        disable_jit(),
        rehearsing(),
        gradients_without_dynamo(),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        yield
