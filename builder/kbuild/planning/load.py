"""Loads a project: its recipe is resolved, and then its backend and its framework have their say."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs
from packaging.version import InvalidVersion, Version

from kbuild.backends.choose import BACKENDS, backend_of
from kbuild.errors import UsageError
from kbuild.frameworks.choose import framework_of
from kbuild.model.forms import PathLike, Words, split
from kbuild.model.recipe import Recipe
from kbuild.recipe.declared import valid_requirements
from kbuild.recipe.find import NoRecipeError, RecipeFile, find_recipe, recipe_folder
from kbuild.recipe.project import Project
from kbuild.recipe.resolve import resolve


def load_project(given: PathLike | None = None, env: Mapping[str, str] | None = None, cpus: Words = ()) -> Project:
    """`given` is a recipe, a pyproject.toml or a folder with either.

    `env` is added to the recipe's variables. `cpus` is used if the recipe names no CPU, in place of this machine's.
    """
    file = find_recipe(Path(given or recipe_folder()))
    recipe = file.decode()
    folder = (file.file.path.parent / recipe.project.path).resolve()
    _check_folder(file, recipe, folder)
    recipe = resolve(file, recipe, env or {}, split(cpus))
    _refuse_idle_keys(file, recipe)
    recipe = backend_of(recipe).resolve(file, recipe, folder)
    framework_of(recipe).check_recipe(file, recipe)  # It comes last, because the backend may have chosen the ABI.
    return describe_project(recipe, folder, file.file.path.absolute(), file.lock_path)


def load_project_if_any(given: PathLike | None) -> Project | None:
    """For commands that also work outside a project. A recipe that the user named must exist."""
    try:
        return load_project(given)
    except NoRecipeError:
        if given is not None:
            raise
        return None


def with_version(project: Project, version: str | None) -> Project:
    """Apply --set-version. It goes into the resolved recipe, so the manifest has it and the wheel can be reproduced."""
    if version is None:
        return project
    recipe = structs.replace(project.recipe, project=structs.replace(project.recipe.project, version=version))
    return describe_project(recipe, project.folder, project.recipe_path, project.lock_path)


def describe_project(recipe: Recipe, folder: Path, recipe_path: Path, lock_path: Path) -> Project:
    """The project in `folder`, for a recipe that is already resolved."""
    backend = backend_of(recipe)
    declared = backend.describe(folder, recipe)
    if recipe.project.version is not None:
        declared = dataclasses.replace(declared, version=_checked_version(recipe.project.version))
    wanted = valid_requirements([*declared.system.requires, *recipe.build.requires, *backend.python_requires(recipe)])
    return Project(
        recipe=recipe,
        recipe_path=recipe_path,
        lock_path=lock_path,
        folder=folder,
        declared=declared,
        runs_python=_runs_python(recipe),
        build_requires=tuple(sorted(set(map(str, framework_of(recipe).build_requires(wanted, folder))))),
    )


def _checked_version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        fix = "give --set-version or project.version one that pip accepts, such as 1.3.0.dev20260131"
        raise UsageError(f"'{text}' is not a version", fix=fix) from None


def _runs_python(recipe: Recipe) -> bool:
    # A wheel that must find the CUDA libraries by itself needs patchelf, which is in the toolchain that has Python.
    return bool(backend_of(recipe).python_requires(recipe)) or not framework_of(recipe).supplies_cuda


def _check_folder(file: RecipeFile, recipe: Recipe, folder: Path) -> None:
    present = {path.name for path in folder.glob("*") if path.is_file()}
    fitting = [name for name, backend in BACKENDS.items() if present.intersection(backend.project_files)]
    if recipe.build.backend in fitting:
        return
    fix = "point project.path at the project's folder, which needs a [project] table with a name and version"
    if fitting:
        fix = f'set build.backend = "{fitting[0]}"'
    raise file.error(("project", "path"), f"{folder} has no {' or '.join(backend_of(recipe).project_files)}", fix)


def _refuse_idle_keys(file: RecipeFile, recipe: Recipe) -> None:
    """A key that would have no effect is a mistake that the user would not otherwise notice."""
    own = backend_of(recipe).own_keys
    idle = [key for backend in BACKENDS.values() for key in backend.own_keys if key not in own]
    if not _runs_python(recipe):
        idle.append(("build", "requires"))
    if recipe.build.gpu_code == "jit" and not backend_of(recipe).allows_jit:
        message = f"the {recipe.build.backend} backend compiles kernels ahead of time"
        raise file.error(("build", "gpu_code"), message, 'remove it, or set build.backend = "pep517"')
    for table, name in idle:
        if getattr(getattr(recipe, table), name):
            message = f"{table}.{name} has no effect with the {recipe.build.backend} backend"
            raise file.error((table, name), message, "remove it, or change build.backend")
