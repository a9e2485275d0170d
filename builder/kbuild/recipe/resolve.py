"""Resolves a recipe: fills in every default, and checks every name that one key takes from another."""

import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from msgspec import structs
from packaging.version import InvalidVersion, Version

from kbuild.errors import UsageError, suggestion
from kbuild.formats.toml import Key
from kbuild.model import gpus
from kbuild.model.arch import JIT
from kbuild.model.cells import family_for, known_families, matrix_families
from kbuild.model.recipe import DEFAULT_SUITES, Benchmarks, Cpu, Family, Matrix, Recipe, Suite, Tests
from kbuild.model.versions import numbers
from kbuild.recipe.declared import valid_requirements
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.third_party import resolve_source


def resolve(file: RecipeFile, recipe: Recipe, env: Mapping[str, str], cpus: Sequence[str] = ()) -> Recipe:
    """`env` and `cpus` hold the values of --env and --cpu."""
    _check_env(env)
    _check_requirements(file, ("tests", "requires"), recipe.tests.requires)
    _check_requirements(file, ("tests", "optional"), recipe.tests.optional)
    _check_requirements(file, ("build", "requires"), recipe.build.requires)
    _check_accepted_versions(file, recipe)
    for name in ("all", "auto", JIT):
        if name in recipe.families:
            raise file.error(("families", name), f"'{name}' has a meaning of its own in --sm", "rename the family")
    folder = (file.file.path.parent / recipe.project.path).resolve()
    recipe = structs.replace(recipe, families=_resolve_families(file, recipe, env))
    return structs.replace(
        recipe,
        # The resolved recipe goes into the manifest, which must not hold this machine's paths.
        project=structs.replace(recipe.project, path=".", root=_resolve_root(file, recipe, folder)),
        sources={name: resolve_source(file, name, source, folder) for name, source in recipe.sources.items()},
        matrix=_resolve_matrix(file, recipe, cpus),
        build=structs.replace(recipe.build, env=dict(sorted({**recipe.build.env, **env}.items()))),
        tests=_resolve_tests(file, recipe.tests, folder),
    )


def folder_in_project(file: RecipeFile, key: Key, path: str) -> str:
    normal = os.path.normpath(path)
    if normal == "." or Path(normal).is_absolute() or ".." in Path(normal).parts:
        raise file.error(key, f"'{path}' is not a folder within the project", "give a path from project.path")
    return normal


def _resolve_root(file: RecipeFile, recipe: Recipe, folder: Path) -> str | None:
    if recipe.project.root is None:
        return None
    root = (file.file.path.parent / recipe.project.root).resolve()
    if not folder.is_relative_to(root):
        fix = f"name a folder above {folder}, by its path from the recipe"
        raise file.error(("project", "root"), f"{root} does not hold the project", fix)
    return None if root == folder else os.path.relpath(root, folder)


def _resolve_families(file: RecipeFile, recipe: Recipe, env: Mapping[str, str]) -> dict[str, Family]:
    families = {}
    for name, family in recipe.families.items():
        archs = family.archs or gpus.FAMILIES.get(name)
        if not archs:
            fix = f"add archs = [...], or use a built-in family: {', '.join(gpus.FAMILIES)}"
            raise file.error(("families", name, "archs"), f"the family '{name}' has no architectures", fix)
        own = {variable: value for variable, value in family.env.items() if variable not in env}  # --env wins.
        families[name] = structs.replace(family, archs=archs, env=own)
    return families


