from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import CANNOT_CHECK, FAILED, PASSED


@click.command("install")
@click.argument("name")
@options.store_option
@options.channel_option
@options.target_options
@options.trust_option
@click.option("--no-deps", is_flag=True, help="Only warn of requirements that are missing.")
@options.reporting
def command(as_json: bool, **request: Any) -> int:
    """Install the stored wheel that fits, and import it. torch is never touched."""
    from kbuild.ui import progress, stores

    report = progress.report(kbuild.install, request, stores.show_install, as_json)
    return PASSED if report.installed else CANNOT_CHECK if report.unknown else FAILED
