"""Builds cells on a cluster. Everything travels through Ray, so no disk need be shared.

A cell's compile steps are spread over the nodes if this machine can run its build system. Otherwise one node
builds it all.
"""

import contextlib
import dataclasses
import platform
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from kbuild.cluster.nodes import Needs
from kbuild.cluster.tasks import Cluster
from kbuild.compiling.cell import BuildContext, cache_and_deliver, failure
from kbuild.compiling.cell_cache import FinishedCell, artifacts
from kbuild.compiling.remote_steps import ClusterWorkers, SharedFiles
from kbuild.compiling.report import CellResult
from kbuild.compiling.schedule import build_side_by_side, open_context, run_jobs
from kbuild.errors import CannotCheckError, KbuildError
from kbuild.model.events import Listener, Notice, Progress
from kbuild.model.manifest import Builder, Manifest
from kbuild.store.shared import SharedCache
from kbuild.workspace.budget import Budget
from kbuild.workspace.fingerprint import this_kbuild
from kbuild.workspace.job import Job
from kbuild.workspace.tools import ToolchainPool, Tools
from kbuild.workspace.workspace import Session, cell_folder_of

_USUAL_CORES = 8  # With more than this, too many cores are idle while a cell configures and links.
_USUAL_MEMORY_PER_CORE = 2 << 30


class _SharedAddress(Struct, frozen=True):
    url: str
    is_folder: bool
    writable: bool


class _Request(Struct, frozen=True, kw_only=True):
    job: Job
    kbuild: Builder
    needs: Needs
    jobs: int | None
    threads: int | None
    use_cache: bool
    splits_compiles: bool
    keep_symbols: bool
    shared: _SharedAddress | None


class _Reply(Struct, frozen=True):
    result: CellResult
    log: bytes
    files: dict[str, bytes]  # The contents of the node's output folder.


@dataclass(frozen=True)
class ClusterBuilder:
    """`jobs`, `threads` and `memory` are the user's limits for each cell that is built whole on a node."""

    cluster: Cluster
    jobs: int | None
    threads: int | None
    memory: int | None

    def __call__(self, jobs: Sequence[Job], context: BuildContext) -> list[CellResult]:
        files = SharedFiles(self.cluster)
        with ToolchainPool(context.session.notify) as toolchains, ThreadPoolExecutor(1) as beside:
            spread = [ready for job in jobs if (ready := self._spread(job, toolchains, files, context.session))]
            for job, _, workers in spread[:1]:
                workers.warm_up(job.cell.id)
            whole = [job for job in jobs if all(job.cell != other.cell for other, _, _ in spread)]
            on_nodes = beside.submit(self._build_whole, whole, context)
            try:
                return [*build_side_by_side(spread, context, len(spread) + 1), *on_nodes.result()]
            except BaseException:
                self.cluster.cancel()
                raise

    def _spread(
        self, job: Job, toolchains: ToolchainPool, files: SharedFiles, session: Session
    ) -> tuple[Job, Tools, ClusterWorkers] | None:
        """Return None unless both this machine and the nodes can start the cell's container."""
        with contextlib.suppress(KbuildError, OSError):  # Building it whole reports any error that remains.
            job = self._for_cluster(job)
            if job.host == platform.machine() and session.splits_compiles:
                workers = ClusterWorkers(self.cluster, files, job)
                if workers.can_isolate_steps(job.cell.id):
                    tools = toolchains.tools_for(job)
                    return (job, tools, workers) if tools.runner.isolation == "container" else None
        return None

    def _build_whole(self, jobs: Sequence[Job], context: BuildContext) -> list[CellResult]:
        if not jobs:
            return []
        sources = jobs[0].sources
        try:
            files = self.cluster.share({name: sources.path(name).read_bytes() for name in sources.files})
        except KbuildError as error:
            return [failure(job, error) for job in jobs]
        return self.cluster.map(lambda job: self._build(job, context, files), jobs)

    def _for_cluster(self, job: Job) -> Job:
        """Compile on the wheel's own CPU if the cluster has such a node, and cross-compile if it has not."""
        cpus = {node.cpu for node in self.cluster.nodes}
        choices = [choice for choice in (job, job.on_other_host) if choice]
        return min(choices, key=lambda choice: (choice.host not in cpus, choice.is_cross))

    def _needs(self, job: Job) -> Needs:
        cores = (self.jobs or 1) * (self.threads or 1)
        nodes = self.cluster.require(Needs(cpu=job.host, cores=cores, memory=self.memory or 1))
        if self.jobs is None:
            cores = max(cores, min(_USUAL_CORES, max(node.cores for node in nodes)))
        # Ask for somewhat less than the most, because equal nodes differ by what was free when they started.
        available = max(node.memory for node in nodes if node.cores >= cores) * 3 // 4
        return Needs(cpu=job.host, cores=cores, memory=self.memory or min(cores * _USUAL_MEMORY_PER_CORE, available))

    def _build(self, job: Job, context: BuildContext, sources: object) -> CellResult:
        shared = (
            _SharedAddress(context.shared.url, context.shared.is_folder, context.shared.writable)
            if context.shared
            else None
        )
        try:
            job = self._for_cluster(job)
            request = _Request(
                job=job,
                kbuild=this_kbuild(),
                needs=self._needs(job),
                jobs=self.jobs,
                threads=self.threads,
                use_cache=context.session.use_cache,
                splits_compiles=context.session.splits_compiles,
                keep_symbols=context.session.keep_symbols,
                shared=shared,
            )
            reply, node = self.cluster.call(job.cell.id, request.needs, _on_node, request, sources)
            return structs.replace(_receive(job, context, reply), node=node)
        except (KbuildError, OSError) as error:
            context.session.notify(Progress(job.cell.id, "failed", finished=True))
            return failure(job, error)


