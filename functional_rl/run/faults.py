"""Says which member's environment failed, and what is left of the run."""

import traceback
from collections.abc import Sequence

from functional_rl._base.errors import SUMMARY, InputError
from functional_rl.envs import Environments
from functional_rl.envs.host.environments import POSITION
from functional_rl.envs.host.groups import PlainGroup
from functional_rl.envs.host.workers import PLACE
from functional_rl.run.members import Member, counted


def name_failed_member(
    error: Exception, envs: Environments, members: Sequence[Member], when: str, outlook: str
) -> None:
    """Note it on the error, which keeps its class and traceback. The command prints only the note."""
    group = envs._waiting_for
    assert group is not None
    is_exact = isinstance(group, PlainGroup) or hasattr(error, PLACE)
    suspects = [group.at] if is_exact else group.span
    suspects = [getattr(error, POSITION)] if hasattr(error, POSITION) else suspects
    owners = {members[index // envs.shape[1]].number for index in suspects}
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = getattr(error, PLACE, f"{last.filename}, line {last.lineno}")
    cause = f"{type(error).__name__}: {error!s:.500} ({place})"
    cause = str(error) if isinstance(error, InputError | ChildProcessError) else cause
    note = f"the environment of {counted('member', owners)} failed {when}: {cause}\n{outlook}"
    error.add_note(note)
    vars(error)[SUMMARY] = note
