"""Builds one cell from start to end: compile, pack, gate and deliver. A cached cell is only delivered."""

import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from kbuild.backends.base import Built
from kbuild.backends.choose import backend_of
from kbuild.compiling import cell_cache
from kbuild.compiling.cell_cache import FinishedCell
from kbuild.compiling.dist import deliver
from kbuild.compiling.gate import gate, recheck
from kbuild.compiling.pack import pack
from kbuild.compiling.report import CellResult, Failure, GateError, Origin
from kbuild.errors import KbuildError, explained
from kbuild.model.diagnostics import Diagnostic
from kbuild.model.events import Progress
from kbuild.model.manifest import MANIFEST_SUFFIX, SYMBOLS_SUFFIX, TESTS_SUFFIX, Artifact, Manifest, Source
from kbuild.model.sandbox import SOURCES
from kbuild.store.shared import SharedCache
from kbuild.system.files import sha256_file
from kbuild.wheel.writer import write_tarball
from kbuild.workspace.job import Job
from kbuild.workspace.steps.costs import CompiledFile
from kbuild.workspace.steps.remote import Workers
from kbuild.workspace.third_party import IncompleteLockError
from kbuild.workspace.tools import Tools
from kbuild.workspace.workspace import Session, Workspace, cell_folder_of, open_workspace


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """Where the cells of one build go, and what they all take from the project and the caches."""

    session: Session
    out: Path
    source: Source
    tests: Path | None  # The archive of the project's tests.
    shared: SharedCache | None
    existing: Mapping[str, FinishedCell]  # The cells in `out` that may stay there, by their keys.


def from_cache(job: Job, context: BuildContext) -> CellResult | None:
    # The host's compilers may depend on anything, so their work is never reused.
    if not context.session.use_cache or not job.hermetic:
        return None
    started_at = time.time()
    result = _reuse(job, context, context.existing.get(job.key), "out")
    if result is None and (elsewhere := job.on_other_host):  # A machine with another CPU may have built it.
        result = _reuse(elsewhere, context, context.existing.get(elsewhere.key), "out")
    result = result or _from_this_machine(job, context, "local")
    if result is None and context.shared and cell_cache.fetch(job, context.shared):
        result = _from_this_machine(job, context, "shared")
    return result and _timed(result, started_at)


def _from_this_machine(job: Job, context: BuildContext, origin: Origin) -> CellResult | None:
    with cell_cache.find(job) as found:
        return _reuse(job, context, found, origin)


def _reuse(job: Job, context: BuildContext, found: FinishedCell | None, origin: Origin) -> CellResult | None:
    if found is None or not found.is_intact():
        return None
    # Another runner would give the same bytes, but the manifest would name a runner that was not asked for.
    if job.runner.name not in ("auto", found.manifest.runner.name):
        return None
    if context.session.keep_symbols and found.manifest.symbols is None:
        return None
    manifest = recheck(found.manifest, found.files[found.manifest.wheel.file])
    if manifest is None:
        return None
    if context.shared and origin == "local":
        cell_cache.send(job, found, context.shared, replace=False)
    if origin != "out" and not context.session.keep_symbols:
        manifest = structs.replace(manifest, symbols=None)
    return structs.replace(_deliver(job, context, FinishedCell(manifest, found.files)), status="cached", cache=origin)


def build_cell(job: Job, tools: Tools, context: BuildContext, workers: Workers | None = None) -> CellResult:
    started_at = time.time()
    log = None
    writable = backend_of(job.recipe).writes_to_sources
    try:
        with open_workspace(job, tools, context.session, writable_sources=writable) as opened:
            workspace = dataclasses.replace(opened, shared=context.shared, workers=workers)
            log = str(cell_folder_of(job) / "build.log")
            # Another kbuild may have finished this cell while this one waited for the folder.
            result = from_cache(job, context) or _build(workspace, context)
    except (KbuildError, OSError) as error:
        result = failure(job, error)
    context.session.notify(Progress(job.cell.id, result.status, finished=True))
    return _timed(structs.replace(result, log=log), started_at)


