"""Finding a recipe, and resolving it: after this every default is filled in and every name is checked."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from kbuild.errors import UsageError, suggestion
from kbuild.formats.toml import Key, TomlFile
from kbuild.model import gpus
from kbuild.model.cells import family_for, import_name, known_families
from kbuild.model.recipe import DEFAULT_SUITES, RECIPE_VERSION, ArgumentSet, Matrix, Recipe, Suite, Text
from kbuild.model.tilelang import TILELANG_VERSION
from kbuild.model.torch import is_torch
from kbuild.model.versions import numbers
from kbuild.recipe.declared import BUILD_FILES, BuildSystem, Declared, read_declared, valid_requirements

if TYPE_CHECKING:
    from pyproject_metadata import StandardMetadata

RECIPE_FILE = "kbuild.toml"
# The first bundles outside libraries. Older setup.py files import the second without asking for it.
_FOR_PEP517 = ("auditwheel>=6.4,<7", "wheel")
_PEP517_KEYS = (("build", "config_settings"), ("build", "source_sm"), ("wheel", "external"))


@dataclass(frozen=True)
class Project:
    recipe: Recipe
    recipe_path: Path
    lock_path: Path
    folder: Path
    declared: Declared
    metadata: "StandardMetadata | None"  # None where the project's own backend writes it.

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def version(self) -> str:
        return self.declared.version

    @property
    def build_requires(self) -> tuple[str, ...]:
        """Less torch, which the matrix chooses."""
        ours = _FOR_PEP517 if self.recipe.build.backend == "pep517" else [f"tilelang=={TILELANG_VERSION}"]
        lines = [*self.declared.system.requires, *self.recipe.build.requires, *ours]
        return tuple(sorted({str(each) for each in valid_requirements(lines) if not is_torch(each)}))


class NoRecipeError(UsageError):
    pass


class _Pointer(Struct):
    recipe: Text


def load_project(given: str | os.PathLike[str] | None = None, env: Mapping[str, str] | None = None) -> Project:
    """`given` is a recipe, a pyproject.toml or a folder with either. `env` adds to the recipe's."""
    file, table = _find(Path(given or "."))
    recipe = file.decode(Recipe, RECIPE_VERSION, table)
    folder = (file.path.parent / recipe.project.path).resolve()
    wanted = BUILD_FILES if recipe.build.backend == "pep517" else BUILD_FILES[:1]
    if not any((folder / name).is_file() for name in wanted):
        fix = "point project.path at the project's folder, which needs a [project] table with a name and version"
        raise file.error(
            (*table, "project", "path"),
            f"{folder} has no {' or '.join(wanted)}",
            'set build.backend = "pep517"' if (folder / "setup.py").is_file() else fix,
        )
    declared, metadata = describe(folder, recipe)
    recipe = _Resolver(file, table, recipe).resolve(folder, declared.name, env or {})
    lock = file.path.with_name("kbuild.lock") if table else file.path.with_suffix(".lock")
    return Project(recipe, file.path.absolute(), lock.absolute(), folder, declared, metadata)


def describe(folder: Path, recipe: Recipe) -> tuple[Declared, "StandardMetadata | None"]:
    if recipe.build.backend == "pep517":
        return read_declared(folder), None
    from kbuild.recipe.metadata import read_metadata

    metadata = read_metadata(folder)
    return Declared(metadata.name, str(metadata.version), BuildSystem(()), tuple(metadata.dependencies)), metadata


def _find(path: Path) -> tuple[TomlFile, Key]:
    if path.is_dir():
        found = next((path / name for name in (RECIPE_FILE, "pyproject.toml") if (path / name).exists()), None)
        if found is None:
            raise _no_recipe(path)
        path = found
    file = TomlFile(path, "recipe")
    if path.name != "pyproject.toml":
        return file, ()
    tools = file.data.get("tool")
    table = tools.get("kbuild") if isinstance(tools, dict) else None
    if table is None:
        raise _no_recipe(path.parent)
    if isinstance(table, dict) and "recipe" in table:
        pointer = file.decode(_Pointer, RECIPE_VERSION, ("tool", "kbuild"))
        return TomlFile(path.parent / pointer.recipe, "recipe"), ()
    return file, ("tool", "kbuild")


def _no_recipe(folder: Path) -> NoRecipeError:
    return NoRecipeError(
        f"no recipe: neither {RECIPE_FILE} nor [tool.kbuild] in pyproject.toml",
        where=folder.absolute(),
        fix="pass --recipe FILE, or run `kbuild init`, in an existing project or an empty folder",
    )


