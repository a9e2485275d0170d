from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import exit_code, worst


@click.command("build")
@options.selectors
@options.sandbox_options
@options.building
@click.option("--locked", is_flag=True, envvar="KBUILD_LOCKED", help="Fail if the lock is missing or lacks a cell.")
@click.option("--install", metavar="PYTHON", help="Install the wheel for this interpreter.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Build checked wheels, each with its manifest."""
    from kbuild.ui import builds, progress

    report = progress.report(kbuild.build, request, builds.show_build, as_json)
    return worst(exit_code(cell.error.kind) for cell in report.cells if cell.error)
