"""Sets up the machine that a project's own build sees: wrapped compilers, a CUDA folder, and the cell's GPUs."""

import os
import re
import shlex
from pathlib import Path

import msgspec
from msgspec import Struct

from kbuild import shipped
from kbuild.errors import UsageError
from kbuild.model import sandbox as paths
from kbuild.model.arch import capability_of
from kbuild.model.cells import known_families, matrix_families
from kbuild.model.gpus import Capability, device_facts
from kbuild.recipe.scm import VERSION_VARIABLES
from kbuild.recipe.sources import matching, mirror
from kbuild.system.files import remove_tree
from kbuild.wheel.writer import EPOCH
from kbuild.workspace.job import Job
from kbuild.workspace.postlink import BUILD_ID_MARK
from kbuild.workspace.venv import Python
from kbuild.workspace.workspace import Workspace

_COMPILERS = ("cc", "gcc", "c++", "g++")


class Targets(Struct, frozen=True):
    sass: tuple[str, ...]
    ptx: tuple[str, ...]


def source_targets(job: Job) -> dict[str, Targets]:
    """The architectures of each source in build.source_sm, by the source's name in its fatbin."""
    found: dict[str, Targets] = {}
    for pattern, listed in job.recipe.build.source_sm.items():
        names = matching(job.project, job.sources, pattern)
        if not names:
            where = f"{job.project.recipe_path}: build.source_sm"
            raise UsageError(f"no source matches '{pattern}'", where=where, fix="give it from the project's folder")
        gpus = set(map(capability_of, listed))
        sass = tuple(arch for arch in job.cell.archs if capability_of(arch) in gpus)
        ptx = tuple(arch for arch in job.cell.ptx if capability_of(arch) in gpus)
        # The link needs the file's host code even in a wheel for other GPUs, and nvcc must then emit at least PTX.
        targets = Targets(sass, ptx) if sass else Targets((), listed[:1])
        found |= {re.sub(r"[^A-Za-z0-9_./+-]", "_", name): targets for name in names}
    return found


def set_up(workspace: Workspace, python: Python) -> Workspace:
    """Fill the tools folder, and return the workspace with the variables that lead the build to it."""
    tools = workspace.path(paths.TOOLS)
    workspace.ship(*(f"pep517/{name}.py" for name in ("compiler", "pch", "sitecustomize", "nvidia_smi")))
    workspace.put_tool("pep517/settings.json", msgspec.json.encode(_settings(workspace)))
    capabilities = ", ".join(f"{major}{minor}" for major, minor in _gpus(workspace.job))
    probe = (shipped.FOLDER / "pep517/probe.h").read_text()
    workspace.put_tool("pep517/probe.h", f"#define KBUILD_GPUS {capabilities}\n{probe}".encode())
    # kbuild unpacks the project's wheel at once, and compressing a large library takes setuptools many seconds.
    workspace.put_tool("pep517/setup.cfg", b"[bdist_wheel]\ncompression = stored\n")
    _make_cuda_home(workspace)
    wrappers = {"cuda/bin/nvcc": ["compiler.py", "nvcc"], "bin/nvidia-smi": ["nvidia_smi.py"]}
    for prefix in ("", f"{workspace.job.cell.cpu}-conda-linux-gnu-"):
        wrappers |= {f"bin/{prefix}{name}": ["compiler.py", name] for name in _COMPILERS}
    for name, (script, *args) in wrappers.items():
        command = shlex.join([python.native, "-I", "-S", f"{tools}/pep517/{script}", *args])
        workspace.put_tool(name, f'#!/bin/sh\nexec {command} "$@"\n'.encode(), 0o755)
    if workspace.job.cell.profile == "debug":  # scikit-build-core and pybind11 strip what they have built.
        for prefix in ("", f"{workspace.job.cell.cpu}-conda-linux-gnu-"):
            workspace.put_tool(f"bin/{prefix}strip", b"#!/bin/sh\n", 0o755)
    path = (f"{tools}/bin", f"{tools}/cuda/bin", *python.script_folders)
    return workspace.with_env(_variables(workspace, python), path)


def reset(workspace: Workspace) -> None:
    """Remove all that an earlier build left for this one to find. The cache makes that cheap."""
    sources = workspace.folder / "src"
    mirror(workspace.sources, sources)
    for name in workspace.sources.files:  # Cython and make decide by file times.
        os.utime(sources / name, (EPOCH, EPOCH))
    workspace.empty_build()
    (workspace.build_folder / "tmp").mkdir()


