"""The commands that set up a project and build it."""

from typing import Any

import click

import kbuild
from kbuild import ui
from kbuild.cli import options
from kbuild.cli.exits import exit_code, outcome, worst
from kbuild.cli.options import option

group = click.Group()


class _Lines(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An option whose environment variable holds one value on each line."""

    name = "text"
    envvar_list_splitter = "\n"


@group.command()
@click.argument("folder", default=".", metavar="[DIR]")
@option("--template NAME", "Start a new project from cuda (the default), tilelang, or ffi, which needs no torch.")
@option("--name NAME", "Give a new project this name instead of its folder's.")
@option("--torch VERSION", "Build an existing project against this torch, instead of the newest that it allows.")
@option("--ci SYSTEM", "Also write a pipeline for github or gitlab. A project that has a recipe gets only that.")
@options.reporting
def init(as_json: bool, **request: Any) -> None:
    """Write a small new project, or the recipe for an existing one."""
    ui.progress.report(lambda notify: kbuild.init(**request), {}, ui.setup.show_init, as_json)


@group.command()
@options.recipe
@option("--upgrade", "Resolve everything again, instead of adding only what the lock lacks, and list the changes.")
@option("--cpu NAME...", "Also lock for this CPU, if the recipe names none.")
@options.runner
@options.reporting
def lock(as_json: bool, **request: Any) -> None:
    """Pin everything that a build downloads by its sha256."""
    ui.progress.report(kbuild.lock, request, ui.setup.show_lock, as_json)


@group.command()
@options.selectors
@option(
    "--format form NAME",
    "Print CI jobs. github and github-tests each give a matrix, and gitlab gives a child pipeline.",
    type=click.Choice(["github", "github-tests", "gitlab"]),
)
@option(
    "--runs-on KIND=LABELS...",
    "Name the CI runners that build for a CPU or test on a GPU, such as x86_64=big or h100=self-hosted,hopper.",
    envvar="KBUILD_RUNS_ON",
    type=_Lines(),
)
@options.reporting
def plan(as_json: bool, form: str | None, runs_on: tuple[str, ...], **request: Any) -> None:
    """List the cells of the matrix and their wheels, or the CI jobs that make them."""
    if form and as_json:
        raise click.UsageError("--format and --json exclude each other")
    if form:
        ui.setup.print_pipeline(kbuild.plan_pipeline(form, runs_on=runs_on, **request), as_yaml=form == "gitlab")
    else:
        ui.progress.report(lambda notify: kbuild.plan(**request), {}, ui.setup.show_plan, as_json, quiet=True)


@group.command()
@options.selectors
@options.sandbox
@options.profile
@options.set_version
@options.building
@option("--plain-nvcc", "Give each compile to nvcc whole, instead of running its steps.", envvar="KBUILD_PLAIN_NVCC")
@option("--locked", "Fail if the lock is missing or lacks a cell.", envvar="KBUILD_LOCKED")
@option("--install PYTHON", "Install the wheel for this interpreter.")
@options.reporting
def build(as_json: bool, **request: Any) -> int:
    """Build checked wheels, each with its manifest."""
    options.point_to_profile(request["profile"])
    report = ui.progress.report(kbuild.build, request, ui.builds.show_build, as_json)
    return worst(exit_code(cell.error.kind) for cell in report.cells if cell.error)


@group.command()
@options.recipe
@option("--sm SM...", "Build for this family or GPU. The default is this machine's GPU.", envvar="KBUILD_SM")
@options.cuda
@option("--torch VERSION...", "Use this torch version of the matrix. The default is the environment's.")
@option("--python PATH", "Install into this environment instead of the active one.")
@options.runner
@options.profile
@options.env
@options.jobs
@options.memory
@option("--watch", "Stay, and build again whenever a file is saved.")
@options.reporting
def develop(as_json: bool, watch: bool, **request: Any) -> None:
    """Install the project as an editable package, and write compile_commands.json."""
    options.point_to_profile(request["profile"])
    if watch:
        ui.developing.watch(kbuild.develop, request, as_json)
    else:
        ui.progress.report(kbuild.develop, request, ui.developing.show_develop, as_json)


@group.command()
@click.argument("source", required=False, metavar="[FILE]")
@options.recipe
@options.reporting
def why(as_json: bool, **request: Any) -> None:
    """Say why the last build compiled a file again."""
    ui.progress.report(lambda notify: kbuild.why(**request), {}, ui.timing.show_why, as_json, quiet=True)


@group.command()
@click.argument("file")
@options.recipe
@option("--sm SM...", "Compile for a family, a GPU, one SM (89, 100a), auto or all (the default).", envvar="KBUILD_SM")
@option("--include -I DIR...", "Look for headers in this folder too.")
@option("--define -D NAME[=VALUE]...", "Define a macro.")
@option("--option FLAG...", "Pass a flag to NVRTC, such as `--option=-std=c++20`.")
@option("--kernel NAME...", "Instantiate a template, such as `scan<float, 4>`.")
@option("--emit KIND...", "Write the cubin, the ptx, the sass or the source.")
@option("--sass", "Show the machine code, with each source line above its instructions.")
@option("--out DIR", "Write those files to this folder instead of the current one.", default=".")
@options.runner
@options.host_python
@options.no_cache
@options.reporting
def compile(as_json: bool, **request: Any) -> int:
    """Compile a CUDA file or a TileLang kernel with NVRTC, and show the resources that each kernel uses."""
    return outcome(failed=not ui.progress.report(kbuild.compile, request, ui.builds.show_compile, as_json).ok)


@group.command()
@click.argument("target", metavar="WHEEL_OR_MANIFEST")
@option("--recipe FILE", "Use the checkout that holds this recipe instead of this folder.", envvar="KBUILD_RECIPE")
@options.runner
@options.jobs
@option("--out DIR", "Keep the rebuilt wheel in this folder.")
@options.reporting
def reproduce(as_json: bool, **request: Any) -> int:
    """Rebuild a wheel with no cache, and compare the two."""
    report = ui.progress.report(kbuild.reproduce, request, ui.builds.show_reproduce, as_json)
    return exit_code(report.build.error.kind) if report.build.error else outcome(failed=not report.identical)


@group.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@options.selectors
@options.sandbox
@options.debug
def shell(**request: Any) -> int:
    """Open the sandbox that a cell is built in."""
    with ui.progress.Display() as display:
        return kbuild.shell(**request, notify=display, on_ready=display.close)


@group.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@options.recipe
@options.reporting
def record(as_json: bool, **request: Any) -> int:
    """Run a program or its tests, and add the TileLang kernels that it uses to the list of specialisations."""
    report = ui.progress.report(kbuild.record, request, ui.setup.show_record, as_json, quiet=True)
    return outcome(failed=report.exit_code != 0)


@group.command()
@options.recipe
@options.cuda
@options.python_version
@option("--out DIR", "Write the Containerfile and its layers to this folder.", required=True)
@option("--ci", "Add kbuild itself, for CI jobs that cannot start a container.")
@options.reporting
def image(as_json: bool, **request: Any) -> None:
    """Write the build context for a container image of the locked toolchain."""
    ui.progress.report(kbuild.image, request, ui.setup.show_image, as_json)
