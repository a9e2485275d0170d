from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import PASSED


@click.command("sign")
@click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
@options.key_option(required=True)
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Write signed provenance beside wheels, offline."""
    from kbuild.ui import progress, stores

    progress.report(kbuild.sign, request, stores.show_sign, as_json, quiet=True)
    return PASSED
