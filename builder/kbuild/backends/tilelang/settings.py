"""Checks a recipe's `[tilelang]` table, before anything is downloaded."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kbuild.errors import UsageError, suggestion
from kbuild.model.cells import known_families
from kbuild.model.recipe import ArgumentSet, Recipe
from kbuild.model.tilelang import VERSIONS
from kbuild.recipe.declared import valid_requirements
from kbuild.recipe.find import RecipeFile
from kbuild.workspace.job import Job


def check_table(file: RecipeFile, recipe: Recipe) -> None:
    """Refuse a `[tilelang]` table that names an unknown version or family, or a selector that some set lacks."""
    _check_version(file, recipe)
    if recipe.tilelang.specialisations:
        _check_list(file, recipe)
    known = known_families(recipe)
    for name in recipe.tilelang.devices:
        if name not in known and not name.isdigit():
            raise file.error(("tilelang", "devices", name), f"there is no family '{name}'", suggestion(name, known))
    for name, kernel in recipe.tilelang.kernels.items():
        key = ("tilelang", "kernels", name)
        for index, argument_set in enumerate(kernel.sets):
            for family in argument_set.families:
                if family not in known:
                    where = (*key, "sets", index, "families")
                    raise file.error(where, f"there is no family '{family}'", suggestion(family, known))
        arguments = [kernel.args | argument_set.args for argument_set in kernel.sets or [ArgumentSet()]]
        for selector in kernel.select:
            kinds = {type(given.get(selector)) for given in arguments}
            if len(kinds) > 1 or not kinds <= {bool, int, float, str}:
                message = f"every set must give {selector}, and as the same kind of single value"
                raise file.error((*key, "select"), message, "add it to the args of each set")


def _check_version(file: RecipeFile, recipe: Recipe) -> None:
    version = recipe.tilelang.version
    if version not in VERSIONS:
        message = f"kbuild cannot build with tilelang {version}, because it depends on each version's internals"
        raise file.error(("tilelang", "version"), message, f"use one of: {', '.join(VERSIONS)}")
    is_used = recipe.tilelang.kernels or recipe.tilelang.specialisations
    if is_used and (conflict := _conflict(valid_requirements(recipe.build.requires), version)):
        raise file.error(("build", "requires"), *conflict)


def _check_list(file: RecipeFile, recipe: Recipe) -> None:
    key = ("tilelang", "specialisations")
    path = PurePosixPath(recipe.tilelang.specialisations or "")
    if path.is_absolute() or ".." in path.parts or path.suffix != ".py":
        raise file.error(key, f"'{path}' is not a Python file within the project", "give its path from project.path")
    if recipe.build.gpu_code == "jit":
        raise file.error(key, 'a project with build.gpu_code = "jit" compiles no kernels', "remove one of the two")


def _conflict(requirements: Iterable[Requirement], version: str) -> tuple[str, str] | None:
    """Return a message and a fix, if one of these requirements excludes this version of TileLang."""
    for requirement in requirements:
        if canonicalize_name(requirement.name) == "tilelang" and version not in requirement.specifier:
            fitting = list(requirement.specifier.filter(VERSIONS))
            fix = f"kbuild builds only with tilelang {', '.join(VERSIONS)}, so the requirement must allow one of those"
            if fitting:
                fix = f'set tilelang.version = "{fitting[-1]}"'
            return f"the project requires {requirement}, and the recipe builds with tilelang {version}", fix
    return None


def check_package(job: Job) -> None:
    """Refuse a package whose list is missing, or which does not allow the recipe's TileLang."""
    project = job.project
    name = PurePosixPath(job.recipe.tilelang.specialisations or "")
    if f"{project.prefix}{name}" not in job.sources.files:
        fix = "write it, or let `kbuild record -- COMMAND` write it from a run of your program or tests"
        if (project.folder / name).is_file():
            fix = "check project.include and project.exclude"
        where = f"{project.recipe_path}: tilelang.specialisations"
        raise UsageError(f"the build does not see {name}", where=where, fix=fix)
    if conflict := _conflict(project.declared.dependencies, job.recipe.tilelang.version):
        raise UsageError(conflict[0], where=project.recipe_path, fix=conflict[1])


def check_factories(job: Job) -> None:
    for name, kernel in job.recipe.tilelang.kernels.items():
        file = kernel.factory.rpartition(":")[0]
        if file.endswith(".py") and job.project.prefix + file.removeprefix("./") not in job.sources.files:
            where = f"{job.project.recipe_path}: tilelang.kernels.{name}.factory"
            fix = "give its path from the project's folder, and list it in project.include"
            raise UsageError(f"the build does not see {file}", where=where, fix=fix)
