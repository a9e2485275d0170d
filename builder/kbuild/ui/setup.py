"""Renders the reports of the commands that set up a project or a machine."""

import itertools
import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

from rich.console import Console

from kbuild.model.forms import format_size
from kbuild.ui.console import line, table
from kbuild.ui.findings import STYLES

if TYPE_CHECKING:
    from kbuild.commands.lock import LockReport
    from kbuild.commands.plan import Plan
    from kbuild.commands.record import RecordReport
    from kbuild.compiling.image import ImageReport
    from kbuild.diagnosing.doctor import DoctorReport
    from kbuild.scaffold.write import InitReport
    from kbuild.system.cache_usage import CacheReport


def show_init(console: Console, report: "InitReport") -> None:
    if report.kind:
        line(console, ("found ", "green"), f"{report.name}, which is built by {report.kind}. Assumed:")
        for assumption in report.assumed:
            line(console, f"  - {assumption}")
        line(console, ("wrote ", "green"), f"{' and '.join(report.files)}, and changed no other file. Next:")
    elif report.files == report.pipeline:
        line(console, ("wrote ", "green"), f"{' and '.join(report.files)}. Next:")
    else:
        line(console, ("wrote ", "green"), f"{report.name}, {len(report.files)} files. Next:")
    line(console, f"  cd {shlex.quote(report.folder)} && kbuild build --sm 90")
    for task in report.to_do:
        line(console, f"  For the pipeline, {task}.")


def show_lock(console: Console, report: "LockReport") -> None:
    for entry, changes in itertools.groupby(report.changes, lambda change: change.entry):
        line(console, (entry, "bold"))
        for change in changes:
            if change.old and change.new:
                line(console, ("  changed ", "yellow"), f"{change.package} {change.old} -> {change.new}")
            else:
                word = ("  added   ", "green") if change.new else ("  removed ", "red")
                line(console, word, f"{change.package} {change.new or change.old}")
    for source in report.sources:
        for text in source.lines:
            line(console, ("source ", "green"), text)
    status = "wrote " if report.changed else "up to date "
    line(console, (status, "green"), f"{report.file}: {report.packages} packages")


def show_record(console: Console, report: "RecordReport") -> None:
    for factory, reason in report.left_out.items():
        line(console, ("left out ", "yellow"), f"{factory}: {reason}")
    status = "wrote " if report.added else "up to date "
    line(console, (status, "green"), f"{report.file}: {len(report.added)} of the run's {report.calls} calls were new")
    if report.exit_code:
        line(console, ("failed ", "red"), f"the command exited with {report.exit_code}, so calls may be missing")


def show_plan(console: Console, report: "Plan") -> None:
    rows = [(cell.id, ", ".join(cell.archs), cell.torch or "none", cell.wheel) for cell in report.cells]
    table(console, ["cell", "compiled for", "against torch", "wheel"], rows)


def print_pipeline(document: dict[str, Any], *, as_yaml: bool) -> None:
    if as_yaml:
        import yaml

        yaml.dump(document, sys.stdout, getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, width=1 << 20)
    else:
        sys.stdout.write(json.dumps(document) + "\n")  # The output of a CI step must be one line.


def show_image(console: Console, report: "ImageReport") -> None:
    context = shlex.quote(report.context)
    line(console, ("wrote ", "green"), f"{', '.join(report.files)}. Next, with docker or podman:")
    line(console, f"  docker build --file {context}/Containerfile --tag kbuild:{report.toolchain} {context}")


def show_doctor(console: Console, report: "DoctorReport") -> None:
    for check in report.checks:
        detail = " ".join(check.detail.split())
        line(console, (f"{check.status:9}", STYLES[check.status]), (f"{check.name:16}", "bold"), detail)
        if check.fix:
            line(console, (f"{'fix':>23}  ", "dim"), check.fix)
    console.print()
    builds = "can" if report.can_build else "cannot"
    tests = "can" if report.can_test else "cannot"
    line(console, f"This machine {builds} build manylinux wheels, and {tests} test them on a GPU.")


def show_cache(console: Console, report: "CacheReport") -> None:
    for word, entries in (("pruned ", report.removed), ("in use ", report.in_use)):
        for entry in entries:
            line(console, (word, "dim"), f"{entry.kind}/{entry.name}  {format_size(entry.size)}")
    sizes: dict[str, list[int]] = {}
    for entry in report.entries:
        sizes.setdefault(entry.kind, []).append(entry.size)
    rows = [(kind, len(of_kind), format_size(sum(of_kind))) for kind, of_kind in sizes.items()]
    if rows:
        table(console, ["kind", "entries", "size"], rows, right=["entries", "size"])
    line(console, f"{format_size(report.size)} in {report.folder}")