class _Resolver:
    def __init__(self, file: TomlFile, table: Key, recipe: Recipe) -> None:
        self._file, self._table, self._recipe = file, table, recipe

    def resolve(self, folder: Path, name: str, env: Mapping[str, str]) -> Recipe:
        recipe = self._recipe
        self._check()
        self._check_kernels()
        suites = {}
        for suite, (args, timeout) in DEFAULT_SUITES.items():
            given = recipe.tests.suites.get(suite, Suite())
            suites[suite] = Suite(args=args if given.args is None else given.args, timeout=given.timeout or timeout)
        return structs.replace(
            recipe,
            # A manifest must not hold this machine's paths.
            project=structs.replace(recipe.project, path=".", packages=self._packages(folder, name)),
            matrix=self._matrix(),
            build=structs.replace(recipe.build, env=dict(sorted({**recipe.build.env, **env}.items()))),
            tests=structs.replace(recipe.tests, path=self._inside(recipe.tests.path, "tests", "path"), suites=suites),
        )

    def _error(self, key: Key, message: str, fix: str) -> UsageError:
        return self._file.error((*self._table, *key), message, fix)

    def _check(self) -> None:
        recipe = self._recipe
        for name in {"all", "auto"} & recipe.families.keys():
            raise self._error(("families", name), f"'{name}' has a meaning of its own in --sm", "rename the family")
        for torch in recipe.matrix.torch:
            if recipe.build.abi == "stable" and numbers(torch) < numbers(recipe.build.torch_target):
                raise self._error(
                    ("matrix", "torch"),
                    f"torch {torch} is older than the stable ABI's target, {recipe.build.torch_target}",
                    'use a later torch, lower build.torch_target, or set build.abi = "classic"',
                )
        for table, lines in (("tests", recipe.tests.requires), ("build", recipe.build.requires)):
            for index, line in enumerate(lines):
                if not valid_requirements([line]):
                    key = (table, "requires", index)
                    raise self._error(key, f"'{line}' is not a requirement", "write it as for pip: numpy>=2")
        foreign = (
            _PEP517_KEYS if recipe.build.backend == "cmake" else [("project", "packages"), ("tilelang", "kernels")]
        )
        for table, name in (*foreign, *([] if recipe.runs_python else [("build", "requires")])):
            if getattr(getattr(recipe, table), name):
                message = f"{table}.{name} has no effect with the {recipe.build.backend} backend"
                raise self._error((table, name), message, "remove it, or change build.backend")

    def _check_kernels(self) -> None:
        recipe, known = self._recipe, known_families(self._recipe)
        if recipe.tilelang.kernels and min(map(numbers, (recipe.build.torch_target, *recipe.matrix.torch))) < (2, 10):
            raise self._error(
                ("tilelang",), "TileLang operators need torch 2.10", "raise build.torch_target and matrix.torch"
            )
        for name in recipe.tilelang.devices:
            if name not in known and not name.isdigit():
                raise self._error(
                    ("tilelang", "devices", name), f"there is no family '{name}'", suggestion(name, known)
                )
        for name, kernel in recipe.tilelang.kernels.items():
            key = ("tilelang", "kernels", name)
            for index, each in enumerate(kernel.sets):
                for family in set(each.families) - known.keys():
                    where = (*key, "sets", index, "families")
                    raise self._error(where, f"there is no family '{family}'", suggestion(family, known))
            for selector in kernel.select:
                kinds = {type((kernel.args | each.args).get(selector)) for each in kernel.sets or [ArgumentSet()]}
                if len(kinds) > 1 or not kinds <= {bool, int, float, str}:
                    message = f"every set must give {selector}, and as the same kind of single value"
                    raise self._error((*key, "select"), message, "add it to the args of each")

    def _family(self, text: str, *key: str | int) -> str:
        known = known_families(self._recipe)
        if (name := family_for(text, known)) is None:
            fix = suggestion(text, [*known, *gpus.NVIDIA_NAMES])
            if not fix.endswith("?") or text[0].isdigit():
                fix = f"use one of {', '.join(known)}, or define it under [families]"
            raise self._error(("matrix", *key), f"no SM family fits '{text}'", fix)
        return name

    def _matrix(self) -> Matrix:
        matrix = self._recipe.matrix
        families = {self._family(text, "sm", index) for index, text in enumerate(matrix.sm)}
        matrix = structs.replace(
            matrix,
            sm=tuple(sorted(families, key=lambda name: (numbers(name), name))),
            cpu=matrix.cpu or (platform.machine(),),
            exclude=tuple(
                structs.replace(rule, sm=rule.sm and self._family(rule.sm, "exclude", index, "sm"))
                for index, rule in enumerate(matrix.exclude)
            ),
        )
        for index, rule in enumerate(matrix.exclude):
            for axis, value in structs.asdict(rule).items():
                # Which CPUs a recipe lists may depend on the machine.
                if value is not None and axis != "cpu" and value not in getattr(matrix, axis):
                    message = f"the exclusion names {axis} {value}, which is not in the matrix"
                    raise self._error(
                        ("matrix", "exclude", index, axis), message, suggestion(value, getattr(matrix, axis))
                    )
        return matrix

    def _inside(self, path: str, *key: str | int) -> str:
        plain = os.path.normpath(path)
        if plain == "." or Path(plain).is_absolute() or ".." in Path(plain).parts:
            raise self._error(key, f"'{path}' is not a folder within the project", "give a path from project.path")
        return plain

    def _packages(self, folder: Path, name: str) -> tuple[str, ...]:
        if self._recipe.build.backend == "pep517":
            return ()
        given = self._recipe.project.packages
        packages = tuple(self._inside(path, "project", "packages", index) for index, path in enumerate(given))
        candidates = [parent + import_name(name) for parent in ("", "python/", "src/")]
        found = packages or [path for path in candidates if (folder / path / "__init__.py").is_file()][:1]
        for path in found or candidates[:1]:
            if not (folder / path / "__init__.py").is_file() or not Path(path).name.isidentifier():
                raise self._error(
                    ("project", "packages"),
                    f"there is no Python package at {folder / path}",
                    "list the folders that hold an __init__.py in project.packages",
                )
        return tuple(found)
