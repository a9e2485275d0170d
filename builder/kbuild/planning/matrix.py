"""Expands a recipe's matrix into the cells that were selected."""

import itertools
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import structs

from kbuild.errors import UsageError, suggestion
from kbuild.model import gpus
from kbuild.model.arch import JIT, cudas_for, nvcc_archs, parse_gpu, sorted_archs
from kbuild.model.cells import Cell, Selection, family_for, known_families, matrix_families
from kbuild.model.recipe import Exclusion, Recipe
from kbuild.model.versions import numbers

MOST_CELLS = 10_000


def plan_cells(recipe: Recipe, selection: Selection) -> list[Cell]:
    """The selected cells of a resolved recipe. Points of the matrix that would give the same wheel share one cell."""
    stable = recipe.build.abi == "stable"
    axes = _selected_axes(recipe, selection)
    cells: dict[tuple[object, ...], Cell] = {}
    for sm in [JIT] if recipe.build.gpu_code == "jit" else _selected_families(recipe, selection.sm):
        names = {"all": matrix_families(recipe), JIT: ()}.get(sm, (sm,))
        for cuda, torch, python, cpu in itertools.product(*axes):
            point = Exclusion(cuda=cuda, torch=torch, python=python, cpu=cpu)
            families = tuple(name for name in names if not _is_excluded(recipe, structs.replace(point, sm=name)))
            key = (families, cuda, cpu) if stable else (families, cuda, cpu, torch, python)
            if key in cells or (not families if names else _is_excluded(recipe, point)):
                continue
            archs, ptx = _architectures(recipe, sm, families, cuda)
            cells[key] = Cell(
                sm=sm,
                families=families,
                archs=archs,
                ptx=ptx,
                cuda=cuda,
                torch=torch,
                torch_target=recipe.build.torch_target if stable and torch else None,
                python=None if stable else python,
                cpu=cpu,
                profile=selection.profile,
            )
            if len(cells) > MOST_CELLS:
                raise UsageError(f"the matrix has over {MOST_CELLS} cells", fix="split the recipe into several")
    if not cells:
        raise UsageError("matrix.exclude leaves no cell of this selection", fix="`kbuild plan` lists the cells")
    return _with_ids(cells.values(), selection.ids)


def _selected_axes(recipe: Recipe, selection: Selection) -> list[list[Any]]:
    matrix = recipe.matrix
    torches = _narrow("torch", matrix.torch, selection.torch)
    pythons = list(matrix.python)
    if recipe.build.abi == "stable":
        # A stable-ABI wheel is compiled against the oldest torch, whichever one was selected.
        torches = list(matrix.torch)
    else:
        pythons = _narrow("python", matrix.python, selection.python)
    return [
        _narrow("cuda", matrix.cuda, selection.cuda),
        [*sorted(torches, key=numbers)] or [None],
        pythons,
        _narrow("cpu", matrix.cpu, selection.cpu),
    ]


def _narrow(axis: str, listed: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The listed values that were asked for. `2.11` selects `2.11.0`."""
    selected: set[str] = set()
    for text in wanted:
        matching = {value for value in listed if value == text or value.startswith(text + ".")}
        if not matching:
            instead = f"use one of {', '.join(listed)}" if listed else "leave the option out"
            raise UsageError(f"the recipe has no {axis} {text}", fix=f"{instead}, or add it to matrix.{axis}")
        selected |= matching
    return [value for value in listed if not wanted or value in selected]


def _selected_families(recipe: Recipe, wanted: Sequence[str]) -> list[str]:
    listed = {name: family for name, family in known_families(recipe).items() if name in matrix_families(recipe)}
    names = []
    for text in wanted or recipe.matrix.sm:
        name = "all" if text.strip().lower() == "all" else family_for(text, listed)
        if name is None:
            raise _no_family(recipe, text)
        names.append(name)
    return names


def _no_family(recipe: Recipe, text: str) -> UsageError:
    if parse_gpu(text) is None:
        choices = [*matrix_families(recipe), "all", "auto"]
        fix = suggestion(text, [*choices, *gpus.NVIDIA_NAMES], otherwise=f"use one of: {', '.join(choices)}")
        return UsageError(f"'{text}' is not an SM family or a known GPU", fix=fix)
    other = family_for(text, known_families(recipe))
    fix = f"add {other} to matrix.sm" if other else "define a family for it under [families]"
    message = f"none of the recipe's families ({', '.join(matrix_families(recipe))}) runs on {text}"
    return UsageError(message, fix=f"{fix} in the recipe")


def _is_excluded(recipe: Recipe, point: Exclusion) -> bool:
    for rule in recipe.matrix.exclude:
        pairs = zip(structs.astuple(rule), structs.astuple(point), strict=True)
        if all(excluded in (None, value) for excluded, value in pairs):
            return True
    return False


def _architectures(
    recipe: Recipe, sm: str, families: tuple[str, ...], cuda: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The SASS and the PTX architectures of these families, as this CUDA's nvcc spells them."""
    supported = nvcc_archs(cuda)
    if not supported:
        raise UsageError(f"kbuild builds with CUDA 12.0 or later, not {cuda}", fix="raise matrix.cuda")
    known = known_families(recipe)
    sass = [arch for name in families for arch in known[name].archs]
    ptx = [arch for name in families for arch in known[name].ptx]
    if numbers(cuda) < gpus.FIRST_CUDA_WITH_FAMILY_TARGETS:
        sass = [arch.replace("f", "a") for arch in sass]
        ptx = [arch.replace("f", "a") for arch in ptx]
    for arch in sorted_archs(sass + ptx):
        if arch not in supported and numbers(cuda) <= gpus.NEWEST_KNOWN_CUDA:
            exclude = f'add {{ sm = "{families[-1]}", cuda = "{cuda}" }} to matrix.exclude'
            fix = f"use CUDA {cudas_for(arch)}, or {exclude}" if cudas_for(arch) else "correct the family's archs"
            raise UsageError(f"nvcc {cuda} cannot compile for sm_{arch}, which --sm {sm} needs", fix=fix)
    return sorted_archs(sass), sorted_archs(ptx)


def _with_ids(cells: Iterable[Cell], globs: Sequence[str]) -> list[Cell]:
    # Versions are normalised, so labels that differ as text (2.11.0 and 2.11.00) can still give one name.
    by_wheel_name: dict[str, Cell] = {}
    for cell in cells:
        if globs and not any(fnmatchcase(cell.id, glob) for glob in globs):
            continue
        first = by_wheel_name.setdefault(cell.wheel_name("project", "0", manylinux=True), cell)
        if first is not cell:
            message = f"cells {first.id} and {cell.id} would give wheels of one name"
            raise UsageError(message, fix="remove one of them from the matrix")
    if not by_wheel_name:
        raise UsageError("no cell's id matches --cell", fix="`kbuild plan` lists the cells")
    return list(by_wheel_name.values())
