"""Adds compiled kernels to the wheel of a package that calls TileLang's JIT, with the module that serves them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kbuild import shipped
from kbuild.backends.tilelang.listing import MODULE, PackageKernel, lower_list
from kbuild.backends.tilelang.package_build import compile_into_stage
from kbuild.backends.tilelang.settings import check_package
from kbuild.model.arch import capability_of, loaded_on
from kbuild.model.cells import Cell
from kbuild.model.gpus import ALL_CAPABILITIES
from kbuild.model.tilelang import VERSIONS
from kbuild.workspace.job import Job
from kbuild.workspace.supervise import Compiled
from kbuild.workspace.venv import Python
from kbuild.workspace.workspace import Workspace


@dataclass(frozen=True)
class Added:
    job: Job  # It requires the version of TileLang that the kernels were made by.
    first_imports: dict[str, str]
    compiled: Compiled


def add_kernels(workspace: Workspace, python: Python, job: Job) -> Added:
    """The wheel of the project's own build must be unpacked in build/stage, and `job` must have its requirements."""
    check_package(job)
    kernels = [kernel for arch in job.cell.archs for kernel in lower_list(workspace, python, arch)]
    packages = sorted({kernel.package for kernel in kernels})
    files: dict[str, bytes] = {}
    for package in packages:
        own = [kernel for kernel in kernels if kernel.package == package]
        files |= {f"{package}/{MODULE}/{name}": text for name, text in _module_files(job, own).items()}
    compiled = compile_into_stage(workspace, kernels, files)
    return Added(_with_exact_requirements(job), dict.fromkeys(packages, MODULE), compiled)


def _module_files(job: Job, kernels: Sequence[PackageKernel]) -> dict[str, bytes]:
    """The files that shipped/tilelang/runtime.py reads. Importing the package parses only the index."""
    files = {
        "__init__.py": (shipped.FOLDER / "tilelang/runtime.py").read_bytes(),
        "calls.py": (shipped.FOLDER / "tilelang/calls.py").read_bytes(),
    }
    entries: dict[str, list[dict[str, object]]] = {}
    for kernel in kernels:
        listed = kernel.listed
        lowered = kernel.lowered
        entry = {
            "stem": kernel.stem,
            "arch": kernel.arch,
            "eager": listed.eager,
            "sizes": listed.sizes,
            "sm_count": kernel.sm_count if lowered.uses_sm_count else None,
        }
        entries.setdefault(listed.key, []).append(entry)
        described = {name: getattr(lowered, name) for name in ("signature", "outputs", "module_header", "source")}
        files[f"{kernel.stem}.json"] = msgspec.json.encode(described)
    index = {
        "tilelang": job.recipe.tilelang.version,
        "archs": job.cell.archs,
        "gpus": _archs_by_gpu(job.cell),
        "kernels": entries,
    }
    return files | {"index.json": msgspec.json.encode(index)}


def _archs_by_gpu(cell: Cell) -> dict[str, str]:
    """Map each GPU to the architecture whose kernels it can load, either as SASS or as PTX."""
    lowered_for = {capability_of(arch): arch for arch in cell.archs}
    ptx = [arch for arch in cell.ptx if capability_of(arch) in lowered_for]
    found = {}
    for gpu in ALL_CAPABILITIES:
        if arch := loaded_on(gpu, cell.archs, ptx):
            found[f"{gpu[0]}{gpu[1]}"] = lowered_for[capability_of(arch)]
    return found


def _with_exact_requirements(job: Job) -> Job:
    """The kernels are launched by TileLang's own runtime, whose formats may change with any version."""
    version = job.recipe.tilelang.version
    declared = job.project.declared
    wanted = [Requirement(f"tilelang=={version}"), Requirement(f"apache-tvm-ffi{VERSIONS[version].ffi}")]
    kept = []
    for requirement in declared.dependencies:
        if canonicalize_name(requirement.name) != "tilelang" or requirement.extras or requirement.marker:
            kept.append(requirement)
    declared = dataclasses.replace(declared, dependencies=(*kept, *wanted))
    return dataclasses.replace(job, project=dataclasses.replace(job.project, declared=declared))
