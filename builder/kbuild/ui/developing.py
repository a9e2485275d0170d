"""Renders the report of `develop`."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rich.console import Console

from kbuild.errors import KbuildError
from kbuild.model.events import Event
from kbuild.ui.console import console_on, field, line, print_json
from kbuild.ui.diagnostics import show_diagnostics
from kbuild.ui.errors import show_error
from kbuild.ui.progress import Display

if TYPE_CHECKING:
    from kbuild.developing.state import DevelopReport


def watch(develop: Callable[..., object], request: Mapping[str, Any], as_json: bool) -> None:
    """Each build gets a progress display of its own, and with `as_json` a document of its own."""
    display = Display()

    def notify(event: Event) -> None:
        display(event)

    def show(result: "DevelopReport | KbuildError") -> bool:
        nonlocal display
        display.close()
        display = Display()
        if isinstance(result, KbuildError):
            show_error(result, as_json=as_json, trace=None)
        else:
            if as_json:
                print_json(result)
            show_develop(console_on(sys.stderr if as_json else sys.stdout), result)
        line(console_on(sys.stderr), ("watching for changes. Ctrl-C ends this", "dim"))
        return True

    try:
        develop(**request, watch=show, notify=notify)
    finally:
        display.close()


def show_develop(console: Console, report: "DevelopReport") -> None:
    show_diagnostics(report.diagnostics)
    status = "installed " if report.changed else "up to date "
    line(console, (status, "green"), (f"{report.name} {report.version}", "bold"), f", editable, for {report.python}")
    field(console, "compiled", ", ".join(report.compiled))
