"""`kbuild init` writes a small project that builds as it is, or the recipe for a project that exists."""

import os
from pathlib import Path

from msgspec import structs

from kbuild.errors import UsageError
from kbuild.model.forms import PathLike
from kbuild.scaffold.locate import find_project
from kbuild.scaffold.pipelines import pipeline_for
from kbuild.scaffold.write import InitReport, adopt_project, existing_project, new_project
from kbuild.system.files import write_atomic


def init(
    folder: PathLike = ".",
    *,
    template: str | None = None,
    name: str | None = None,
    torch: str | None = None,
    ci: str | None = None,
) -> InitReport:
    """A new project is named after its folder, unless `name` is given. No file is ever overwritten.

    An existing project that uses torch gets the newest torch that it allows, unless `torch` is given. With `ci`, a
    pipeline for that system is written too, and it is all that a project with a recipe gets.
    """
    target = Path(folder).resolve()
    if ci is None:
        return _write_project(target, template, name, torch)
    pipeline = pipeline_for(target, ci)  # This refuses to replace a file, before anything has been written.
    report = None if template or name or torch else existing_project(target)
    report = report or _write_project(target, template, name, torch)
    for path, text in pipeline.files.items():
        write_atomic(path, text.encode())
    written = tuple(os.path.relpath(path, target) for path in pipeline.files)
    return structs.replace(report, files=(*report.files, *written), pipeline=written, to_do=pipeline.to_do)


def _write_project(target: Path, template: str | None, name: str | None, torch: str | None) -> InitReport:
    if template is None and name is None and (existing := find_project(target)):
        return adopt_project(target, existing, torch)
    if torch:
        raise UsageError("--torch is for an existing project", fix="leave it out, and edit matrix.torch in kbuild.toml")
    return new_project(target, template or "cuda", name)
