"""Choosing a runner by trying it."""

from collections.abc import Callable

from kbuild.errors import CannotCheckError, UsageError
from kbuild.model.events import Listener
from kbuild.model.sandbox import Toolchain
from kbuild.runners.base import Runner
from kbuild.runners.bwrap import Bwrap
from kbuild.runners.oci import Engine

CONTAINER_RUNNERS: dict[str, Callable[[Toolchain, str | None], Runner]] = {
    "bwrap": lambda toolchain, _: Bwrap(toolchain),
    "podman": lambda toolchain, image: Engine("podman", toolchain, image),
    "docker": lambda toolchain, image: Engine("docker", toolchain, image),
}


def candidates(wanted: str, image: str | None) -> list[str]:
    """The container runners to try, in order."""
    able = [name for name in CONTAINER_RUNNERS if not (image and name == "bwrap")]
    if wanted != "auto" and wanted not in able and image:
        raise UsageError(f"the {wanted} runner cannot use build.image", fix="use --runner podman or --runner docker")
    return [name for name in able if wanted in ("auto", name)]


def first_working(runners: list[Runner], notify: Listener) -> Runner:
    """Never the host: a user who wants no sandbox must say so."""
    problems = []
    for runner in runners:
        if (problem := runner.start(notify)) is None:
            return runner
        problems.append((runner, problem))
    if len(problems) == 1:
        runner, problem = problems[0]
        raise CannotCheckError(f"the {runner.name} runner does not work here", fix=runner.fix, output=problem)
    raise CannotCheckError(
        "no container runner works here",
        fix="mend one of them, or run in the lock's own image (`kbuild image --ci`). `kbuild doctor` says more",
        output="\n".join(f"{runner.name}: {problem}\n  ({runner.fix})" for runner, problem in problems),
    )