def _variables(workspace: Workspace, python: Python) -> dict[str, str]:
    job = workspace.job
    build = job.recipe.build
    sdk = workspace.tools.sdk
    tools = workspace.path(paths.TOOLS)
    cuda = f"{tools}/cuda"
    prefixes = [cuda, *python.package_folders, workspace.sandbox.env.get("CMAKE_PREFIX_PATH"), *sdk.cmake_prefixes()]
    defaults = {
        **sdk.build_env(),
        "CUDAARCHS": ";".join(arch.removesuffix("f") for arch in _archs(job)),
        "FORCE_CUDA": "1",
        "DIST_EXTRA_CONFIG": f"{tools}/pep517/setup.cfg",
        "CMAKE_PREFIX_PATH": ":".join(filter(None, prefixes)),
    }
    if version := _version_for_git(job):
        defaults |= dict.fromkeys(VERSION_VARIABLES, version)
    if build.defines:
        defaults["CMAKE_ARGS"] = shlex.join(f"-D{name}={value}" for name, value in build.defines.items())
    if build.image:
        defaults |= {"CC": "gcc", "CXX": "g++"}
    inherited = {} if job.hermetic else os.environ
    python_path = [f"{tools}/pep517", build.env.get("PYTHONPATH") or inherited.get("PYTHONPATH")]
    fixed = {
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), cuda),
        "CUDACXX": f"{cuda}/bin/nvcc",
        "PYTHONPATH": ":".join(filter(None, python_path)),
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PIP_NO_INDEX": "1",
        "TMPDIR": f"{workspace.path(paths.BUILD)}/tmp",
    }
    return defaults | build.env | fixed


def _version_for_git(job: Job) -> str | None:
    return job.recipe.project.version if job.project.declared.version_from_git else None


def _archs(job: Job) -> tuple[str, ...]:
    """A project that compiles at run time may still ask about the GPU, or give nvcc files that have no kernels."""
    return job.cell.archs or known_families(job.recipe)[matrix_families(job.recipe)[0]].archs[:1]


def _gpus(job: Job) -> list[Capability]:
    return list(dict.fromkeys(map(capability_of, _archs(job))))


def _settings(workspace: Workspace) -> dict[str, object]:
    """What the driver and the wrappers in the sandbox need to know."""
    job = workspace.job
    tools = workspace.tools
    cuda = f"{workspace.path(paths.TOOLS)}/cuda"
    prefixes = [job.library_prefix] if job.hermetic else []
    return {
        "backend": job.project.declared.system.build_backend,
        "backend_path": job.project.declared.system.backend_path,
        "project": workspace.project_path,
        "git_version": _version_for_git(job),
        "config_settings": job.recipe.build.config_settings,
        **{name: workspace.path(f"{paths.WORK}/{name}") for name in ("src", "build", "tools")},
        "gpus": _gpus(job),
        "devices": [device_facts(gpu) for gpu in _gpus(job)],
        "targets": Targets(_archs(job), job.cell.ptx),
        "source_targets": source_targets(job),
        "nvcc": tools.host_cuda.nvcc if tools.host_cuda else None,
        "hermetic": job.hermetic,
        "profile": job.cell.profile,
        "tools_id": tools.id,
        "includes": [f"{folder}/include" for folder in (cuda, *prefixes)],
        "libraries": [f"{cuda}/lib64", f"{cuda}/lib64/stubs", *(f"{folder}/lib" for folder in prefixes)],
        # pch.py counts builds by this value. If there is none, no precompiled header is used.
        "run": os.urandom(8).hex() if job.hermetic and workspace.session.use_cache else None,
        "build_id": BUILD_ID_MARK.hex(),
        **tools.sdk.compiler_settings(),
    }


def _make_cuda_home(workspace: Workspace) -> None:
    """Make a folder of links that is laid out like the one that NVIDIA's installer makes."""
    home = workspace.folder / "tools" / "cuda"
    remove_tree(home)
    if cuda := workspace.tools.host_cuda:
        links = {
            str(path.relative_to(cuda.home)): str(path) for path in (*cuda.home.iterdir(), *cuda.home.glob("bin/*"))
        }
    else:
        links = {f"bin/{name}": f"{paths.PREFIX}/bin/{name}" for name in ("ptxas", "cuobjdump", "fatbinary", "nvlink")}
        links |= {"lib": "lib64", "nvvm": f"{paths.PREFIX}/nvvm"}
        # cuBLAS, cuDNN and the rest come from the framework if it has them, since the wheel will run with those.
        if site := workspace.tools.sites.get(paths.FRAMEWORK_SITE):
            links |= _cuda_links(site, paths.FRAMEWORK_SITE, "nvidia/*")
        links |= _cuda_links(workspace.tools.runner.prefix(), paths.PREFIX, paths.CUDA_TARGETS[workspace.job.cell.cpu])
    for name in sorted(links.keys() - {"bin", "bin/nvcc"}):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(links[name])


def _cuda_links(root: Path, guest: str, pattern: str) -> dict[str, str]:
    links = {}
    for kind, folder in (("include", "include"), ("lib", "lib64")):
        for path in filter(Path.exists, sorted(root.glob(f"{pattern}/{kind}/*"))):
            # NVIDIA's Python packages lack the unversioned names that `-lcublas` looks for.
            for name in (path.name, re.sub(r"(?<=\.so)[.\d]+$", "", path.name)):
                links[f"{folder}/{name}"] = f"{guest}/{path.relative_to(root)}"
    return links