def _check_env(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if not (name.isascii() and name.isidentifier()) or "\0" in value:
            raise UsageError(f"'{name}' is not a variable's name", where="--env", fix="write --env NAME=VALUE")
        # Python decodes command-line bytes that are not UTF-8 into these code points.
        if any("\ud800" <= character <= "\udfff" for character in value):
            raise UsageError(f"the value of {name} is not UTF-8", where="--env", fix="give it as UTF-8")


def _check_requirements(file: RecipeFile, key: Key, lines: tuple[str, ...]) -> None:
    for index, line in enumerate(lines):
        if not valid_requirements([line]):
            raise file.error((*key, index), f"'{line}' is not a requirement", "write it as for pip: numpy>=2")


def _check_accepted_versions(file: RecipeFile, recipe: Recipe) -> None:
    for index, entry in enumerate(recipe.accepted_regressions):
        try:
            Version(entry.version or "0")
        except InvalidVersion:
            key = ("accepted_regressions", index, "version")
            raise file.error(key, f"'{entry.version}' is not a version", 'name one release, such as "1.3.0"') from None


def _resolve_tests(file: RecipeFile, tests: Tests, folder: Path) -> Tests:
    suites = {}
    for name, (args, timeout) in DEFAULT_SUITES.items():
        given = tests.suites.get(name, Suite())
        suites[name] = Suite(args=args if given.args is None else given.args, timeout=given.timeout or timeout)
    if 0 < tests.kernel_coverage < 1:
        fix = f"it is a percentage, so write {100 * tests.kernel_coverage:g}"
        raise file.error(("tests", "kernel_coverage"), f"{tests.kernel_coverage:g}% demands almost nothing", fix)
    if tests.kernel_coverage and not tests.observe_kernels:
        message = "the kernel coverage cannot be known while observe_kernels is false"
        raise file.error(("tests", "kernel_coverage"), message, "remove one of them")
    tests = structs.replace(tests, path=folder_in_project(file, ("tests", "path"), tests.path), suites=suites)
    return structs.replace(tests, benchmarks=_resolve_benchmarks(file, tests, folder))


def _resolve_benchmarks(file: RecipeFile, tests: Tests, folder: Path) -> Benchmarks:
    if tests.benchmarks.path is None:
        return tests.benchmarks
    path = os.path.normpath(tests.benchmarks.path)
    is_outside = path == "." or Path(path).is_absolute() or ".." in Path(path).parts
    if is_outside or ((folder / tests.path).is_dir() and not (folder / tests.path / path).exists()):
        fix = f'for benchmarks in {tests.path}/benchmarks, write path = "benchmarks". If there are none, remove the key'
        raise file.error(("tests", "benchmarks", "path"), f"{tests.path}/ has no '{tests.benchmarks.path}'", fix)
    return structs.replace(tests.benchmarks, path=path)


def _resolve_matrix(file: RecipeFile, recipe: Recipe, cpus: Sequence[str]) -> Matrix:
    for cpu in cpus:
        if cpu not in get_args(Cpu):
            raise UsageError(f"kbuild does not build for a CPU named '{cpu}'", fix="use x86_64, or aarch64 for Arm")
    families = {_family(file, recipe, ("matrix", "sm", index), text) for index, text in enumerate(recipe.matrix.sm)}
    matrix = structs.replace(
        recipe.matrix,
        sm=tuple(sorted(families, key=lambda name: (name == "all", numbers(name), name))),
        cpu=recipe.matrix.cpu or tuple(dict.fromkeys(cpus or [platform.machine()])),
    )
    rules = []
    for index, rule in enumerate(matrix.exclude):
        key = ("matrix", "exclude", index)
        if rule.sm:
            rule = structs.replace(rule, sm=_family(file, recipe, (*key, "sm"), rule.sm))
        # The CPU is not checked, because the CPUs of the matrix may depend on the machine.
        for axis in ("sm", "cuda", "torch", "python"):
            value = getattr(rule, axis)
            listed = matrix_families(structs.replace(recipe, matrix=matrix)) if axis == "sm" else getattr(matrix, axis)
            if value is not None and value not in listed:
                message = f"the exclusion names {axis} {value}, which is not in the matrix"
                raise file.error((*key, axis), message, suggestion(value, listed) if listed else "remove it")
        rules.append(rule)
    return structs.replace(matrix, exclude=tuple(rules))


def _family(file: RecipeFile, recipe: Recipe, key: Key, text: str) -> str:
    if text == "all" and key[:2] == ("matrix", "sm"):
        return text
    known = known_families(recipe)
    if name := family_for(text, known):
        return name
    fix = f"use one of {', '.join(known)}, or define it under [families]"
    if not text[0].isdigit():  # A number that is close to another is rarely a typing mistake.
        fix = suggestion(text, [*known, *gpus.NVIDIA_NAMES], otherwise=fix)
    raise file.error(key, f"no SM family fits '{text}'", fix)
