"""Compiles a package's lowered kernels. Each gives a fatbin with its GPU code, and a library that launches it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from kbuild.backends.causes import explained_failure
from kbuild.backends.tilelang.listing import MODULE, PackageKernel
from kbuild.backends.tilelang.sandbox import stage_path
from kbuild.errors import FailedError, KbuildError
from kbuild.model import sandbox as paths
from kbuild.model.arch import capability_of
from kbuild.system.files import remove_tree
from kbuild.wheel.writer import EPOCH
from kbuild.workspace.fingerprint import digest_of
from kbuild.workspace.helpers import LAUNCHER
from kbuild.workspace.postlink import BUILD_ID_MARK
from kbuild.workspace.supervise import BuildFailure, Compiled, run_build
from kbuild.workspace.workspace import Workspace

_SOURCES = "tilelang/package"
_OBJECTS = "tilelang"


def compile_into_stage(workspace: Workspace, kernels: Sequence[PackageKernel], files: Mapping[str, bytes]) -> Compiled:
    """`files` are added as they are. The sandbox copies them, because the project's code may have planted links."""
    remove_tree(workspace.folder / "tools" / _SOURCES)
    for name, text in files.items():
        workspace.put_tool(f"{_SOURCES}/wheel/{name}", text)
    folder = f"{workspace.path(paths.TOOLS)}/{_SOURCES}"
    copy = [workspace.tools.runner.tool("cp"), "-R", f"{folder}/wheel/.", stage_path(workspace)]
    lines = ["rule run", "  command = $words", *_edge("folders", "", copy)]
    for kernel in kernels:
        _check_flags(kernel)
        workspace.put_tool(f"{_SOURCES}/{kernel.stem}.cu", kernel.lowered.source.encode())
        workspace.put_tool(f"{_SOURCES}/{kernel.stem}.c", kernel.lowered.host_source.encode())
        os.utime(workspace.folder / "tools" / _SOURCES / f"{kernel.stem}.cu", (EPOCH, EPOCH))  # Line tables hold it.
        for output, inputs, argv in _commands(workspace, kernel):
            lines += _edge(output, inputs, argv)
    workspace.put_tool(f"{_SOURCES}/build.ninja", "".join(f"{line}\n" for line in lines).encode())

    def start(jobs: int) -> list[str]:
        remove_tree(workspace.build_folder / _OBJECTS)
        (workspace.build_folder / _OBJECTS).mkdir()
        return [workspace.tools.runner.tool("ninja"), "-C", _OBJECTS, "-f", f"{folder}/build.ninja", "-v", f"-j{jobs}"]

    def explain(failure: BuildFailure) -> KbuildError:
        failed = [kernel.listed.text for kernel in kernels if kernel.stem in failure.source]
        message = f"{failed[0]} did not compile" if failed else "the TileLang kernels could not be linked"
        return explained_failure(workspace, message, failure.message)

    return run_build(workspace, start, explain)


def _edge(name: str, inputs: str, argv: Sequence[str]) -> list[str]:
    """Ninja starts in an empty folder and so runs every command. The names only put the commands in order."""
    return [f"build {name}: run {inputs}", f"  words = {shlex.join(argv).replace('$', '$$')}"]


def _commands(workspace: Workspace, kernel: PackageKernel) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each command, after its name and the names of those that must come before it."""
    tool = workspace.tools.runner.tool
    tools = workspace.path(paths.TOOLS)
    launcher = [f"{tools}/{LAUNCHER}", tools]
    stem = kernel.stem
    source = f"{tools}/{_SOURCES}/{stem}"
    target = f"{stage_path(workspace)}/{kernel.package}/{MODULE}/{stem}"
    nvcc = workspace.tools.host_cuda.nvcc if workspace.tools.host_cuda else tool("nvcc")
    # An object would also need nvcc's pass for the host, which takes longer than the one for the GPU.
    device = [*launcher, nvcc, *_nvcc_options(workspace, kernel), "-o", f"{target}.fatbin", "-fatbin", f"{source}.cu"]
    yield f"{stem}.fatbin", "folders", device
    includes = [f"-I{folder}" for folder in kernel.lowered.host_includes]
    host = [*launcher, tool("c++"), "-O2", "-fPIC", "-w", *includes, "-o", f"{stem}.c.o", "-c", f"{source}.c"]
    yield f"{stem}.c.o", "", host
    # The library's undefined symbols are those of TVM, which TileLang loads for the whole process.
    linker = f"-Wl,-z,noexecstack,--as-needed,--build-id=0x{BUILD_ID_MARK.hex()}"
    link = [tool("cc"), "-shared", linker, f"{stem}.c.o", "-lm", "-o", f"{target}.so"]
    yield f"{stem}.so", f"{stem}.c.o folders", link


def _nvcc_options(workspace: Workspace, kernel: PackageKernel) -> list[str]:
    """TileLang's own options, with those that make the output reproducible and name the factory's file in it."""
    arch = kernel.arch
    flags = kernel.lowered.flags
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    for ptx in workspace.job.cell.ptx:
        if capability_of(ptx) == capability_of(arch):
            targets.append(f"-gencode=arch=compute_{ptx},code=compute_{ptx}")
    name = re.sub(r"[^A-Za-z0-9_./+-]", "_", kernel.listed.file)
    unit = [
        f"--pre-include={workspace.path(paths.TOOLS)}/unit.h",
        f"-DKBUILD_UNIT=kbuild_{digest_of(kernel.stem)[:32]}",
    ]
    # Code for a debugger names nvcc's temporary files, which hold its process id unless they are kept.
    keep = ["--keep"] if workspace.job.cell.profile == "debug" or {"-G", "--device-debug"} & set(flags) else []
    return ["-O3", "-w", *targets, *flags, f"-Xfatbin=--ident={name}", *unit, *keep]


def _check_flags(kernel: PackageKernel) -> None:
    # nvcc hands its options to a shell, and a line of Ninja's cannot hold a line break.
    if unsafe := [word for word in kernel.lowered.flags if re.search(r"[\r\n`$]", word)]:
        message = f"{kernel.listed.text} is to be compiled with {unsafe[0]!r}, which cannot be passed on"
        raise FailedError(message, fix="leave line breaks, $ and ` out of its compile_flags")
