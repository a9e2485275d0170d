from typing import Any

import click

import kbuild
from kbuild.cli import options


@click.group("cache", invoke_without_command=True)
@options.reporting
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show the cache, or prune it."""
    context.meta["as_json"] = as_json
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@command.command()
@options.reporting
def show(as_json: bool) -> None:
    """Show what the cache holds."""
    _report(lambda notify: kbuild.cache_usage(), {}, as_json)


@command.command()
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Remove what was idle this long. Default: 30."
)
@click.option("--max-size", metavar="SIZE", help="Remove the least recently used until the rest fits, such as 20GB.")
@click.option("--all", "everything", is_flag=True, help="Remove all that no running kbuild uses.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.reporting
def prune(as_json: bool, **request: Any) -> None:
    """Remove old entries. Safe beside a running build."""
    _report(lambda notify, **given: kbuild.prune_cache(**given), request, as_json)


def _report(stage: Any, request: dict[str, Any], as_json: bool) -> None:
    from kbuild.ui import progress, setup

    progress.report(stage, request, setup.show_cache, as_json or click.get_current_context().meta["as_json"])
