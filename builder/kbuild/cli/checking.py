"""The commands that examine, test and convert finished wheels."""

from pathlib import Path
from typing import Any

import click

import kbuild
from kbuild import ui
from kbuild.cli import options
from kbuild.cli.exits import BY_VERDICT, exit_code, outcome, worst
from kbuild.cli.options import option
from kbuild.errors import NothingToCompareError

group = click.Group()


@group.command()
@click.argument("wheels", nargs=-1, required=True, metavar="TARGET...")
@option("--fleet FILE", "Check the machines in this file, or `local` for this one.", envvar="KBUILD_FLEET")
@option("--torch PATH", "Resolve torch's symbols against this environment or torch wheel.")
@option("--sm SM...", "Require code for this SM or GPU. `all` means every family's, and `auto` the visible GPUs'.")
@option("--allow CODE[:GLOB]...", "Waive a finding. It stays in the report.")
@option("--strict", "Fail on warnings too.", envvar="KBUILD_STRICT")
@option("--hashes", "Also compare the files of an environment or an image with their hashes in RECORD.")
@options.trust
@option("--junit FILE", "Also write the report as JUnit XML.", type=click.Path(dir_okay=False, path_type=Path))
@options.reporting
def verify(as_json: bool, junit: Path | None, **request: Any) -> int:
    """Check whether wheels, an environment, a lock file or an image will load and launch."""

    def verify_and_write(**keywords: Any) -> Any:
        report = kbuild.verify(**keywords)
        if junit:  # This comes before the report is printed, so that an error here is the only document on stdout.
            ui.ci.write_junit(report, junit)
        return report

    report = ui.progress.report(verify_and_write, request, ui.findings.show_verify, as_json, quiet=True)
    ui.ci.annotate(report, as_json=as_json)
    return BY_VERDICT[report.verdict]


@group.command()
@click.argument("name", required=False)
@option("--python PATH", "Describe this interpreter or environment, and its torch.")
@options.reporting
def fleet(as_json: bool, **request: Any) -> None:
    """Print this machine as a table of a fleet file."""
    ui.progress.report(kbuild.fleet, request, ui.findings.show_fleet, as_json, quiet=True)


@group.command()
@options.wheels
@option("--kernels", "Also show each kernel's registers, stack, spills and shared memory.")
@options.reporting
def inspect(as_json: bool, **request: Any) -> int:
    """Show what is inside wheels."""
    report = ui.progress.report(kbuild.inspect, request, ui.contents.show_inspect, as_json, quiet=True)
    unreadable = [wheel for wheel in report.wheels if not wheel.readable]
    return outcome(failed=any(wheel.damaged for wheel in unreadable), unknown=unreadable)


@group.command()
@click.argument("old")
@click.argument("new")
@options.reporting
def diff(as_json: bool, **request: Any) -> int:
    """Show what changed between two wheels, and exit with 1 if something was lost."""
    report = ui.progress.report(kbuild.diff, request, ui.contents.show_diff, as_json, quiet=True)
    return outcome(failed=report.lost, unknown=report.unknown)


class _TakesPytestArguments(click.Command):
    """click would add the words after `--` to the wheels."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:end])
        except click.MissingParameter:  # As in any command, the wheel itself may follow `--`.
            end = len(args)
            rest = super().parse_args(ctx, args)
        ctx.params["pytest_args"] = tuple(args[end + 1 :])
        return rest


@group.command(cls=_TakesPytestArguments)
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL... [-- PYTEST_ARGUMENT...]")
@options.suite("cpu, smoke (the default), bounded or full")
@option("--python PATH", "Test under this interpreter, and borrow its torch.")
@option("--fresh-torch", "Install the locked torch instead of borrowing one.")
@option("--timeout SECONDS", "Count the suite as hung after this long.", type=click.IntRange(1))
@option("--sm SM", "Test on this kind of GPU instead of the first that fits.")
@option("--sanitize TOOL", "Run under compute-sanitizer's memcheck, racecheck, initcheck or synccheck.")
@option("--for-release", "Also run under each sanitizer that the recipe requires.")
@options.ray
@options.reporting
def test(as_json: bool, wheels: tuple[str, ...], for_release: bool, **request: Any) -> int:
    """Test each wheel that fits this machine in a throwaway environment, and write its receipt."""
    if len(wheels) == 1 and not for_release and not Path(wheels[0]).is_dir():
        report = ui.progress.report(kbuild.test, request | {"wheel": wheels[0]}, ui.testing.show_test, as_json)
        return outcome(failed=report.receipt.verdict == "fail", unknown=report.shortfall)
    request |= {"wheels": wheels, "for_release": for_release}
    several = ui.progress.report(kbuild.test_each, request, ui.testing.show_tests, as_json)
    codes = [outcome(failed=one.receipt.verdict == "fail", unknown=one.shortfall) for one in several.tests]
    return worst([*codes, *(exit_code(found.kind) for found in several.not_tested if found.kind != "unfit")])


@group.command()
@click.argument("wheel")
@option("--against OLD", "Compare with this wheel, or with the wheel's predecessor in this channel.", required=True)
@options.store
@option("--python PATH", "Run under this interpreter, and borrow its torch.")
@option("--fresh-torch", "Install the locked torch instead of borrowing one.")
@option("--sm SM", "Run on this kind of GPU instead of the first that fits.")
@option("--for-release", "Leave the verdict to `release`: exit with 0 after timing, or if there is nothing to compare.")
@options.ray
@options.reporting
def benchmark(as_json: bool, for_release: bool, **request: Any) -> int:
    """Time a wheel against an older one, and exit with 1 if it is slower."""
    if for_release and as_json:
        raise click.UsageError("--for-release and --json exclude each other")
    try:
        result = ui.progress.report(kbuild.benchmark, request, ui.testing.show_benchmark, as_json).result
    except NothingToCompareError as error:
        if not for_release:
            raise
        ui.testing.show_nothing_compared(error.message)
        return 0
    return 0 if for_release else outcome(failed=result.with_verdict("slower"), unknown=result.with_verdict("noisy"))


@group.command()
@options.wheels
@option("--format NAME", "Use this layout. The only one is kernels, which is Hugging Face's.", default="kernels")
@option("--out DIR", "Write each wheel to `build/VARIANT` in this folder.", required=True)
@options.reporting
def export(as_json: bool, **request: Any) -> None:
    """Write wheels in the layout that the `kernels` library loads."""
    ui.progress.report(kbuild.export, request, ui.builds.show_export, as_json, quiet=True)
