"""Tells whether the code behind a run has changed, by what it does on fixed inputs.

A hash of the source would change with a comment or an upgrade, and miss an edit to another file.
"""

from functional_rl.run.behaviour.runs import (
    Records,
    Use,
    agree,
    check_outline,
    checked,
    continued,
    note_as_left,
    records_of,
)

__all__ = ["Records", "Use", "agree", "check_outline", "checked", "continued", "note_as_left", "records_of"]
