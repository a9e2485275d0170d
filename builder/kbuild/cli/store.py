from typing import Any

import click

import kbuild
from kbuild.cli import options
from kbuild.cli.exits import FAILED, PASSED


@click.group("store")
def command() -> None:
    """Look after a store."""


@command.command("list")
@click.argument("name", required=False)
@options.store_option
@click.option("--channel", metavar="NAME", help="Default: all.")
@options.reporting
def list_wheels(as_json: bool, **request: Any) -> None:
    """List the wheels."""
    _show(kbuild.store_list, request, as_json)


@command.command()
@options.store_option
@click.option("--rebuild", is_flag=True, help="Write catalogs, indexes and the page again where they are wrong.")
@options.public_url_option
@options.reporting
def check(as_json: bool, **request: Any) -> int:
    """Hash every file again, and compare the indexes with the catalogs."""
    from kbuild.ui import progress, stores

    report = progress.report(kbuild.store_check, request, stores.show_check, as_json, quiet=True)
    return FAILED if report.problems else PASSED


@command.command()
@click.argument("name")
@click.argument("version", required=False)
@options.store_option
@click.option("--from", "source", required=True, metavar="NAME", help="The channel that has it.")
@click.option("--to", "--channel", "channel", default="stable", metavar="NAME", help="Default: stable.")
@click.option("--keep", is_flag=True, help="Leave it listed where it was, too.")
@options.reporting
def promote(as_json: bool, **request: Any) -> None:
    """Move a release to another channel, with no rebuild."""
    _show(kbuild.store_promote, request, as_json)


@command.command()
@click.argument("name")
@click.argument("version", required=False)
@options.store_option
@options.channel_option
@click.option("--reason", metavar="TEXT", help="What pip, `select` and the page say.")
@click.option("--sm", multiple=True, metavar="FAMILY", help="Only the wheels that hold this family.")
@click.option("--undo", is_flag=True, help="Offer it again.")
@options.reporting
def yank(as_json: bool, **request: Any) -> None:
    """Stop offering a release. Only an exact pin still gets it."""
    _show(kbuild.store_yank, request, as_json)


def _show(stage: Any, request: dict[str, Any], as_json: bool) -> None:
    from kbuild.ui import progress, stores

    progress.report(stage, request, stores.show_wheels, as_json, quiet=True)
