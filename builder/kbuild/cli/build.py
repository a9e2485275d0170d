from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import exit_code, worst


@click.command("build")
@options.selectors
@options.sandbox_options
@click.option("--out", default="dist", metavar="DIR", envvar="KBUILD_OUT", help="Where the wheels go. Default: dist.")
@options.jobs_option
@click.option(
    "--nvcc-threads",
    type=click.IntRange(1, 4096),
    metavar="N",
    envvar="KBUILD_NVCC_THREADS",
    help="Threads of each nvcc.",
)
@click.option("--memory", metavar="SIZE", envvar="KBUILD_MEMORY", help="Most memory for all compilers, such as 32GB.")
@click.option("--no-cache", is_flag=True, envvar="KBUILD_NO_CACHE", help="Compile everything again.")
@click.option("--locked", is_flag=True, envvar="KBUILD_LOCKED", help="Fail if the lock is missing or lacks a cell.")
@click.option("--debug-symbols", is_flag=True, help="Keep the symbols in a file beside the wheel.")
@click.option("--install", metavar="PYTHON", help="Install the wheel for this interpreter.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Build checked wheels, each with its manifest."""
    from kbuild.ui import builds, progress

    report = progress.report(kbuild.build, request, builds.show_build, as_json)
    return worst(exit_code(cell.error.kind) for cell in report.cells if cell.error)
