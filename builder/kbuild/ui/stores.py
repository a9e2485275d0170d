"""Shows the reports of the commands that use a store."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from kbuild.model.forms import format_size
from kbuild.ui.console import block, console_on, field, line, printable, table, text
from kbuild.ui.errors import explain

if TYPE_CHECKING:
    from kbuild.commands.install import InstallReport
    from kbuild.commands.sign import SignReport
    from kbuild.installing.selection import Choice, Rejection, SelectReport
    from kbuild.publishing.report import PublishReport
    from kbuild.store.check import CheckReport
    from kbuild.store.listing import StoreReport
    from kbuild.store.removal import RemovalReport

_SIGNATURES = {
    None: ("signed, key not checked", ""),
    True: ("signed by a trusted key", "green"),
    False: ("signature not trusted", "yellow"),
}
_PLANS = {"published": "would publish", "updated": "would add to", "unchanged": "would leave"}


def show_sign(console: Console, report: "SignReport") -> None:
    for path in (*report.attestations, *report.test_results):
        line(console, ("wrote ", "green"), path)


def show_publish(console: Console, report: "PublishReport") -> None:
    for wheel in report.wheels:
        line(console, (f"{_PLANS[wheel.action] if report.dry_run else wheel.action} ", "green"), (wheel.file, "bold"))
        field(console, "sha256", wheel.sha256 + (", signed" if wheel.signed else ""), width=10)
        field(console, "at", wheel.url, width=10)
        field(console, "index", wheel.index_url, width=10)
        if wheel.untested:
            line(console, ("  untested  ", "bold yellow"), ", ".join(wheel.untested))
        for failure in wheel.failures:
            line(console, ("  waived    ", "bold yellow"), f"it {failure.summary}")


def _show_rejected(machines: Sequence[str], rejected: Iterable["Rejection"]) -> None:
    """A store may hold thousands of wheels, so only the newest one is named for each set of reasons."""
    console = console_on(sys.stderr)
    files: dict[tuple[str, ...], list[str]] = {}
    for wheel in rejected:
        files.setdefault(wheel.reasons, []).append(wheel.file)
    lines = []
    for reasons, names in files.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines += [printable(names[0]) + more, f"  {printable('; '.join(reasons))}"]
    console.out("\n".join(lines))
    fix = "build and publish one for it, or change what the reasons name"
    explain(console, f"no wheel fits {', '.join(machines)}", fix=fix)


def _show_machines_without_wheel(report: "SelectReport") -> None:
    alike: dict[int, list[str]] = {}  # Machines with the same reasons share one tuple, which is too long to compare.
    for machine, rejected in report.rejected.items():
        alike.setdefault(id(rejected), []).append(machine)
    for machines in alike.values():
        _show_rejected(machines, report.rejected[machines[0]])


def _show_untested(console: Console, choice: "Choice") -> None:
    if choice.untested:
        whose = "other GPUs' code" if choice.tested_here else "this GPU's code too"
        detail = f"{', '.join(choice.untested)} ({whose}): {choice.untested_reason}"
        line(console, ("  untested  ", "bold yellow"), detail)


def _groups(report: "SelectReport") -> dict["Choice", list[str]]:
    groups: dict[Choice, list[str]] = {}
    for machine, choice in report.machines.items():
        if choice:
            groups.setdefault(choice, []).append(machine)
    return groups


def show_select(console: Console, report: "SelectReport") -> None:
    for choice, machines in _groups(report).items():
        line(console, (f"{', '.join(machines)} ", "green"), (choice.file, "bold"), f"  {choice.status}")
        signed = ", signed by a trusted key" if choice.signature_checked else ""
        field(console, "sha256", choice.sha256 + signed, width=10)
        field(console, "index", choice.index_url, width=10)
        _show_untested(console, choice)
        field(console, "unchecked", ", ".join(choice.unchecked), width=10)
    _show_machines_without_wheel(report)


def show_pins(console: Console, report: "SelectReport") -> None:
    for choice in _groups(report):
        _show_untested(console_on(sys.stderr), choice)
    for pin in report.pins:
        if pin.path:
            line(console, ("wrote ", "green"), (pin.path, "bold"), f" for {', '.join(pin.machines)}")
        else:
            block(console, pin.text.rstrip("\n"))
    _show_machines_without_wheel(report)


def show_install(console: Console, report: "InstallReport") -> None:
    if report.installed is None:
        _show_rejected(["this machine"], report.rejected)
        return
    line(console, ("installed ", "green"), (report.installed.file, "bold"), f"  {report.installed.status}")
    signed = ", signed by a trusted key" if report.signature_checked else ""
    field(console, "sha256", report.installed.sha256 + signed, width=10)
    field(console, "replaced", report.replaced, width=10)
    field(console, "imported", f"{', '.join(report.imported)} in {report.python}", width=10)
    _show_untested(console, report.installed)


def show_wheels(console: Console, report: "StoreReport") -> None:
    if not report.wheels:
        line(console, f"no such wheel in {report.store}")
        return
    rows = []
    for wheel in report.wheels:
        states = [text("tested", "green")]
        if wheel.untested:
            states = [text(f"untested {', '.join(wheel.untested)}: {wheel.untested_reason}", "yellow")]
        states = [*(text(run.summary, "bold red" if run.stands else "yellow") for run in wheel.failures), *states]
        if wheel.yanked is not None:
            states.insert(0, text(f"yanked: {wheel.yanked}", "bold red"))
        if wheel.signed:
            states.append(text(*_SIGNATURES[wheel.trusted]))
        names = [wheel.channel, wheel.name, wheel.version, wheel.variant, wheel.file.split("-")[-3]]
        rows.append([*names, format_size(wheel.size), wheel.sha256[:12], Text("; ").join(states)])
    table(console, ["channel", "name", "version", "variant", "Python", "size", "sha256", "state"], rows, right=["size"])
    if report.dry_run:
        line(console, "This was a dry run, so nothing changed.")


def show_removal(console: Console, report: "RemovalReport") -> None:
    sizes: dict[str, list[int]] = {}
    for wheel in report.removed:
        sizes.setdefault(f"{wheel.name} {wheel.version} from {wheel.channel}", []).append(wheel.size)
    for release, of_wheels in sizes.items():
        wheels = "1 wheel" if len(of_wheels) == 1 else f"{len(of_wheels)} wheels"
        action = "would delete " if report.dry_run else "deleted "
        line(console, (action, "green"), (release, "bold"), f"  {wheels}, {format_size(sum(of_wheels))}")
    total = format_size(sum(wheel.size for wheel in report.removed))
    summary = f"this would free {total}" if report.dry_run else f"{total} were freed"
    line(console, f"{summary if report.removed else 'there is nothing to delete'} in {report.store}")


def show_check(console: Console, report: "CheckReport") -> None:
    errors = console_on(sys.stderr)
    for problem in report.problems:
        explain(errors, problem.problem, problem.key, problem.fix)
    for key in report.rebuilt:
        line(console, ("rebuilt ", "green"), key)
    for key in report.unfinished:
        line(console, ("unfinished ", "yellow"), f"{key}: publish it again to finish")
    verdict = (f"{len(report.problems)} problems ", "bold red") if report.problems else ("sound ", "green")
    line(console, verdict, f"{report.store}: {report.wheels} wheels, {report.files} files hashed")
