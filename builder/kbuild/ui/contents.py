"""Renders the reports of `inspect` and `diff`."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from kbuild.model.binaries import LibrarySummary
from kbuild.model.forms import format_size
from kbuild.model.kernels import Kernel
from kbuild.model.versions import numbers
from kbuild.ui.console import field, line, table, text

if TYPE_CHECKING:
    from kbuild.checks.diff import DiffReport
    from kbuild.commands.inspect import InspectReport
    from kbuild.wheel.inspection import Inspection

_MAX_ROWS = 60
_CROWDED_KINDS = ("file", "kernel")


def show_inspect(console: Console, report: "InspectReport") -> None:
    for index, wheel in enumerate(report.wheels):
        if index:
            console.print()
        line(console, (wheel.file, "bold underline"))
        _show_overview(console, wheel)
        for problem in wheel.problems:
            line(console, ("  problem   ", "bold red"), problem)
        for library in sorted(wheel.libraries, key=lambda library: -library.size)[:_MAX_ROWS]:
            _show_library(console, library)
        _show_omitted(console, len(wheel.libraries))
        if total := sum(wheel.code_sizes.values()):
            console.print()
            rows = [(target, format_size(size), f"{size / total:.0%}") for target, size in wheel.code_sizes.items()]
            table(console, ["GPU code", "unpacked", "share"], rows, right=["unpacked", "share"])
        if wheel.kernels is not None:
            _show_kernels(console, wheel.kernels)


def _show_kernels(console: Console, kernels: Sequence[Kernel]) -> None:
    by_source: dict[str, list[tuple[object, ...]]] = {}
    for kernel in sorted(kernels, key=lambda kernel: (kernel.origin, kernel.short_name, numbers(kernel.arch))):
        if used := kernel.resources:
            amounts = "not recorded" if used.spills is None else f"{used.spill_stores} / {used.spill_loads}"
            spills = text(amounts, "bold yellow" if used.spills else "")
            measures = (used.registers, used.stack, spills, used.shared_memory, kernel.occupancy)
            by_source.setdefault(kernel.origin, []).append((kernel.short_name, f"sm_{kernel.arch}", *measures))
    headings = ["registers", "stack bytes", "spill stores / loads", "shared bytes", "warps"]
    for source, rows in by_source.items():
        console.print()
        table(console, [source, "for", *headings], rows, right=headings)
    if not by_source:
        console.print()
        line(console, "It holds no kernel that was compiled for an NVIDIA GPU.")


def _show_overview(console: Console, wheel: "Inspection") -> None:
    show = functools.partial(field, console, width=10)
    unpacked = f", {format_size(wheel.unpacked_size)} unpacked in {wheel.files} files" if wheel.readable else ""
    show("sha256", wheel.sha256)
    show("size", format_size(wheel.size) + unpacked)
    show("tags", ", ".join(wheel.tags))
    if metadata := wheel.metadata:
        show("package", f"{metadata.name} {metadata.version}")
        show("python", metadata.requires_python)
        show("requires", ", ".join(requirement for requirement in metadata.requires if "extra ==" not in requirement))
    if wheel.build:
        show("sources", wheel.build.source_digest)


def _show_library(console: Console, library: LibrarySummary) -> None:
    show = functools.partial(field, console, width=10)
    console.print()
    line(console, (library.member, "bold"), f"  {format_size(library.size)}, {library.machine}")
    if library.unreadable:
        show("GPU code", "unknown")
    elif library.code_sizes:
        images = [image for fatbin in library.fatbins for image in fatbin.images]
        notes = ["1 fatbin" if len(library.fatbins) == 1 else f"{len(library.fatbins)} fatbins"]
        notes += sorted({f"PTX {image.version}" for image in images if image.kind == "ptx"})
        notes += sorted({image.compression for image in images} - {"none"})
        if any(image.debug for image in images):
            notes.append("debug")
        show("GPU code", f"{', '.join(library.code_sizes)} ({', '.join(notes)})")
    show("versions", ", ".join(f"{kind} {version}" for kind, version in library.symbol_versions.items()))
    show("needs", ", ".join(library.needed))
    show("searches", ", ".join(library.search_paths))


def _show_omitted(console: Console, count: int) -> None:
    if count > _MAX_ROWS:
        line(console, (f"and {count - _MAX_ROWS} more, which --json lists", "dim"))


def show_diff(console: Console, report: "DiffReport") -> None:
    line(console, ("old  ", "dim"), report.old.file)
    line(console, ("new  ", "dim"), report.new.file)
    # Thousands of files or kernels may change, and they must not crowd out the rest.
    counts: Counter[str] = Counter()
    rows = []
    for change in report.changes:
        counts[change.kind] += 1
        if counts[change.kind] <= _MAX_ROWS or change.kind not in _CROWDED_KINDS:
            style = "bold red" if change.loss else "bold yellow"
            what = text(change.change, style if change.regression else "")
            rows.append((what, change.kind, change.name, change.old or "", change.new or ""))
    if rows:
        console.print()
        table(console, ["change", "kind", "what", "old", "new"], rows)
        for kind in _CROWDED_KINDS:
            _show_omitted(console, counts[kind])
    for why in report.unknown:
        line(console, ("unknown: ", "yellow"), why)
    losses = sum(change.loss for change in report.changes)
    worse = sum(change.kind == "kernel" and change.regression is not None for change in report.changes)
    if worse:
        line(console, (f"{worse} of these changes leave a kernel worse off, or remove it", "bold yellow"))
    if losses:
        line(console, (f"{losses} of these changes can break what worked with the old wheel", "bold red"))
    elif not report.unknown and not worse:
        line(console, ("the same bytes" if report.old.sha256 == report.new.sha256 else "nothing was lost", "green"))