def failure(job: Job, error: KbuildError | OSError) -> CellResult:
    findings = error.findings if isinstance(error, GateError) else ()
    return CellResult(
        id=job.cell.id,
        sm=job.cell.sm,
        status="failed",
        error=Failure.of(explained(error)),
        findings=findings,
        lock_incomplete=isinstance(error, IncompleteLockError),
    )


@contextlib.contextmanager
def checked_wheel(workspace: Workspace) -> Iterator[tuple[Built, Path, Manifest]]:
    """Compile, pack and check the cell. The wheel is there only until the block ends."""
    built = backend_of(workspace.job.recipe).build(workspace)
    wheel = workspace.folder / "out" / built.job.wheel_name
    try:
        with ThreadPoolExecutor(1) as beside:  # Reading a framework's symbols takes as long as packing a small wheel.
            criteria = beside.submit(workspace.tools.sdk.gate_criteria, unresolved_symbols=built.unresolved_symbols)
            pack(workspace, built, wheel)
        workspace.progress("checking")
        yield built, wheel, gate(workspace, built, wheel, criteria.result())
    finally:
        # A file that failed the gate must not be left lying about under a manylinux name.
        wheel.unlink(missing_ok=True)


def _build(workspace: Workspace, context: BuildContext) -> CellResult:
    with checked_wheel(workspace) as (built, wheel, manifest):
        symbols = wheel.with_name(wheel.name + SYMBOLS_SUFFIX)
        try:
            if context.session.keep_symbols:
                write_tarball(symbols, built.symbols)
                manifest = structs.replace(manifest, symbols=_artifact(symbols.name, symbols))
            cell = FinishedCell(manifest, {wheel.name: wheel, symbols.name: symbols})
            result = cache_and_deliver(workspace.job, context, cell)
        finally:
            symbols.unlink(missing_ok=True)
    files = built.compiled.files
    return structs.replace(result, files=tuple(files), node=_busiest_node(files))


def _busiest_node(files: Sequence[CompiledFile]) -> str | None:
    seconds: defaultdict[str, float] = defaultdict(float)
    for file in files:
        for step in file.steps:
            if step.node:
                seconds[step.node] += step.seconds
    return max(seconds, key=lambda node: seconds[node], default=None)


def cache_and_deliver(job: Job, context: BuildContext, cell: FinishedCell) -> CellResult:
    """Put a cell that was just built into the caches and into the output folder."""
    if job.hermetic:
        with contextlib.suppress(OSError):  # A full cache only costs the next build some time.
            cell_cache.store(job, cell)
    if context.shared:
        cell_cache.send(job, cell, context.shared, replace=True)
    return _deliver(job, context, cell)


def _deliver(job: Job, context: BuildContext, cell: FinishedCell) -> CellResult:
    """Add to the manifest what may differ between builds of the same bytes, and write the files into `context.out`."""
    name = cell.manifest.wheel.file
    files = dict(cell.files)
    tests = None
    if context.tests:
        tests = _artifact(name + TESTS_SUFFIX, context.tests)
        files[tests.file] = context.tests
    manifest = structs.replace(cell.manifest, source=context.source, recipe=job.recipe, tests=tests)
    deliver(context.out, manifest, files)
    return CellResult(
        id=job.cell.id,
        sm=job.cell.sm,
        status="built",
        wheel=name,
        path=str(context.out / name),
        manifest=str(context.out / (name + MANIFEST_SUFFIX)),
        sha256=manifest.wheel.sha256,
        size=manifest.wheel.size,
        runner=manifest.runner.name,
        findings=manifest.findings,
        diagnostics=users_diagnostics(job, manifest),
    )


def users_diagnostics(job: Job, manifest: Manifest) -> tuple[Diagnostic, ...]:
    return tuple(found.with_folder(SOURCES, str(job.project.root)) for found in manifest.diagnostics)


def _artifact(name: str, path: Path) -> Artifact:
    return Artifact(file=name, sha256=sha256_file(path), size=path.stat().st_size)


def _timed(result: CellResult, started_at: float) -> CellResult:
    return structs.replace(result, started_at=round(started_at, 3), seconds=round(max(time.time() - started_at, 0), 3))
