"""Renders the reports of `build`, `compile`, `reproduce` and `export`."""

import sys
from typing import TYPE_CHECKING

from rich.console import Console

from kbuild.model.forms import format_size
from kbuild.model.kernels import short_name
from kbuild.ui import actions
from kbuild.ui.console import block, console_on, field, line, table, text
from kbuild.ui.diagnostics import near, show_diagnostics
from kbuild.ui.errors import explain
from kbuild.ui.findings import STYLES, show_findings
from kbuild.ui.timing import show_timing

if TYPE_CHECKING:
    from kbuild.commands.compile import CompileReport
    from kbuild.compiling.report import BuildReport, CellResult
    from kbuild.compiling.reproduce import ReproduceReport
    from kbuild.exporting.kernels import ExportReport


def show_failures(cells: "tuple[CellResult, ...]") -> None:
    console = console_on(sys.stderr)
    shown = set()
    for cell in cells:
        # A mistake in a source, or a missing runner, fails every cell in the same way, so it is shown once.
        if cell.error and (cell.error, cell.findings) not in shown:
            shown.add((cell.error, cell.findings))
            show_findings(console, cell.findings)
            explain(console, cell.error.message, cell.error.where or cell.id, cell.error.fix, cell.error.output)
            if cell.log:
                field(console, "log", near(cell.log), width=5)


def show_build(console: Console, report: "BuildReport") -> None:
    show_diagnostics([diagnostic for cell in report.cells for diagnostic in cell.diagnostics])
    show_failures(report.cells)
    show_timing(console, report, report.trace and near(report.trace))
    summary = []
    for cell in report.cells:
        status = (f"{cell.status:7}", STYLES[cell.status])
        if cell.path and cell.size:
            show_findings(console, cell.findings)
            details = f"  {format_size(cell.size)}, {cell.seconds:.1f} s, {cell.runner}"
            if cell.node:
                details += f" on {cell.node}"
            elif cell.cache == "shared":
                details += ", from the shared cache"
            line(console, status, (near(cell.path), "bold"), details)
        elif len(report.cells) > 1:
            line(console, status, cell.id)
        result = cell.error.message if cell.error else cell.status
        summary.append((cell.id, result, f"{cell.seconds:.0f} s", cell.sha256 or ""))
    if report.installed:
        line(console, ("installed ", "green"), f"for {report.installed}")
    actions.summarise("kbuild build", ["cell", "result", "time", "sha256"], summary)


def show_compile(console: Console, report: "CompileReport") -> None:
    show_diagnostics([diagnostic for unit in report.units for diagnostic in unit.diagnostics])
    for unit in report.units:
        if unit.sass:
            line(console, (f"{unit.name} for sm_{unit.arch}", "bold"))
            block(console, unit.sass)
    rows = []
    for unit in report.units:
        for kernel in unit.kernels:
            name = short_name(kernel.name) if unit.name.endswith((".cu", ".cuh")) else f"{unit.name} {kernel.name}"
            spills = text(f"{kernel.spill_stores} / {kernel.spill_loads}", "bold yellow" if kernel.spill_stores else "")
            rows.append((name, f"sm_{unit.arch}", kernel.registers, kernel.shared_memory, kernel.stack, spills))
    if rows:
        measures = ["registers", "shared bytes", "stack bytes", "spill stores / loads"]
        table(console, ["kernel", "for", *measures], rows, right=measures)
        console.print()
    for unit in report.units:
        done = "cached   " if unit.cached else "compiled "
        status = (done, "green") if unit.ok else ("failed   ", "bold red")
        line(console, status, f"{unit.name} for sm_{unit.arch}, {unit.seconds:.2f} s")
        for path in unit.written:
            field(console, "wrote", path, width=7)


def show_reproduce(console: Console, report: "ReproduceReport") -> None:
    show_failures((report.build,))
    failure = "different " if report.actual else "not rebuilt "
    verdict = ("identical ", "green") if report.identical else (failure, "bold red")
    line(console, verdict, (report.file, "bold"), f", from {report.sources}")
    field(console, "sha256", report.expected)
    if report.identical:
        return
    field(console, "rebuilt", report.actual)
    for difference in report.inputs or ["none differs"]:
        field(console, "input", difference)
    for member in report.members:
        change = "differs" if member.change == "differs" else f"is {member.change}"
        sections = f" in {', '.join(member.sections)}" if member.sections else ""
        field(console, "member", f"{member.member} {change}{sections}")


def show_export(console: Console, report: "ExportReport") -> None:
    for variant in report.variants:
        line(console, ("exported ", "green"), (near(variant.path), "bold"), f"  for {', '.join(variant.archs)}")
    line(console, ("load with ", "dim"), f"kernels.get_local_kernel(Path({report.folder!r}))")
