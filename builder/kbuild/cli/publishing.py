"""The commands that put wheels into a store, take them out of it, and look after it."""

from collections.abc import Callable
from typing import Any

import click

import kbuild
from kbuild import ui
from kbuild.cli import options
from kbuild.cli.exits import PASSED, exit_code, outcome
from kbuild.cli.options import option

group = click.Group()
_signed_catalog = option(
    "--require-signed-catalog",
    "With --trust, take only wheels that a trusted key listed, and fail on any other unsigned change.",
    envvar="KBUILD_REQUIRE_SIGNED_CATALOG",
)
_dry_run = option("--dry-run", "Only show what would change.", envvar="KBUILD_DRY_RUN")


def _one_release(command: Callable[..., Any]) -> Callable[..., Any]:
    return click.argument("name")(click.argument("version", required=False)(command))


@group.command()
@options.wheels
@options.key(required=True)
@options.reporting
def sign(as_json: bool, **request: Any) -> None:
    """Write signed provenance and test results beside wheels. This needs no network."""
    ui.progress.report(kbuild.sign, request, ui.stores.show_sign, as_json, quiet=True)


@group.command()
@options.wheels
@option("--fleet FILE", "Ask for receipts only from the GPUs of the machines in this file.")
@options.publishing
@options.reporting
def publish(as_json: bool, **request: Any) -> None:
    """Check wheels and their receipts, and publish them."""
    request = options.for_one_destination(request)
    ui.progress.report(kbuild.publish, request, ui.stores.show_publish, as_json, quiet=True)


@group.command()
@options.selectors
@options.runner
@options.env
@options.set_version
@options.building
@option("--no-build", "Fail if a wheel is missing, instead of building it.")
@option(
    "--fleet FILE", "Require a wheel for each machine in this file, and receipts only for those.", envvar="KBUILD_FLEET"
)
@options.suite("smoke (the default), bounded or full")
@option("--python PATH...", "Test under this interpreter. If you give several, each wheel uses one that fits.")
@options.against
@options.publishing
@option("--report FILE", "Write the HTML report here. The default is kbuild-release.html beside the wheels.")
@options.reporting
def release(as_json: bool, **request: Any) -> int:
    """Build, verify and test every cell, and then publish all of them or none."""
    request = options.for_one_destination(request)
    report = ui.progress.report(kbuild.release, request, ui.releases.show_release, as_json)
    return exit_code(report.error.kind) if report.error else PASSED


@group.command()
@click.argument("name")
@options.store
@options.channel
@option("--fleet FILE", "Answer for each machine in this file instead of this one.")
@options.target
@options.trust
@_signed_catalog
@option(
    "--requirements", "Print a requirement, pinned by URL and hash. A fleet that needs several gets a file for each."
)
@option("--out DIR", "Write the requirements files to this folder, even if there is only one.")
@option("--uv", "Print the lines for the pyproject.toml of a uv project.")
@options.reporting
def select(as_json: bool, **request: Any) -> int:
    """Say which stored wheel fits. NAME may have a version, as in `acme==1.2`."""
    show = ui.stores.show_pins if request["requirements"] or request["uv"] else ui.stores.show_select
    report = ui.progress.report(kbuild.select, request, show, as_json)
    return outcome(failed=report.rejected.keys() - set(report.unknown), unknown=report.unknown)


@group.command()
@click.argument("name")
@options.store
@options.channel
@options.target
@options.trust
@_signed_catalog
@option("--no-deps", "Warn about missing requirements instead of installing them.")
@options.reporting
def install(as_json: bool, **request: Any) -> int:
    """Install the stored wheel that fits, and import it. This never changes torch."""
    report = ui.progress.report(kbuild.install, request, ui.stores.show_install, as_json)
    return PASSED if report.installed else outcome(failed=not report.unknown, unknown=report.unknown)


@group.group()
def store() -> None:
    """Look after a store."""


@store.command("list")
@click.argument("name", required=False)
@options.store
@option("--channel NAME", "List only this channel.")
@options.trust
@options.reporting
def list_wheels(as_json: bool, **request: Any) -> None:
    """List the stored wheels."""
    ui.progress.report(kbuild.store_list, request, ui.stores.show_wheels, as_json, quiet=True)


@store.command()
@options.store
@option("--rebuild", "Rewrite the catalogs, the indexes and the page where they are wrong.")
@options.public_url
@options.reporting
def check(as_json: bool, **request: Any) -> int:
    """Hash every file again, and compare the catalogs with the receipts, the records and the indexes."""
    report = ui.progress.report(kbuild.store_check, request, ui.stores.show_check, as_json, quiet=True)
    return outcome(failed=report.problems)


@store.command()
@_one_release
@options.store
@option("--from source NAME", "Take the release from this channel.", required=True)
@option("--to --channel channel NAME", "Move it to this channel instead of stable.", default="stable")
@option("--keep", "Keep it listed in the first channel too.")
@options.key(required=False)
@options.reporting
def promote(as_json: bool, **request: Any) -> None:
    """Move a release to another channel without rebuilding it."""
    ui.progress.report(kbuild.store_promote, request, ui.stores.show_wheels, as_json, quiet=True)


@store.command()
@_one_release
@options.store
@options.channel
@option("--reason TEXT", "Give the reason that pip, `select` and the page show.")
@option("--sm FAMILY...", "Yank only the wheels that hold this family.")
@option("--undo", "Offer the release again.")
@options.key(required=False)
@options.reporting
def yank(as_json: bool, **request: Any) -> None:
    """Stop offering a release. Only an exact pin still gets it."""
    ui.progress.report(kbuild.store_yank, request, ui.stores.show_wheels, as_json, quiet=True)


@store.command("record-failure")
@options.wheels
@options.store
@options.reporting
def record_failure(as_json: bool, **request: Any) -> None:
    """Record that a published wheel has failed a suite, from the receipt beside it."""
    ui.progress.report(kbuild.store_record_failure, request, ui.stores.show_wheels, as_json, quiet=True)


@store.command()
@_one_release
@options.store
@options.channel
@option("--reason TEXT", "Give the reason that the later versions show.")
@options.key(required=False)
@_dry_run
@options.reporting
def rollback(as_json: bool, **request: Any) -> None:
    """Go back to a version, by yanking every later one."""
    ui.progress.report(kbuild.store_rollback, request, ui.stores.show_wheels, as_json, quiet=True)


@store.command()
@_one_release
@options.store
@options.channel
@options.key(required=False)
@_dry_run
@options.reporting
def delete(as_json: bool, **request: Any) -> None:
    """Remove one version's files from a channel."""
    ui.progress.report(kbuild.store_delete, request, ui.stores.show_removal, as_json, quiet=True)


@store.command()
@click.argument("name", required=False)
@options.store
@options.channel
@option("--keep N", "Keep the newest N versions.", type=int)
@option("--older-than DAYS", "Keep the versions that were published within this many days.", type=float)
@options.key(required=False)
@_dry_run
@options.reporting
def prune(as_json: bool, **request: Any) -> None:
    """Delete old versions of one project in a channel, or of all its projects."""
    ui.progress.report(kbuild.store_prune, request, ui.stores.show_removal, as_json, quiet=True)


@store.command("sign")
@click.argument("name", required=False)
@options.store
@options.channel
@options.key(required=True)
@_dry_run
@options.reporting
def sign_catalogs(as_json: bool, **request: Any) -> None:
    """Sign which wheels a channel lists and which are yanked, as it stands now."""
    ui.progress.report(kbuild.store_sign, request, ui.stores.show_wheels, as_json, quiet=True)