def _receive(job: Job, context: BuildContext, reply: _Reply) -> CellResult:
    # The node's clock may differ from this machine's.
    result = structs.replace(reply.result, started_at=round(time.time() - reply.result.seconds, 3))
    if reply.log:
        log = cell_folder_of(job) / "build.log"
        log.parent.mkdir(exist_ok=True)
        log.write_bytes(reply.log)
        result = structs.replace(result, log=str(log))
    if result.manifest is None:
        return result
    manifest = msgspec.json.decode(reply.files[Path(result.manifest).name], type=Manifest)
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        files = {artifact.file: Path(folder, artifact.file) for artifact in artifacts(manifest)}
        for name, path in files.items():
            path.write_bytes(reply.files[name])
        kept = cache_and_deliver(job, context, FinishedCell(manifest, files))
    return structs.replace(result, path=kept.path, manifest=kept.manifest, diagnostics=kept.diagnostics)


def _on_node(request: _Request, sources: dict[str, bytes], notify: Listener) -> _Reply:
    if this_kbuild() != request.kbuild:
        pins = " ".join(f"{name}=={version}" for name, version in request.kbuild.libraries.items())
        raise CannotCheckError("a node's packages could give other bytes", fix=f"there, run: pip install {pins}")
    budget = Budget(request.needs.cores, request.needs.memory, request.jobs, request.threads)
    session = Session(
        budget=budget,
        notify=notify,
        use_cache=request.use_cache,
        keep_symbols=request.keep_symbols,
        splits_compiles=request.splits_compiles,
    )
    with tempfile.TemporaryDirectory(prefix="kbuild-") as scratch:
        job = _unpack(request.job, sources, Path(scratch).resolve() / "project")
        with open_context(job, session, Path(scratch, "dist"), _open_shared(request.shared, notify)) as context:
            (result,) = run_jobs([job], context)
        log = Path(result.log).read_bytes() if result.log else b""
        files = {path.name: path.read_bytes() for path in context.out.glob("*")}
    if error := result.error:
        # Put back the user's paths, so that an editor can open the file that a message names.
        folders = (str(job.project.root), str(request.job.project.root))
        error = structs.replace(error, where=error.where.replace(*folders), output=error.output.replace(*folders))
    return _Reply(structs.replace(result, error=error, log=None), log, files)


def _open_shared(address: _SharedAddress | None, notify: Listener) -> SharedCache | None:
    if address and address.is_folder and not Path(address.url).is_dir():
        notify(Notice(f"there is no {address.url} here, so no objects are shared: use a bucket", warning=True))
        return None
    return SharedCache(address.url, not address.writable, notify) if address else None


def _unpack(job: Job, sources: dict[str, bytes], folder: Path) -> Job:
    """The sources need no check here, because the build hashes them as it copies them."""
    for name, data in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return dataclasses.replace(
        job,
        project=dataclasses.replace(job.project, folder=folder / job.project.prefix),
        sources=dataclasses.replace(job.sources, folder=folder, elsewhere={}),
    )
