"""One cell, top to bottom: compile, pack, gate, record."""

import contextlib
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from kbuild.errors import FailedError, KbuildError
from kbuild.model.events import Listener, Progress
from kbuild.model.manifest import MANIFEST_SUFFIX, SYMBOLS_SUFFIX, TESTS_SUFFIX, Artifact, Manifest, Source
from kbuild.stages.build import cmake, finished, pep517
from kbuild.stages.build.budget import Budget
from kbuild.stages.build.dist import deliver
from kbuild.stages.build.gate import gate
from kbuild.stages.build.job import Job
from kbuild.stages.build.pack import pack
from kbuild.stages.build.report import CellResult, Failure, GateError
from kbuild.stages.build.tools import Tools
from kbuild.stages.build.workspace import Workspace, home_of, open_workspace
from kbuild.system.files import sha256_file
from kbuild.wheel.writer import write_tarball


@dataclass(frozen=True)
class Run:
    """What all cells of one build share."""

    out: Path
    source: Source
    tests: Path | None  # The archive.
    runner: str
    budget: Budget
    use_cache: bool
    debug_symbols: bool
    notify: Listener
    cancel: threading.Event


def from_cache(job: Job, run: Run) -> CellResult | None:
    # What the host's compilers depend on is not known, so their work is never reused.
    if not run.use_cache or job.lock is None:
        return None
    started = time.monotonic()
    with finished.find(job) as found:
        if found is None:
            return None
        manifest, files = found
        # The bytes would be the same, but the manifest would name a runner that was not asked for.
        if run.runner not in ("auto", manifest.runner.name) or (run.debug_symbols and not manifest.symbols):
            return None
        result = _record(job, run, manifest, files)
    return structs.replace(result, status="cached", seconds=round(time.monotonic() - started, 3))


def build_cell(job: Job, tools: Tools, run: Run) -> CellResult:
    started, log = time.monotonic(), None
    try:
        with open_workspace(job, tools, run.notify, run.cancel, fresh=not run.use_cache) as workspace:
            log = str(home_of(job) / "build.log")
            # Another kbuild may have finished it while this one waited for the folder.
            result = from_cache(job, run) or _build(workspace, run)
    except (KbuildError, OSError) as error:
        result = failure(job, error)
    run.notify(Progress(job.cell.id, result.status, finished=True))
    return structs.replace(result, seconds=round(time.monotonic() - started, 3), log=log)


def failure(job: Job, error: KbuildError | OSError) -> CellResult:
    findings = error.findings if isinstance(error, GateError) else ()
    known = error if isinstance(error, KbuildError) else FailedError.of(error)
    return CellResult(id=job.cell.id, sm=job.cell.sm, status="failed", error=Failure.of(known), findings=findings)


def _build(workspace: Workspace, run: Run) -> CellResult:
    backend = pep517.build if workspace.job.recipe.build.backend == "pep517" else cmake.build
    built = backend(workspace, run.budget, run.debug_symbols, run.notify)
    job = built.job
    wheel = workspace.folder / "out" / job.wheel_name
    files = {wheel.name: wheel}
    try:
        pack(built, workspace.tools.torch.cxx11_abi, wheel)
        run.notify(Progress(job.cell.id, "checking"))
        manifest = gate(built, workspace.tools, wheel, run.notify)
        if run.debug_symbols:
            archive = files[wheel.name + SYMBOLS_SUFFIX] = wheel.with_name(wheel.name + SYMBOLS_SUFFIX)
            write_tarball(archive, built.symbols)
            manifest = structs.replace(manifest, symbols=_artifact(archive.name, archive))
        if job.lock:
            with contextlib.suppress(OSError):  # A full cache costs only the next build's time.
                finished.store(job, manifest, files)
        return structs.replace(_record(job, run, manifest, files), files=tuple(built.compiled))
    finally:
        # A file that failed the gate must not lie about with a manylinux name.
        for path in files.values():
            path.unlink(missing_ok=True)


def _artifact(name: str, path: Path) -> Artifact:
    return Artifact(file=name, sha256=sha256_file(path), size=path.stat().st_size)


def _record(job: Job, run: Run, manifest: Manifest, files: dict[str, Path]) -> CellResult:
    """Add what may differ between builds of the same bytes, and hand the files over."""
    name = manifest.wheel.file
    manifest = structs.replace(
        manifest,
        source=run.source,
        recipe=job.recipe,
        tests=run.tests and _artifact(name + TESTS_SUFFIX, run.tests),
        symbols=manifest.symbols if run.debug_symbols else None,
    )
    deliver(run.out, manifest, files | ({name + TESTS_SUFFIX: run.tests} if run.tests else {}))
    return CellResult(
        id=job.cell.id,
        sm=job.cell.sm,
        status="built",
        wheel=name,
        path=str(run.out / name),
        manifest=str(run.out / (name + MANIFEST_SUFFIX)),
        sha256=manifest.wheel.sha256,
        size=manifest.wheel.size,
        runner=manifest.runner.name,
        findings=manifest.findings,
    )
