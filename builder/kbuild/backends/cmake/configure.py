"""Configures a cell's CMake build. It starts afresh whenever an old CMake cache could change the result."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from kbuild.backends.causes import cmake_error, explained_failure
from kbuild.backends.cmake import reuse
from kbuild.backends.cmake.probes import start_from_probes
from kbuild.model import sandbox as paths
from kbuild.model.cells import known_families
from kbuild.workspace.budget import Claim
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.helpers import LAUNCHER
from kbuild.workspace.postlink import BUILD_ID_MARK
from kbuild.workspace.venv import provide_python
from kbuild.workspace.workspace import Workspace

_CMAKE_PEAK = 300 << 20
_GENERATED = "project"
_HOST_SETTINGS = ("CC", "CXX", "CUDAHOSTCXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


def configure(workspace: Workspace, generated: str | None = None) -> None:
    """Run CMake, unless the build folder was configured from the same inputs.

    `generated` is the text of a CMakeLists.txt to use in place of the project's. It must read none of the sources.
    """
    where = workspace.job.project.folder / "CMakeLists.txt"
    cmake_lists = workspace.folder / "src" / workspace.job.project.prefix / "CMakeLists.txt"
    top = workspace.project_path
    if generated:
        workspace.put_tool(f"{_GENERATED}/CMakeLists.txt", generated.encode())
        where = cmake_lists = workspace.folder / "tools" / _GENERATED / "CMakeLists.txt"
        top = f"{workspace.path(paths.TOOLS)}/{_GENERATED}"
    options = _cmake_options(workspace)
    arguments = [*options, "-S", top, "-B", f"{workspace.path(paths.BUILD)}/cmake"]
    key = digest_of(_configuration_key(workspace, arguments), generated)
    session = workspace.session
    if session.use_cache and reuse.restore(workspace, key):
        return
    with session.budget.slot(Claim(_CMAKE_PEAK), session.cancel):
        workspace.progress("configuring")
        workspace.empty_build()
        start_from_probes(workspace, options, cmake_lists)
        # The tracer is for this machine's CPU, so an emulated program could not load it.
        result, trace = (workspace.run(arguments), None) if workspace.job.is_cross else workspace.run_traced(arguments)
    if not result.ok:
        output = cmake_error(result.stdout) or result.tail()
        raise explained_failure(workspace, "CMake could not configure the project", output, where=where)
    reuse.remember(workspace, key, () if generated else reuse.sources_read(workspace, trace))


def _cmake_options(workspace: Workspace) -> list[str]:
    runner = workspace.tools.runner
    build = workspace.path(paths.BUILD)
    tools = workspace.path(paths.TOOLS)
    launcher = [f"{tools}/{LAUNCHER}", tools]
    variables: dict[str, str | Sequence[str]] = {
        "CMAKE_BUILD_TYPE": "Release",
        **_python_variables(workspace),
        **workspace.job.recipe.build.defines,
        "CMAKE_INSTALL_PREFIX": f"{build}/stage",
        "CMAKE_MAKE_PROGRAM": runner.tool("ninja"),
        "CMAKE_MODULE_PATH": tools,
        "CMAKE_PROJECT_INCLUDE": f"{tools}/KbuildProject.cmake",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        **{f"CMAKE_{language}_COMPILER_LAUNCHER": launcher for language in ("C", "CXX", "CUDA")},
        **_cell_variables(workspace),
        **workspace.tools.sdk.cmake_variables(),
    }
    arguments = [runner.tool("cmake"), "-G", "Ninja", "--no-warn-unused-cli"]
    for name, value in variables.items():
        arguments.append(f"-D{name}:STRING={value if isinstance(value, str) else ';'.join(value)}")
    return arguments


def _python_variables(workspace: Workspace) -> dict[str, str | Sequence[str]]:
    """These let `find_package` find Python, and the CMake packages that build.requires installs."""
    if not workspace.job.project.runs_python:
        return {}
    python = provide_python(workspace)
    executables = dict.fromkeys(("Python_EXECUTABLE", "Python3_EXECUTABLE"), python.executable)
    return {**executables, "CMAKE_PREFIX_PATH": python.package_folders}


def _cell_variables(workspace: Workspace) -> dict[str, str | Sequence[str]]:
    job = workspace.job
    cell = job.cell
    families = known_families(job.recipe)
    archs = [*(f"{arch}-real" for arch in cell.archs), *(f"{arch}-virtual" for arch in cell.ptx)]
    return {
        # A host's older CMake refuses an `f` while it tries the compiler. KbuildProject.cmake puts it back.
        "CMAKE_CUDA_ARCHITECTURES": archs if job.hermetic else [arch.replace("f-", "-") for arch in archs],
        "KBUILD_CUDA_ARCHITECTURES": archs,
        "KBUILD_ARCHS": cell.archs,
        "KBUILD_PTX": cell.ptx,
        "KBUILD_FAMILIES": cell.families,
        "KBUILD_KNOWN_FAMILIES": list(families),
        **{f"KBUILD_FAMILY_{name}": family.archs for name, family in families.items()},
        "KBUILD_PACKAGES": [PurePosixPath(package).name for package in job.recipe.project.packages],
        "KBUILD_TILELANG": f"{workspace.path(paths.TOOLS)}/tilelang" if job.recipe.tilelang.kernels else "",
        "KBUILD_INCLUDES": workspace.tools.includes,
        "KBUILD_MODULE_SUFFIX": f".cpython-{cell.python_tag[2:]}-{cell.cpu}-linux-gnu.so" if cell.python else ".so",
        "KBUILD_BUILD_ID": BUILD_ID_MARK.hex(),
    }


def _configuration_key(workspace: Workspace, arguments: list[str]) -> str:
    job = workspace.job
    host = {} if job.hermetic else {name: os.environ.get(name) for name in _HOST_SETTINGS}
    tools = (this_kbuild().digest, workspace.tools.id, workspace.tools.runner.name)
    return digest_of(tools, arguments, job.recipe.build.env, list(workspace.sources.files), host)
