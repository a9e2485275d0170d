"""Lowers the calls in a package's list of specialisations, for each architecture of the cell."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec

from kbuild.backends.tilelang.sandbox import Script, ScriptFailed, explain, read_result, run_script, stage_path
from kbuild.errors import FailedError
from kbuild.model.tilelang import Listed, LoweredCall, device_facts
from kbuild.system.files import write_atomic
from kbuild.workspace.fingerprint import digest_of, this_kbuild
from kbuild.workspace.venv import Python
from kbuild.workspace.workspace import Workspace

MODULE = "_kbuild_tilelang"  # This subpackage of the wheel holds the kernels.
_MOST_PROCESSES = 64  # The number of calls is not known before the list has run.


@dataclass(frozen=True, kw_only=True)
class PackageKernel:
    """One call of a factory, lowered for one architecture."""

    listed: Listed
    lowered: LoweredCall
    arch: str
    sm_count: int

    @property
    def package(self) -> str:
        return self.listed.package

    @property
    def stem(self) -> str:
        """The name of its files, without their suffixes."""
        name = re.sub(r"[^A-Za-z0-9_]", "_", self.listed.name)
        return f"{name}-{self.lowered.label}-sm{self.arch}"


def lower_list(workspace: Workspace, python: Python, arch: str) -> list[PackageKernel]:
    job = workspace.job
    path = PurePosixPath(job.recipe.tilelang.specialisations or "")
    where = job.project.folder / path
    sm_count, shared_memory = device_facts(job.recipe, job.cell, arch)
    facts = {"arch": arch, "sm_count": sm_count, "shared_memory": shared_memory}
    common = digest_of(this_kbuild().digest, workspace.tools.id, job.recipe.build.env, facts)
    cache = workspace.object_cache / "lowered" / common
    results = {}
    if job.hermetic and workspace.session.use_cache:  # kbuild cannot know what the host's Python has installed.
        for entry in cache.glob("*.json"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                results[entry.stem] = msgspec.json.decode(entry.read_bytes(), type=LoweredCall)

    def keep(digest: str) -> None:
        results[digest] = read_result(workspace, digest, LoweredCall)
        write_atomic(cache / f"{PurePosixPath(digest).name}.json", msgspec.json.encode(results[digest]))

    places = {"list": f"{workspace.project_path}/{path}", "stage": stage_path(workspace)}
    request = {**facts, **places, "cached": sorted(results)}
    status = f"lowering {path} for sm_{arch}"
    script = Script(name="lower_package", request=request, status=status, most_processes=_MOST_PROCESSES)
    try:
        run_script(workspace, python, script, keep)
    except ScriptFailed as failed:
        call = failed.failure.subject
        message = f"{call} cannot be lowered for sm_{arch}" if call else f"{path} cannot be run"
        raise explain(workspace, failed.failure, message, where) from None

    kernels = {}
    for listed in read_result(workspace, "listed", list[Listed]):
        kernel = PackageKernel(listed=listed, lowered=results[listed.digest], arch=arch, sm_count=sm_count)
        _check_shared_memory(kernel, shared_memory, where)
        kernels[kernel.stem] = kernel
    if not kernels:
        fix = "call each @tilelang.jit factory in it, or let `kbuild record` add the calls"
        raise FailedError(f"{path} calls no factory for sm_{arch}", where=where, fix=fix)
    return [kernels[stem] for stem in sorted(kernels)]


def _check_shared_memory(kernel: PackageKernel, available: int, where: object) -> None:
    needed = kernel.lowered.shared_memory
    if needed > available:
        message = f"{kernel.listed.text} needs {needed} bytes of shared memory, and sm_{kernel.arch} has {available}"
        fix = "use smaller tiles, or let the list skip it by asking torch.cuda.get_device_capability()"
        raise FailedError(message, where=where, fix=fix)
