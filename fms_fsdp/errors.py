"""The exceptions that reach users as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""


class NotBetter(Exception):
    """A comparison that did not come out in favour of the new. It is no failure, and has an exit status of its own."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known names nearest to a mistyped one, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(near)}?" if near else ""
