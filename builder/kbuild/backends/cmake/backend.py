"""The cmake backend: kbuild runs CMake and Ninja, and puts the wheel's contents together itself."""

import dataclasses
import functools
from pathlib import Path, PurePosixPath

from msgspec import structs

from kbuild.backends.base import Backend, Built, tool_versions
from kbuild.backends.causes import explained_failure
from kbuild.backends.cmake.configure import configure
from kbuild.backends.cmake.metadata import dist_info_files, metadata_files, read_project_table
from kbuild.backends.tilelang.generate import generate
from kbuild.backends.tilelang.settings import check_factories, check_table
from kbuild.errors import FailedError, KbuildError
from kbuild.model.cells import import_name
from kbuild.model.recipe import Recipe
from kbuild.model.tilelang import requirements_of
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import BuildSystem, Declared
from kbuild.recipe.resolve import folder_in_project
from kbuild.system.files import remove_tree
from kbuild.workspace.job import Job
from kbuild.workspace.postlink import staged_files, strip_binaries
from kbuild.workspace.supervise import BuildFailure, Compiled, run_build
from kbuild.workspace.workspace import Workspace


class CMake(Backend):
    project_files = ("pyproject.toml",)
    own_keys = (("project", "packages"), ("tilelang", "kernels"))

    def resolve(self, file: RecipeFile, recipe: Recipe, folder: Path) -> Recipe:
        check_table(file, recipe)
        key = ("project", "packages")
        packages = [folder_in_project(file, (*key, index), path) for index, path in enumerate(recipe.project.packages)]
        packages = packages or [_default_package(folder)]
        for path in packages:
            if not (folder / path / "__init__.py").is_file() or not Path(path).name.isidentifier():
                fix = "list the folders that hold an __init__.py in project.packages"
                raise file.error(key, f"there is no Python package at {folder / path}", fix)
        return structs.replace(recipe, project=structs.replace(recipe.project, packages=tuple(packages)))

    def describe(self, folder: Path, recipe: Recipe) -> Declared:
        metadata = read_project_table(folder)
        return Declared(
            name=metadata.name,
            version=str(metadata.version),
            system=BuildSystem(requires=()),
            dependencies=tuple(metadata.dependencies),
            essential_files=("CMakeLists.txt", *(f"{package}/__init__.py" for package in recipe.project.packages)),
            metadata_files=metadata_files(metadata, folder),
        )

    def python_requires(self, recipe: Recipe) -> tuple[str, ...]:
        return requirements_of(recipe.tilelang.version) if recipe.tilelang.kernels else ()

    def check(self, job: Job) -> None:
        check_factories(job)

    def prepare(self, workspace: Workspace) -> Workspace:
        workspace.ship("Kbuild.cmake", "KbuildProject.cmake", "KbuildTorch.cmake")
        return workspace

    def configure_only(self, workspace: Workspace) -> None:
        if workspace.job.recipe.tilelang.kernels:
            generate(workspace)
        configure(self.prepare(workspace))

    def build(self, workspace: Workspace) -> Built:
        job = workspace.job
        self.configure_only(workspace)
        compiled = compile_and_install(workspace)
        installed = staged_files(workspace)
        symbols = strip_binaries(workspace, installed.values())
        # Take the copy of the sources that was compiled, so that an edit during the build cannot slip in.
        sources = workspace.folder / "src" / job.project.prefix
        python_files = package_files(workspace)
        if clashing := python_files.keys() & installed.keys():
            raise FailedError(
                f"the build installs {min(clashing)}, and the Python package has that file already",
                fix="delete the one in the package if an earlier build left it, or list it in project.exclude",
            )
        packages = tuple(PurePosixPath(package).name for package in job.recipe.project.packages)
        return Built(
            job=dataclasses.replace(job, interpreter=_abi3_tags(job, installed)),
            files=python_files | installed,
            dist_info=dist_info_files(sources),
            guarded_packages=packages,
            imports=packages,
            source_archs=workspace.read_table("cmake/kbuild-sources.txt"),
            tool_versions=tool_versions(workspace, "cmake/kbuild-tools.txt"),
            symbols=symbols,
            compiled=compiled,
            # kbuild's CMake module links a stable library with --no-undefined, which a Python module cannot be.
            unresolved_symbols=job.cell.python is not None,
        )


def _default_package(folder: Path) -> str:
    name = import_name(read_project_table(folder).name)
    for path in (name, f"python/{name}", f"src/{name}"):
        if (folder / path / "__init__.py").is_file():
            return path
    return name


def compile_and_install(workspace: Workspace) -> Compiled:
    compiled = run_build(workspace, functools.partial(_start, workspace), functools.partial(_explain, workspace))
    workspace.progress("packing")
    return compiled


def _start(workspace: Workspace, jobs: int) -> list[str]:
    remove_tree(workspace.build_folder / "stage")
    return [workspace.tools.runner.tool("ninja"), "-C", "cmake", "-v", f"-j{jobs}", "install"]


def _explain(workspace: Workspace, failure: BuildFailure) -> KbuildError:
    message = f"{failure.source} did not compile" if failure.source else "the build failed"
    return explained_failure(workspace, message, failure.message)


def package_files(workspace: Workspace) -> dict[str, Path]:
    project = workspace.job.project
    files = {}
    for package in project.recipe.project.packages:
        folder = project.prefix + package
        for name in workspace.sources.files:
            if name.startswith(f"{folder}/"):
                files[PurePosixPath(package).name + name.removeprefix(folder)] = workspace.folder / "src" / name
    return files


def _abi3_tags(job: Job, installed: dict[str, Path]) -> str | None:
    """A module for Python's limited API needs at least the Python whose headers it was compiled against."""
    if job.python and job.cell.python is None and any(name.endswith(".abi3.so") for name in installed):
        return f"cp{job.python.replace('.', '')}-abi3"
    return None
