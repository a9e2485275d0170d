"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.ensure_object(dict)["debug"] = True


def _pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"'{value}' is not NAME=VALUE")
    return dict(value.split("=", 1) for value in values)


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, is_eager=True, callback=_note_debug, envvar="KBUILD_DEBUG",
    help="Show a traceback with an error.",
)  # fmt: skip
reporting = _together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document, and all else on stderr."),
    debug_option,
)
recipe_option = click.option(
    "--recipe", metavar="FILE", envvar="KBUILD_RECIPE", help="Default: kbuild.toml, or [tool.kbuild] in pyproject.toml."
)
cuda_option = click.option(
    "--cuda", multiple=True, metavar="VERSION", envvar="KBUILD_CUDA", help="Only this CUDA of the matrix."
)
python_version_option = click.option(
    "--python-version", multiple=True, metavar="VERSION", help="Only this Python of the matrix."
)
selectors = _together(
    recipe_option,
    click.option(
        "--sm", multiple=True, metavar="SM", envvar="KBUILD_SM",
        help="A family (80, 90, 100), a GPU (h100), all or auto. Repeat it for one wheel each. Default: each family.",
    ),
    cuda_option,
    click.option("--torch", multiple=True, metavar="VERSION", help="Only this torch of the matrix."),
    python_version_option,
    click.option("--cpu", multiple=True, metavar="NAME", help="Only this CPU architecture of the matrix."),
    click.option("--cell", multiple=True, metavar="GLOB", help="Only the cells whose id matches."),
)  # fmt: skip
runner_option = click.option(
    "--runner",
    metavar="NAME",
    envvar="KBUILD_RUNNER",
    help="auto (the default), bwrap, podman, docker, inplace or host.",
)
jobs_option = click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 4096),
    metavar="N",
    envvar=["KBUILD_JOBS", "MAX_JOBS"],
    help="Most compilers at once.",
)
host_python_option = click.option(
    "--python", metavar="PATH", help="The interpreter whose torch the host runner builds against."
)
sandbox_options = _together(
    runner_option,
    host_python_option,
    click.option(
        "--env",
        multiple=True,
        metavar="K=V",
        callback=_pairs,
        help="Set a variable in the build. It counts as an input.",
    ),
)
