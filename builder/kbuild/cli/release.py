from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED, exit_code


@click.command("release")
@options.selectors
@options.runner_option
@options.env_option
@options.building
@click.option("--no-build", is_flag=True, help="Fail where a wheel is not there already.")
@click.option("--fleet", metavar="FILE", envvar="KBUILD_FLEET", help="Machines, each of which needs a wheel that runs.")
@click.option(
    "--suite", default="smoke", metavar="NAME", envvar="KBUILD_SUITE", help="smoke (the default), bounded or full."
)
@click.option(
    "--python", multiple=True, metavar="PATH", help="An interpreter to test under. Each wheel takes one that fits."
)
@options.publishing
@click.option("--report", metavar="FILE", help="The HTML report. Default: kbuild-release.html beside the wheels.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Build, verify and test every cell, and then publish all or none."""
    from kbuild.ui import progress, releases

    report = progress.report(kbuild.release, options.for_one_destination(request), releases.show_release, as_json)
    return exit_code(report.error.kind) if report.error else PASSED
