"""Renders where a build's time went, and the report of `why`."""

from collections import defaultdict
from typing import TYPE_CHECKING

from rich.console import Console

from kbuild.model.forms import format_size
from kbuild.ui.console import field, line, table

if TYPE_CHECKING:
    from kbuild.commands.why import WhyReport
    from kbuild.compiling.report import BuildReport
    from kbuild.workspace.steps.costs import CompiledFile

_TOP_FILES = 3
_LEAST_SHARE = 0.02  # A step that took less of the time than this is not listed.


def show_timing(console: Console, report: "BuildReport", trace: str | None) -> None:
    files = [(cell.sm, file) for cell in report.cells for file in cell.files]
    if not files:
        return
    compiled = [(sm, file) for sm, file in files if not file.cached]
    _show_costliest_files(console, compiled)
    steps = [step for _, file in files for step in file.steps]
    spent = sum(step.cpu_seconds for step in steps if not step.cache)
    saved = sum(step.cpu_seconds for step in steps if step.cache)
    summary = f"{len(compiled)} of {len(files)} files, in {spent:.1f} s of CPU time"
    if saved:
        shared = sum(step.cpu_seconds for step in steps if step.cache == "shared")
        summary += f". Caches saved {saved:.1f} s, or {saved / (saved + spent):.0%}"
        summary += f", and {shared:.1f} s of that came from the shared cache" if shared else ""
    line(console, ("compiled ", "dim"), summary)
    by_program: defaultdict[str, float] = defaultdict(float)
    for step in steps:
        if not step.cache:
            by_program[step.program] += step.cpu_seconds
    if compiled and spent:
        ranked = sorted(by_program.items(), key=lambda pair: -pair[1])
        shares = [f"{name} {seconds / spent:.0%}" for name, seconds in ranked if seconds / spent >= _LEAST_SHARE]
        field(console, "steps", ", ".join(shares), width=7)
    advised = {file.source: file.advice for _, file in compiled if file.advice}
    for source in list(advised)[:_TOP_FILES]:
        field(console, "hint", f"{source}: {advised[source]}", width=7)
    if len(advised) > _TOP_FILES:
        field(console, "hint", f"The same holds for {len(advised) - _TOP_FILES} more, which --json lists", width=7)
    if trace and compiled:
        field(console, "trace", trace, width=7)


def _show_costliest_files(console: Console, compiled: "list[tuple[str, CompiledFile]]") -> None:
    slowest = sorted(compiled, key=lambda pair: -pair[1].seconds)[:_TOP_FILES]
    largest = sorted(compiled, key=lambda pair: -pair[1].object_size)[:_TOP_FILES]
    rows = []
    for sm, file in dict.fromkeys(slowest + largest):
        step = max((step for step in file.steps if not step.cache), key=lambda step: step.seconds)
        sizes = (format_size(file.peak_memory), format_size(file.object_size))
        rows.append((file.source, sm, f"{file.seconds:.1f} s", *sizes, f"{step.name}, {step.seconds:.1f} s"))
    if rows:
        measures = ["time", "peak memory", "object"]
        table(console, ["slowest and largest files", "sm", *measures, "slowest step"], rows, right=measures)
        console.print()


def show_why(console: Console, report: "WhyReport") -> None:
    for file in report.files:
        status = ("compiled ", "yellow") if file.compiled else ("cached   ", "green")
        line(console, status, (file.source, "bold"), f"  {file.cell}")
        field(console, "why", file.reason, width=7)
        if file.ran:
            field(console, "ran", ", ".join(file.ran), width=7)
            field(console, "cached", ", ".join(file.from_cache) or "no step", width=7)
    if not report.files:
        line(console, "The last build took every file from a cache.")
