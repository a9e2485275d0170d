"""The pep517 backend: the project's own build makes a wheel in the sandbox, and kbuild finishes it."""

import contextlib
import functools
from pathlib import Path

from msgspec import structs
from packaging.requirements import Requirement

from kbuild.backends.base import Backend, Built, tool_versions
from kbuild.backends.pep517 import causes, contents, environment, libraries
from kbuild.backends.tilelang.package import add_kernels
from kbuild.backends.tilelang.settings import check_package, check_table
from kbuild.errors import FailedError, KbuildError
from kbuild.model.recipe import Recipe
from kbuild.model.tilelang import requirements_of
from kbuild.model.wheel_facts import WheelFacts
from kbuild.recipe.declared import BUILD_FILES, read_declared, valid_requirements
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import Declared
from kbuild.recipe.scm import VERSION_VARIABLES, version_from_git
from kbuild.wheel.layout import import_names, own_packages
from kbuild.workspace.job import Job
from kbuild.workspace.postlink import binaries_among, staged_files, strip_binaries
from kbuild.workspace.sdists import ship_hook_caller
from kbuild.workspace.supervise import BuildFailure, run_build
from kbuild.workspace.third_party import IncompleteLockError
from kbuild.workspace.venv import VENV, provide_python
from kbuild.workspace.workspace import Workspace


class Pep517(Backend):
    project_files = BUILD_FILES
    own_keys = (
        ("build", "config_settings"),
        ("build", "source_sm"),
        ("wheel", "external"),
        ("tilelang", "specialisations"),
    )
    writes_to_sources = True
    chooses_tags = True
    allows_jit = True

    def resolve(self, file: RecipeFile, recipe: Recipe, folder: Path) -> Recipe:
        check_table(file, recipe)
        is_given = recipe.project.version or recipe.build.env.keys() & VERSION_VARIABLES
        if is_given or not read_declared(folder).version_from_git:
            return recipe
        return structs.replace(recipe, project=structs.replace(recipe.project, version=version_from_git(folder)))

    def describe(self, folder: Path, recipe: Recipe) -> Declared:
        return read_declared(folder)

    def python_requires(self, recipe: Recipe) -> tuple[str, ...]:
        tilelang = requirements_of(recipe.tilelang.version) if recipe.tilelang.specialisations else ()
        # auditwheel bundles outside libraries. Older setup.py files import wheel without requiring it.
        return ("auditwheel>=6.4,<7", "wheel", *tilelang)

    def check(self, job: Job) -> None:
        environment.source_targets(job)
        if job.recipe.tilelang.specialisations:
            check_package(job)

    def prepare(self, workspace: Workspace) -> Workspace:
        workspace = environment.set_up(workspace, provide_python(workspace))
        environment.reset(workspace)
        return workspace

    def added_requirements(self, workspace: Workspace) -> list[Requirement]:
        project = workspace.job.project
        if not project.declared.may_add_requirements:
            return []
        prepared = self.prepare(workspace)
        self._run_driver(prepared, "requires")
        lines = [";".join([first, *rest]) for first, rest in workspace.read_table("requires.txt").items()]
        return workspace.job.framework.build_requires(valid_requirements(lines), project.folder)

    def configure_only(self, workspace: Workspace) -> None:
        self._run_driver(self.prepare(workspace).with_env({"KBUILD_STOP_AT_COMPILE": "1"}), "1")

    def _run_driver(self, workspace: Workspace, argument: str) -> None:
        result = workspace.run([f"{VENV}/bin/python", ship_hook_caller(workspace, "driver.py"), argument])
        if not result.ok and not (workspace.build_folder / "stopped").exists():
            raise causes.explain(workspace, BuildFailure("", result.tail(), result.stdout))

    def _explain(self, workspace: Workspace, failure: BuildFailure) -> KbuildError:
        """Before blaming the project, see whether its backend wants a package that the lock does not have."""
        error = causes.explain(workspace, failure)
        if workspace.job.hermetic and not failure.source and not isinstance(error, IncompleteLockError):
            with contextlib.suppress(FailedError):
                if unmet := workspace.job.unmet(self.added_requirements(workspace)):
                    return IncompleteLockError(workspace.job, ", ".join(unmet))
        return error

    def build(self, workspace: Workspace) -> Built:
        workspace.progress("starting the project's build")
        explain = functools.partial(self._explain, workspace)
        python = provide_python(workspace)
        without_wrappers = workspace
        workspace = environment.set_up(workspace, python)
        driver = ship_hook_caller(workspace, "driver.py")

        def start(jobs: int) -> list[str]:
            environment.reset(workspace)
            return [python.executable, driver, str(jobs)]

        compiled = run_build(workspace, start, explain)
        for note in workspace.read_table("notes.txt"):
            workspace.warn(note)

        tags = contents.unpack(workspace)
        job = contents.identify(workspace.job, staged_files(workspace), tags)
        first_imports = {}
        if job.recipe.tilelang.specialisations:
            added = add_kernels(without_wrappers, python, job)
            job = added.job
            first_imports = added.first_imports
            compiled = compiled.followed_by(added.compiled)

        workspace.progress("packing")
        staged = staged_files(workspace)
        plan = libraries.plan(workspace, job, python)
        symbols = strip_binaries(workspace, [*staged.values(), *plan.built_outside])
        libraries.apply(workspace, python, plan)
        files, dist_info = contents.split(job, staged_files(workspace))
        binaries = binaries_among(files, job.cell.cpu)
        guarded = own_packages(job.project.name, files, binaries) if job.recipe.wheel.guard else ()
        if job.recipe.wheel.guard and not guarded:
            workspace.warn("the wheel has no package with an __init__.py, so it gets no import guard")
        return Built(
            job=job,
            files=files,
            dist_info=dist_info,
            guarded_packages=guarded,
            first_imports=first_imports,
            imports=import_names(job.project.name, files, binaries),
            source_archs={name: targets.sass for name, targets in environment.source_targets(job).items()},
            tool_versions=tool_versions(workspace, "tools.txt"),
            symbols=symbols,
            compiled=compiled,
            unresolved_symbols=True,
        )

    def review(self, workspace: Workspace, wheel: WheelFacts) -> None:
        causes.check_gpu_code(workspace, wheel)
