"""Shows the report of `release`."""

import sys
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from kbuild.model.arch import arch_name
from kbuild.ui import actions
from kbuild.ui.builds import show_failures
from kbuild.ui.console import console_on, line, table, text
from kbuild.ui.diagnostics import near
from kbuild.ui.errors import explain
from kbuild.ui.findings import show_findings, status

if TYPE_CHECKING:
    from kbuild.releasing.report import ReleaseReport, ServedMachine


def show_release(console: Console, report: "ReleaseReport") -> None:
    from kbuild.releasing.report import table_row

    errors = console_on(sys.stderr)
    show_failures(tuple(cell.build for cell in report.cells))
    for cell in report.cells:
        if cell.error and not cell.build.error:
            show_findings(errors, cell.findings)
            explain(errors, cell.error.message, cell.id, cell.error.fix, cell.error.output)
    tests = (test for cell in report.cells for test in cell.tests if test.status != "waived")
    failures = list(dict.fromkeys(test.error for test in tests if test.error))
    for error, following in zip_longest(failures, failures[1:]):
        repeats = following and following.fix == error.fix  # A fix that several errors share is shown once.
        explain(errors, error.message, error.where, "" if repeats else error.fix, error.output)

    columns = [table_row(cell, report) for cell in report.cells]
    rows = [[text(cell.id), *map(_statuses, row.values())] for cell, row in zip(report.cells, columns, strict=True)]
    headings = ["cell", *columns[0]]
    table(console, headings, rows)
    if report.machines:
        console.print()
        table(console, ["machine", "gets", "runs", "tests"], starmap(_machine_row, report.machines.items()))
    console.print()
    for caveat in report.caveats:
        line(console, ("note    ", "yellow"), caveat)
    line(console, ("store   ", "dim"), report.destination)
    line(console, ("report  ", "dim"), near(report.page))
    if report.error:
        explain(errors, report.error.message, report.error.where, report.error.fix, report.error.output)
    else:
        release = (f"{report.name} {report.version}", "bold")
        line(console, (f"{report.outcome} ", "green"), release, (report.reservations, "yellow"))

    plain = ([column.plain for column in row] for row in rows)
    title = f"{report.name} {report.version}: {report.outcome}{report.reservations if report.ok else ''}"
    actions.summarise(title, headings, plain, report.error.message if report.error else "; ".join(report.caveats))


def _machine_row(name: str, machine: "ServedMachine") -> list[object]:
    tests = [(machine.tests, f" {arch_name(machine.arch)}")] if machine.tests and machine.arch else []
    return [name, machine.cell or "no wheel", status(machine.status), _statuses([*tests])]


def _statuses(pairs: list[tuple[str, str]]) -> Text:
    return Text(", ").join(status(name) + detail for name, detail in pairs)
