"""Renders what compilers said, in the form that editors and terminals turn into links."""

import os
import sys
from collections.abc import Sequence

from kbuild.model.diagnostics import Diagnostic, without_repeats
from kbuild.ui.console import block, console_on, line

_MOST_SHOWN = 50
_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def near(path: str) -> str:
    """Return the path relative to the working directory, if that is shorter."""
    return min(path, os.path.relpath(path), key=len)


def show_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    console = console_on(sys.stderr)
    distinct = without_repeats(list(diagnostics))
    left_out = [found for found in distinct if found.severity == "warning"][_MOST_SHOWN:]
    for found in distinct:
        if found not in left_out:
            place = near(found.file) + (f":{found.line}" if found.line else "")
            line(console, (f"{place}: ", "bold"), (f"{found.severity}: ", _STYLES[found.severity]), found.message)
            block(console, found.context)
    if left_out:
        line(console, f"There are {len(left_out)} more warnings, which --json lists.")
