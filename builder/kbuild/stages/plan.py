"""Plan: the cells of a recipe. Nothing is downloaded."""

import os
from collections.abc import Mapping

from msgspec import Struct

from kbuild.errors import UsageError
from kbuild.host.gpus import with_local_gpus
from kbuild.model.cells import UNKNOWN, Selection, plan_cells
from kbuild.model.forms import Words as Words
from kbuild.model.forms import split
from kbuild.recipe.load import load_project

PathLike = str | os.PathLike[str]


class PlannedCell(Struct, frozen=True, kw_only=True):
    id: str
    sm: str
    wheel: str
    archs: tuple[str, ...]
    ptx: tuple[str, ...]
    cuda: str
    torch: str
    python: str | None
    cpu: str


class Plan(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    cells: tuple[PlannedCell, ...]


def plan(
    recipe: PathLike | None = None,
    *,
    sm: Words = (),
    cuda: Words = (),
    torch: Words = (),
    python_version: Words = (),
    cpu: Words = (),
    cell: Words = (),
) -> Plan:
    """List the selected cells. An axis that is not given stands for all of it."""
    project = load_project(recipe)
    cells = plan_cells(project.recipe, select(sm, cuda, torch, python_version, cpu, cell))
    manylinux = project.recipe.build.runner != "host"
    interpreter = UNKNOWN if project.recipe.build.backend == "pep517" else None
    return Plan(
        cells=tuple(
            PlannedCell(
                id=each.id,
                sm=each.sm,
                wheel=each.wheel_name(project.name, project.version, manylinux=manylinux, interpreter=interpreter),
                archs=each.archs,
                ptx=each.ptx,
                cuda=each.cuda,
                torch=each.torch,
                python=each.python,
                cpu=each.cpu,
            )
            for each in cells
        )
    )


def select(
    sm: Words = (), cuda: Words = (), torch: Words = (), python: Words = (), cpu: Words = (), ids: Words = ()
) -> Selection:
    families = with_local_gpus(split(sm))
    return Selection(
        sm=families, cuda=split(cuda), torch=split(torch), python=split(python), cpu=split(cpu), ids=split(ids)
    )


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (env or {}).items():
        if not (name.isascii() and name.isidentifier()) or "\0" in value:
            raise UsageError(f"'{name}' is not a variable's name", where="--env", fix="write --env NAME=VALUE")
        if any("\ud800" <= character <= "\udfff" for character in value):
            raise UsageError(f"the value of {name} is not UTF-8", where="--env", fix="give it as UTF-8")
    return dict(env or {})
