"""All that is known of earlier formats. Stored files stay as they are, and are upgraded in memory."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What a run did before each of these options came. Its logs must keep their meaning when it goes on.
FORMER_DEFAULTS = {"eval_max_steps": 200_000, "score_wrapped": True}
_OWN_CLIP = re.compile(r"(?<![^/])[^/]+_(?=max_grad_norm$)")


class Habits(NamedTuple):
    """How a run or a sweep of some format differs from a new one, for as long as it goes on.

    Attributes:
        stores_whole_images: Its replay has observations in its rows, and no ring of frames.
        ignores_other_names: Its data set's columns were found by their D4RL names alone.
        has_former_defaults: It may lack the options in `FORMER_DEFAULTS`, and was scored with its wrappers.
    """

    stores_whole_images: bool = False
    ignores_other_names: bool = False
    has_former_defaults: bool = False

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Habits":
        """From the content of a run.json or a sweep.json."""
        return cls(described["format"] < 2, described["format"] < 3, described["format"] < 3)


NEW = Habits()


def tensors(stored: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Tensors by path, under the paths that are `wanted` now."""
    # Up to format 2, a `Loop`'s carry had another name for its faults.
    stored = {re.sub(r"(?<=tally/)spoiled$", "first_fault_step", name): x for name, x in stored.items()}
    # A state from before learners had clips of their own was clipped by the shared one.
    shared = {name: _OWN_CLIP.sub("", name) for name in wanted if re.search(r"settings/[^/]+$", name)}
    return {name: stored[old] for name, old in shared.items() if old in stored} | stored


def member_settings(stored: Mapping[str, float], wanted: Collection[str]) -> dict[str, float]:
    """A member's settings, with the clips that `tensors` gives its state."""
    shared = {name: _OWN_CLIP.sub("", name) for name in wanted}
    return {
        **stored,
        **{name: stored[old] for name, old in shared.items() if old in stored and name not in stored},
    }


def loop_values(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot of the loop or of a `Collector`. Formats 1 and 2 had one layout for each kind of loop."""
    values = {"replay": None, "infos": 0, "has_success": False, **saved, **saved.get("collector", {})}
    values.setdefault("metrics", {"steps": 0, "sums": {}})
    listed = values.get("episodes", ())
    finished = [[len(own), sum(x for x, _ in own), sum(n for _, n in own)] for own in listed]
    return {"finished": finished, "first_fault_step": values.get("spoiled", 0), **values}


def log_values(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot of the logs. Format 1 kept no copy of them, and knew them by their sizes alone."""
    return {"copy": None, **saved}


def replay_columns(names: list[str], part: Mapping[str, Tensor]) -> list[str]:
    """The columns in a part of a replay. Format 1 put the origins last, and its parts outlast a resume."""
    others = [name for name in names if name != "origins"]
    if len(others) == len(names):
        return names
    is_first = (part["1"].dtype, part["1"].ndim) == (torch.int32, 1)
    return ["origins", *others] if is_first else [*others, "origins"]


def checksummed_forms(stored: object, given: object) -> tuple[object, object]:
    """Format 1 took the checksum of an observation as the environment gave it, and not as it is stored."""
    return stored, given


def outline_alone(described: Mapping[str, Any]) -> str:
    """Up to format 2, a run had no record of an environment's behaviour: only this, for a Python object."""
    return str(described.get("env_outline", ""))


def outlines_alone(sweep: Mapping[str, Any]) -> list[str]:
    """The same for each group of a sweep."""
    return [group["environment"] for group in next(iter(sweep.get("fingerprints", {}).values()), ())]
