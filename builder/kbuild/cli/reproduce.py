from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import FAILED, PASSED, exit_code


@click.command("reproduce")
@click.argument("target", metavar="WHEEL_OR_MANIFEST")
@click.option("--recipe", metavar="FILE", envvar="KBUILD_RECIPE", help="Tells where the checkout is. Default: here.")
@options.runner_option
@options.jobs_option
@click.option("--out", metavar="DIR", help="Keep the rebuilt wheel in this folder.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Rebuild a wheel with no cache, and compare."""
    from kbuild.ui import builds, progress

    report = progress.report(kbuild.reproduce, request, builds.show_reproduce, as_json)
    return exit_code(report.build.error.kind) if report.build.error else PASSED if report.identical else FAILED
