"""An error: the tool's own words first, then what happened, where, and what to do."""

import sys
import traceback

from rich.console import Console

from kbuild.errors import KbuildError
from kbuild.ui.console import block, console_on, line, print_json


def explain(console: Console, message: str, where: str = "", fix: str = "", output: str = "") -> None:
    block(console, output)
    line(console, ("error: ", "bold red"), message)
    for label, value in (("in ", where), ("fix", fix)):
        if value:
            line(console, (f"  {label}  ", "dim"), value)


def show_error(error: KbuildError, *, as_json: bool, trace: BaseException | None) -> None:
    console = console_on(sys.stderr)
    if trace:
        block(console, "".join(traceback.format_exception(trace)))
    explain(console, error.message, error.where, error.fix, error.output)
    if as_json:
        details = {
            "kind": error.kind,
            "message": error.message,
            "where": error.where,
            "fix": error.fix,
            "output": error.output,
        }
        print_json({"schema_version": 1, "error": details})
