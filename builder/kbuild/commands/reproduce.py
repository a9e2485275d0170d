"""`kbuild reproduce` builds a wheel again with no cache, and compares the two."""

from pathlib import Path

from kbuild.compiling.reproduce import ReproduceReport, open_original, rebuild
from kbuild.errors import CannotCheckError, UsageError
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike
from kbuild.runners.choose import choose_runner, is_hermetic
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.workspace import Session


def reproduce(
    target: PathLike,
    *,
    recipe: PathLike | None = None,
    runner: str | None = None,
    jobs: int | None = None,
    out: PathLike | None = None,
    notify: Listener = ignore,
) -> ReproduceReport:
    """Rebuild the wheel or the manifest `target`, from the recipe and the lock in its manifest.

    The sources come from the recorded commit, or else from the project of `recipe` as it is now. If `out` is
    given, the rebuilt wheel is kept there.
    """
    original = open_original(Path(target), notify)
    if out and Path(out).resolve() == Path(target).parent.resolve():
        raise UsageError("the rebuilt wheel would replace the original", where="--out", fix="name another folder")
    if not is_hermetic(original.manifest.runner.name) or not is_hermetic(runner or "auto"):
        raise CannotCheckError("the host runner's compilers are not locked", fix="build and reproduce in a container")
    chosen = choose_runner(runner or "auto", original.manifest.recipe.build.image, None)
    # Plain nvcc runs each compile, so a match also shows that splitting it into steps changed nothing.
    session = Session(budget=machine_budget(jobs), notify=notify, use_cache=False, splits_compiles=False)
    return rebuild(original, recipe, chosen, session, out)
