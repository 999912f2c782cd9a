"""What a run needs of a replay. `Replay` documents each member."""

from typing import Any

from functional_rl._base.errors import InputError

# One that also has `update_priorities` is told each batch's TD errors, and one with `anneal` the progress.
# One whose `compiles` is false is sampled eagerly.
_MEMBERS = ("device", "add", "draw", "gather", "end_episodes", "snapshot", "restore")


def checked_replay(replay: Any) -> Any:
    if missing := [name for name in _MEMBERS if not hasattr(replay, name)]:
        raise InputError(
            f"the replay, a {type(replay).__name__}, lacks {', '.join(missing)}; see frl.data.Replay"
        )
    return replay
