"""Writes the CMakeLists.txt of a build.toml project. It calls the functions of KbuildKernels.cmake."""

from collections.abc import Iterable

from kbuild.backends.kernels.settings import CUTLASS_INCLUDES
from kbuild.backends.kernels.units import Unit
from kbuild.model import sandbox as paths
from kbuild.workspace.workspace import Workspace


def cmake_lists(workspace: Workspace, units: list[Unit]) -> str:
    folder = workspace.project_path
    languages = "C CXX CUDA" if any(unit.source.endswith(".c") for unit in units) else "CXX CUDA"
    lines = [
        "cmake_minimum_required(VERSION 3.25)",
        f"project(kernel LANGUAGES {languages})",
        "include(Kbuild)",
        "include(kernels/KbuildKernels)",
        _call("_kbuild_add_kernel_library", [folder, *(f"{folder}/{unit.source}" for unit in units)]),
    ]
    for unit in units:
        source = f"{folder}/{unit.source}"
        includes = [f"{folder}/{include}" for include in unit.includes]
        lines.append(_call("_kbuild_kernel_property", [source, "INCLUDE_DIRECTORIES", *includes]))
        lines.append(_call("_kbuild_kernel_property", [source, "COMPILE_OPTIONS", *_options(workspace, unit)]))
    return "\n".join(lines) + "\n"


def _options(workspace: Workspace, unit: Unit) -> list[str]:
    options = [target.option for target in unit.targets]
    if unit.cutlass:
        cutlass = f"{workspace.path(paths.SOURCES)}/{workspace.job.recipe.sources[unit.cutlass].at}"
        for include in CUTLASS_INCLUDES:
            options += ["-isystem", f"{cutlass}/{include}"]
    # The namespace changes with every edit. As a definition for all files, it would have them all compiled again.
    source = workspace.folder / "src" / workspace.job.project.prefix / unit.source
    if source.is_file() and b"TORCH_EXTENSION_NAME" in source.read_bytes():
        options += ["-include", f"{workspace.path(paths.TOOLS)}/kernels/namespace.h"]
    return [*options, *unit.flags]


def _call(function: str, arguments: Iterable[str]) -> str:
    escaped = (argument.replace("\\", "\\\\").replace('"', '\\"').replace("$", "\\$") for argument in arguments)
    return function + "(" + "\n  ".join(f'"{argument}"' for argument in escaped) + ")"
