"""Shows progress on stderr, as live bars on a terminal and as plain lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console

from kbuild.model.events import Event, Notice, Progress
from kbuild.model.forms import format_size
from kbuild.ui import actions
from kbuild.ui.console import console_on, line, print_json, printable

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_DOWNLOAD_LINES = 5

Report = TypeVar("Report")


def report(
    function: Callable[..., Report],
    request: Mapping[str, Any],
    show: Callable[[Console, Report], None],
    as_json: bool,
    *,
    quiet: bool = False,
) -> Report:
    """Call a command's function while showing its progress, and then print its report."""
    # Ray, for one, prints to stdout, which must hold the report alone.
    with Display(quiet) as display, contextlib.redirect_stdout(sys.stderr):
        result = function(**request, notify=display)
    if as_json:
        print_json(result)
    show(console_on(sys.stderr if as_json else sys.stdout), result)
    return result


class Display:
    """A listener that shows events. With `quiet`, progress appears only on a terminal."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = console_on(sys.stderr)
        self._quiet = quiet
        self._lock = threading.Lock()
        self._bars: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._logged: dict[str, dict[str, float]] = {}  # For each task, this says when each status was printed.
        self._fold = contextlib.ExitStack()
        self._is_folded = False
        self._warnings_to_repeat: list[Notice] = []

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        self._fold.close()
        self._is_folded = False
        for notice in self._warnings_to_repeat:
            self._show_notice(notice)
        self._warnings_to_repeat.clear()

    def _show_notice(self, notice: Notice) -> None:
        line(self._console, ("warning: " if notice.warning else "", "bold yellow"), notice.text)

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Notice):
                self._show_notice(event)
                if self._is_folded and event.warning:  # Nobody opens the fold of a job that passed.
                    self._warnings_to_repeat.append(event)
            elif self._console.is_interactive:
                self._draw(event)
            elif not self._quiet:
                if not self._is_folded and actions.folds():
                    self._is_folded = True
                    self._fold.enter_context(actions.folded("kbuild's progress"))
                self._log(event)

    def _log(self, event: Progress) -> None:
        logged = self._logged.setdefault(event.task, {})
        is_new = event.status not in logged
        due = (
            not is_new
            and event.unit == "bytes"
            and time.monotonic() - logged[event.status] > _SECONDS_BETWEEN_DOWNLOAD_LINES
        )
        if event.status and (is_new or due):
            logged[event.status] = time.monotonic()
            line(self._console, " ".join(filter(None, (f"{event.task}:", event.status, _amount(event)))))

    def _draw(self, event: Progress) -> None:
        bars = self._bars = self._bars or _start_bars(self._console)
        if event.task not in self._tasks:
            self._tasks[event.task] = bars.add_task(printable(event.task), total=None, status="", amount="")
        if event.finished:
            bars.remove_task(self._tasks.pop(event.task))
            self._log(event)
        else:
            shown: dict[str, Any] = {"status": printable(event.status), "amount": _amount(event)}
            done = event.done if event.total else None
            bars.update(self._tasks[event.task], completed=done, total=event.total, **shown)


def _amount(event: Progress) -> str:
    if not event.total:
        return ""
    if event.unit == "bytes":
        return f"{format_size(event.done)} of {format_size(event.total)}"
    return f"[{event.done}/{event.total}]"


def _start_bars(console: Console) -> "rich.progress.Progress":
    from rich import progress

    bars = progress.Progress(
        progress.SpinnerColumn(finished_text="·"),
        progress.TextColumn("{task.description}", style="bold", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[amount]}", markup=False),
        progress.TextColumn("{task.fields[status]}", style="dim", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    return bars
