from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("export")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@click.option("--format", default="kernels", metavar="NAME", help="kernels, the default: Hugging Face's layout.")
@click.option("--out", required=True, metavar="DIR", help="The kernel's folder, which gets `build/VARIANT`.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Write wheels in the layout that the `kernels` library loads."""
    from kbuild.ui import builds, progress

    progress.report(kbuild.export, request, builds.show_export, as_json, quiet=True)
    return PASSED
