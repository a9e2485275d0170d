"""`kbuild why` says why the last build compiled each file."""

from pathlib import Path

from msgspec import Struct

from kbuild.compiling.timeline import kept_files
from kbuild.errors import UsageError, suggestion
from kbuild.model.forms import PathLike
from kbuild.planning.load import load_project
from kbuild.workspace.workspace import state_folders


class Explanation(Struct, frozen=True, kw_only=True):
    cell: str
    source: str
    compiled: bool
    reason: str
    ran: tuple[str, ...]  # The steps that had to run.
    from_cache: tuple[str, ...]


class WhyReport(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    files: tuple[Explanation, ...]


def why(source: PathLike | None = None, recipe: PathLike | None = None) -> WhyReport:
    """Say why each cell's last build compiled `source`. With no source, list every file that was compiled."""
    project = load_project(recipe)
    kept = {cell: files for folder in state_folders(project) for cell, files in kept_files(folder).items()}
    if not kept:
        raise UsageError("this project has not been compiled here", fix="run `kbuild build` first")
    explanations = []
    for cell, files in kept.items():
        for file in files:
            if _is_named(project.root / file.source, source) if source else not file.cached:
                explanations.append(
                    Explanation(
                        cell=cell,
                        source=file.source,
                        compiled=not file.cached,
                        reason=file.reason or "nothing that the compiler had read or looked for has changed",
                        ran=tuple(dict.fromkeys(step.name for step in file.steps if not step.cache)),
                        from_cache=tuple(step.name for step in file.steps if step.cache),
                    )
                )
    if source and not explanations:
        sources = sorted({file.source for files in kept.values() for file in files})
        raise UsageError(
            f"the last build gave no {source} to a compiler",
            fix=suggestion(str(source), sources, "leave it out to list the files that were compiled"),
        )
    return WhyReport(files=tuple(explanations))


def _is_named(path: Path, given: PathLike) -> bool:
    """A file may be given by its path from the current folder, or by the end of its path."""
    return path == Path(given).resolve() or str(path).endswith(f"/{given}")
