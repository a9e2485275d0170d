"""Options that several commands share."""

import os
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


def _not_emptied(context: click.Context, option: click.Parameter, value: Any) -> Any:
    """A variable that CI failed to fill in must not turn signing off, or send a wheel elsewhere."""
    given = context.get_parameter_source(option.name or "") == click.core.ParameterSource.COMMANDLINE
    if not given and os.environ.get(str(option.envvar)) == "":
        raise click.BadParameter(f"{option.envvar} is set and empty")
    return value


def key_option(*, required: bool) -> Callable[[Function], Function]:
    return click.option(
        "--key", metavar="FILE", envvar="KBUILD_SIGNING_KEY", required=required, callback=_not_emptied,
        help="The private key to sign with, in PEM.",
    )  # fmt: skip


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
store_option = click.option(
    "--store", metavar="URL", envvar="KBUILD_STORE", callback=_not_emptied,
    help="A folder, s3://, gs://, az://, or https:// to read. Default: ~/.local/share/kbuild/store.",
)  # fmt: skip
channel_option = click.option(
    "--channel",
    default="stable",
    metavar="NAME",
    envvar="KBUILD_CHANNEL",
    callback=_not_emptied,
    help="Default: stable.",
)
public_url_option = click.option(
    "--public-url", metavar="URL", help="Record where the store is served over HTTP, for its page and for pip."
)
trust_option = click.option(
    "--trust", multiple=True, metavar="FILE", envvar="KBUILD_TRUST", type=click.Path(), callback=_not_emptied,
    help="A public key. A wheel that none of them signed is refused.",
)  # fmt: skip
target_options = _together(
    click.option("--python", metavar="PATH", help="The environment that the wheel is for."),
    click.option("--sm", multiple=True, metavar="SM", help="The GPU that it is for. Default: those that are visible."),
)
env_option = click.option(
    "--env", multiple=True, metavar="K=V", callback=_pairs, help="Set a variable in the build. It counts as an input."
)
sandbox_options = _together(runner_option, host_python_option, env_option)
ray_option = click.option(
    "--ray",
    metavar="ADDRESS",
    envvar="KBUILD_RAY",
    help="Work on this Ray cluster: HOST:PORT, ray://HOST:PORT or auto.",
)
building = _together(
    click.option(
        "--out", default="dist", metavar="DIR", envvar="KBUILD_OUT", help="Where the wheels go. Default: dist."
    ),
    jobs_option,
    click.option(
        "--nvcc-threads", type=click.IntRange(1, 4096), metavar="N", envvar="KBUILD_NVCC_THREADS",
        help="Threads of each nvcc.",
    ),
    click.option(
        "--memory", metavar="SIZE", envvar="KBUILD_MEMORY", help="Most memory for all compilers, such as 32GB."
    ),
    click.option("--no-cache", is_flag=True, envvar="KBUILD_NO_CACHE", help="Compile everything again."),
    click.option("--debug-symbols", is_flag=True, help="Keep the symbols in a file beside the wheel."),
    click.option(
        "--shared-cache", metavar="URL", envvar="KBUILD_SHARED_CACHE",
        help="Share cells and objects with other machines, through any kind of store.",
    ),
    click.option(
        "--shared-cache-read-only", is_flag=True, envvar="KBUILD_SHARED_CACHE_READ_ONLY",
        help="Use the shared cache, and add nothing to it.",
    ),
    ray_option,
)  # fmt: skip
publishing = _together(
    store_option,
    channel_option,
    click.option(
        "--untested", metavar="REASON", envvar="KBUILD_UNTESTED",
        help="Publish code that has no passing receipt, and show why.",
    ),
    key_option(required=False),
    click.option("--max-size", metavar="SIZE", envvar="KBUILD_MAX_SIZE", help="Refuse a larger wheel, such as 500MB."),
    public_url_option,
    click.option(
        "--repository-url", multiple=True, metavar="[LABEL=]URL", help="Upload to an index server, and not to a store."
    ),
    click.option("--index-url", multiple=True, metavar="[LABEL=]URL", help="Its index, if that is not at simple/."),
    click.option("--dry-run", is_flag=True, envvar="KBUILD_DRY_RUN", help="Check everything, and publish nothing."),
)  # fmt: skip


def for_one_destination(request: dict[str, Any]) -> dict[str, Any]:
    """What the environment says of stores is not meant for an index server."""
    if not request["repository_url"]:
        return request
    source = click.get_current_context().get_parameter_source
    if source("store") == click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("--store and --repository-url exclude each other")
    ambient = [name for name in ("store", "channel", "key") if source(name) == click.core.ParameterSource.ENVIRONMENT]
    return {name: value for name, value in request.items() if name not in ambient}
