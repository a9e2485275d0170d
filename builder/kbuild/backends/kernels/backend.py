"""The kernels backend: kbuild writes a CMake project from build.toml, and builds it as the cmake backend does."""

from pathlib import Path

from kbuild import shipped
from kbuild.backends.base import Backend, Built, tool_versions
from kbuild.backends.cmake.backend import compile_and_install, package_files
from kbuild.backends.cmake.configure import configure
from kbuild.backends.kernels.cmake_lists import cmake_lists
from kbuild.backends.kernels.metadata import dist_info_files, licence_files, requirements_of
from kbuild.backends.kernels.settings import check_job, resolved
from kbuild.backends.kernels.units import plan_units, source_archs
from kbuild.model.build_toml import BUILD_TOML, BuildToml
from kbuild.model.events import Notice
from kbuild.model.recipe import Recipe
from kbuild.recipe.build_toml import BuildFile, read_build_toml
from kbuild.recipe.find import RecipeFile
from kbuild.recipe.project import BuildSystem, Declared
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.job import Job
from kbuild.workspace.postlink import staged_files, strip_binaries
from kbuild.workspace.workspace import Workspace

_SHIPPED = ("kernels/KbuildKernels.cmake", "kernels/torch-ext/registration.h", "kernels/no-python/Python.h")


class Kernels(Backend):
    project_files = (BUILD_TOML,)
    own_keys = ()

    def resolve(self, file: RecipeFile, recipe: Recipe, folder: Path) -> Recipe:
        return resolved(file, recipe, read_build_toml(folder).build)

    def describe(self, folder: Path, recipe: Recipe) -> Declared:
        return declared_by(read_build_toml(folder))

    def python_requires(self, recipe: Recipe) -> tuple[str, ...]:
        return ()

    def check(self, job: Job) -> None:
        check_job(job, read_build_toml(job.project.folder))

    def prepare(self, workspace: Workspace) -> Workspace:
        workspace.ship("Kbuild.cmake", "KbuildProject.cmake", "KbuildTorch.cmake", *_SHIPPED)
        namespace = _namespace(workspace.job)
        header = f"#undef TORCH_EXTENSION_NAME\n#define TORCH_EXTENSION_NAME {namespace}\n"
        workspace.put_tool("kernels/namespace.h", header.encode())
        module = (shipped.FOLDER / "kernels/ops.py").read_text().replace("@NAMESPACE@", namespace)
        workspace.put_tool("kernels/_ops.py", module.encode())
        return workspace

    def configure_only(self, workspace: Workspace) -> None:
        units = plan_units(read_build_toml(_sources(workspace)).build, workspace.job.cell)
        configure(self.prepare(workspace), generated=cmake_lists(workspace, units))

    def build(self, workspace: Workspace) -> Built:
        job = workspace.job
        read = read_build_toml(_sources(workspace))
        build = read.build
        _say_what_is_left_out(workspace, read)
        self.configure_only(workspace)
        compiled = compile_and_install(workspace)
        (library,) = staged_files(workspace).values()
        symbols = strip_binaries(workspace, [library])
        generated = {
            f"{build.package}/{_namespace(job)}.so": library,
            f"{build.package}/_ops.py": workspace.folder / "tools/kernels/_ops.py",
        }
        return Built(
            job=job,
            files=_python_files(workspace, build) | generated,
            dist_info=dist_info_files(build, _sources(workspace)),
            guarded_packages=(build.package,),
            imports=(build.package,),
            source_archs=source_archs(plan_units(build, job.cell), job.cell),
            tool_versions=tool_versions(workspace, "cmake/kbuild-tools.txt"),
            symbols=symbols,
            compiled=compiled,
            unresolved_symbols=job.cell.python is not None,
        )


def declared_by(read: BuildFile) -> Declared:
    build = read.build
    folder = read.file.path.parent
    if not (folder / build.package_folder / "__init__.py").is_file():
        message = f"there is no Python package at {folder / build.package_folder}"
        raise read.file.error(("general", "name"), message, "give that folder an __init__.py, or correct the name")
    return Declared(
        name=build.general.name,
        version=str(build.general.version),
        system=BuildSystem(requires=()),
        dependencies=tuple(requirements_of(build)),
        essential_files=(f"{build.package_folder}/__init__.py",),
        metadata_files=(BUILD_TOML, *licence_files(folder)),
    )


def _sources(workspace: Workspace) -> Path:
    """The copy of the project that is compiled, which an edit during the build cannot change."""
    return workspace.folder / "src" / workspace.job.project.prefix


def _namespace(job: Job) -> str:
    """torch lets only one library have a namespace, and `kernels` may load two versions of a kernel in one process.

    The cells of one version share the name, so that a program which torch has exported runs with any of them.
    """
    project = job.project
    tests = f"{project.prefix}{job.recipe.tests.path}/"
    files = {name: file.sha256 for name, file in job.sources.files.items() if not name.startswith(tests)}
    settings = (project.recipe.build.env, project.recipe.build.defines, project.recipe.sources, job.cell.profile)
    return f"_{project.name.replace('-', '_')}_cuda_{digest_of(files, project.version, settings)[:10]}"


def _python_files(workspace: Workspace, build: BuildToml) -> dict[str, Path]:
    suffixes = tuple(f".{extension}" for extension in ("py", "pyi", *build.torch.pyext))
    return {name: path for name, path in package_files(workspace).items() if name.endswith(suffixes)}


def _say_what_is_left_out(workspace: Workspace, read: BuildFile) -> None:
    cell = workspace.job.cell
    notify = workspace.session.notify
    if read.other_backends:
        notify(Notice(f"{cell.id}: left out the code for {', '.join(read.other_backends)}, since kbuild builds CUDA"))
    for name, kernel in read.build.kernel.items():
        if name not in read.build.kernels_for(cell.cuda):
            notify(Notice(f"{cell.id}: left out the kernel {name}, which needs CUDA {kernel.cuda_minver}"))
