"""The options that several commands share."""

import os
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
COUNT = click.IntRange(1, 4096)


def option(usage: str, help: str, **settings: Any) -> Decorator:
    """Declare an option as the manual shows it: "--strict" is a flag, "--out DIR" takes a value, "--sm SM..." repeats.

    Other spellings, and the keyword's name if it differs, come before the value: "--jobs -j N".
    """
    *names, metavar = usage.split()
    if not metavar.isupper():
        return click.option(*names, metavar, is_flag=True, help=help, **settings)
    return click.option(*names, metavar=metavar.rstrip("."), multiple=metavar.endswith("..."), help=help, **settings)


def _together(*options: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(options):
            function = decorator(function)
        return function

    return apply


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.ensure_object(dict)["debug"] = True


def point_to_profile(profile: str) -> None:
    """In many tools --debug asks for a debug build, so say that it does not here."""
    if (
        profile == "release"
        and click.get_current_context().get_parameter_source("debug") == ParameterSource.COMMANDLINE
    ):
        click.echo("note: --debug only shows kbuild's tracebacks. For cuda-gdb and gdb, use --profile debug", err=True)


def _parse_pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"'{value}' is not NAME=VALUE")
    return dict(value.split("=", 1) for value in values)


def _never_empty(envvar: str) -> dict[str, Any]:
    """A variable that CI failed to fill in must not turn signing off, or send a wheel elsewhere."""

    def check(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        given = context.get_parameter_source(parameter.name or "") == ParameterSource.COMMANDLINE
        if not given and os.environ.get(envvar) == "":
            raise click.BadParameter(f"{envvar} is set and empty")
        return value

    return {"envvar": envvar, "callback": check}


def key(*, required: bool) -> Decorator:
    help = "Sign with this private key, in PEM format."
    return option("--key FILE", help, required=required, **_never_empty("KBUILD_SIGNING_KEY"))


def suite(names: str) -> Decorator:
    return option("--suite NAME", f"Run this suite: {names}.", default="smoke", envvar="KBUILD_SUITE")


wheels = click.argument("wheels", nargs=-1, required=True, metavar="WHEEL...")
debug = option(
    "--debug", "Show a traceback with an error.",
    envvar="KBUILD_DEBUG", expose_value=False, is_eager=True, callback=_note_debug,
)  # fmt: skip
reporting = _together(option("--json as_json", "Print one JSON document, and send all other output to stderr."), debug)
recipe = option("--recipe FILE", "Use this recipe instead of kbuild.toml or pyproject.toml.", envvar="KBUILD_RECIPE")
cuda = option("--cuda VERSION...", "Use only this CUDA version of the matrix.", envvar="KBUILD_CUDA")
python_version = option("--python-version VERSION...", "Use only this Python version of the matrix.")
selectors = _together(
    recipe,
    option(
        "--sm SM...",
        "Use only this family (80, 90, 100), GPU (h100), `all` or `auto`. Each value gives one wheel.",
        envvar="KBUILD_SM",
    ),
    cuda,
    option("--torch VERSION...", "Use only this torch version of the matrix."),
    python_version,
    option("--cpu NAME...", "Use only this CPU, x86_64 or aarch64. If the recipe names none, either can be chosen."),
    option("--cell GLOB...", "Use only the cells whose id matches."),
)
runner = option(
    "--runner NAME", "Compile in auto (the default), bwrap, podman, docker, inplace or host.", envvar="KBUILD_RUNNER"
)
jobs = option("--jobs -j N", "Run at most this many compilers at once.", type=COUNT, envvar=["KBUILD_JOBS", "MAX_JOBS"])
memory = option("--memory SIZE", "Keep all compilers within this much memory, such as 32GB.", envvar="KBUILD_MEMORY")
no_cache = option("--no-cache", "Compile everything again.", envvar="KBUILD_NO_CACHE")
host_python = option("--python PATH", "With the host runner, build against this interpreter and its torch.")
env = option("--env K=V...", "Set a variable in the build. It counts as an input.", callback=_parse_pairs)
set_version = option(
    "--set-version VERSION", "Use this version instead of the project's own.", **_never_empty("KBUILD_SET_VERSION")
)
profile = option(
    "--profile NAME",
    "Build as for a release (the default), with lineinfo for profilers and sanitizers, or as debug for debuggers.",
    default="release",
    envvar="KBUILD_PROFILE",
)
sandbox = _together(runner, host_python, env)
ray = option("--ray ADDRESS", "Work on this Ray cluster: HOST:PORT, ray://HOST:PORT or auto.", envvar="KBUILD_RAY")
building = _together(
    option("--out DIR", "Write the wheels to this folder. The default is dist.", default="dist", envvar="KBUILD_OUT"),
    jobs,
    option("--nvcc-threads N", "Give each nvcc this many threads.", type=COUNT, envvar="KBUILD_NVCC_THREADS"),
    memory,
    no_cache,
    option("--debug-symbols", "Keep the debug symbols in a file beside the wheel."),
    option("--shared-cache URL", "Share cells and objects through this store.", envvar="KBUILD_SHARED_CACHE"),
    option("--shared-cache-read-only", "Add nothing to the shared cache.", envvar="KBUILD_SHARED_CACHE_READ_ONLY"),
    ray,
)
store = option(
    "--store URL",
    "Use this folder, or s3://, gs://, az:// or read-only https:// URL. The default is ~/.local/share/kbuild/store.",
    **_never_empty("KBUILD_STORE"),
)
channel = option("--channel NAME", "The default channel is stable.", default="stable", **_never_empty("KBUILD_CHANNEL"))
against = option(
    "--against CHANNEL",
    "Hold back a release that is worse than the one before it in this channel.",
    **_never_empty("KBUILD_AGAINST"),
)
public_url = option("--public-url URL", "Record where the store is served over HTTP, for its page and for pip.")
trust = option("--trust FILE...", "Require this key's signature.", type=click.Path(), **_never_empty("KBUILD_TRUST"))
target = _together(
    option("--profile NAME", "Choose a lineinfo or debug build instead of a release build.", default="release"),
    option("--python PATH", "Choose the wheel for this environment."),
    option("--sm SM...", "Choose the wheel for this GPU instead of the visible ones, or for `all` families."),
)
publishing = _together(
    store,
    channel,
    option("--untested REASON", "Publish code that has no passing receipt, and record why.", envvar="KBUILD_UNTESTED"),
    option("--waive-failures REASON", "Publish wheels that failed a suite, and record why."),
    key(required=False),
    option("--max-size SIZE", "Refuse a wheel that is larger than this, such as 500MB.", envvar="KBUILD_MAX_SIZE"),
    public_url,
    option("--repository-url [LABEL=]URL...", "Upload to this index server instead of a store."),
    option("--index-url [LABEL=]URL...", "Read that server's index here, if it is not at simple/."),
    option("--dry-run", "Check everything, and publish nothing.", envvar="KBUILD_DRY_RUN"),
)


def for_one_destination(request: dict[str, Any]) -> dict[str, Any]:
    """When uploading to an index server, drop the store settings that came from environment variables."""
    if not request["repository_url"]:
        return request
    source = click.get_current_context().get_parameter_source
    if source("store") == ParameterSource.COMMANDLINE:
        raise click.UsageError("--store and --repository-url exclude each other")
    dropped = [name for name in ("store", "channel", "key") if source(name) == ParameterSource.ENVIRONMENT]
    return {name: value for name, value in request.items() if name not in dropped}
