"""Runs the slow steps of a cell's compiles as tasks on a cluster, while its build system runs on this machine."""

import contextlib
import functools
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import zstandard
from msgspec import structs

from kbuild.cluster.nodes import Needs
from kbuild.cluster.tasks import Cluster
from kbuild.errors import KbuildError
from kbuild.model import sandbox as paths
from kbuild.model.events import Listener, Progress, ignore
from kbuild.model.sandbox import Mount, Sandbox
from kbuild.system.process import Cancelled, run
from kbuild.workspace.helpers import LAUNCHER, compiled_helpers
from kbuild.workspace.job import Job
from kbuild.workspace.steps.launcher import Launcher, serving
from kbuild.workspace.steps.remote import RemoteResult, RemoteStep, perform
from kbuild.workspace.tools import ToolchainPool, Tools

# Ray keeps a queue for each distinct request, so requests for memory are rounded up to a multiple of this.
_MEMORY_UNIT = 256 << 20

# These belong to a worker's process, which Ray keeps for one task after another.
_toolchains = ToolchainPool(ignore)
_tools: dict[str, Tools] = {}


class SharedFiles:
    """Puts each file into Ray's object store once, for all cells. Ray then copies it to a node once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._shared: dict[str, Future[object]] = {}

    def share(self, digest: str, read: Callable[[], bytes]) -> object:
        own: Future[object] = Future()
        if self._shared.setdefault(digest, own) is own:
            try:
                own.set_result(self._cluster.share(zstandard.compress(read(), 1)))
            except Exception as error:
                del self._shared[digest]
                own.set_exception(error)
                raise
        shared = self._shared.get(digest)
        # If the compile that was sending the file has been stopped, this one sends it.
        return shared.result() if shared and not shared.exception() else self.share(digest, read)


class ClusterWorkers:
    def __init__(self, cluster: Cluster, files: SharedFiles, job: Job) -> None:
        self._cluster = cluster
        self._files = files
        self._cpu = job.host
        self._job = cluster.share(job)

    @property
    def cores(self) -> int:
        return sum(node.cores for node in self._cluster.nodes if node.cpu == self._cpu)

    def can_isolate_steps(self, cell_id: str) -> bool:
        """Whether the nodes can start containers. One that builds in place can hold only one cell at a time."""
        nodes = self._cluster.require(Needs(cpu=self._cpu, cores=1))
        return not any(node.in_image for node in nodes) or self._isolation(cell_id) == "container"

    def warm_up(self, cell_id: str) -> None:
        """Have a node load kbuild and the toolchain, while the project's build system starts on this machine."""

        def prepare() -> None:
            with contextlib.suppress(KbuildError, OSError, Cancelled):  # The first step meets the same error.
                self._isolation(cell_id)

        threading.Thread(target=prepare, daemon=True).start()

    def _isolation(self, cell_id: str) -> str:
        return self._cluster.call(cell_id, Needs(cpu=self._cpu, is_step=True), _isolation_on_node, self._job)[0]

    def run(
        self, title: str, step: RemoteStep, peak: int, read: Callable[[str], bytes], cancel: threading.Event
    ) -> tuple[RemoteResult | None, str]:
        paths_by_digest = {digest: path for path, digest in step.files.items()}
        contents = [
            self._files.share(digest, functools.partial(read, path)) for digest, path in paths_by_digest.items()
        ]
        nodes = self._cluster.require(Needs(cpu=self._cpu, cores=1))
        # A step that seems too large for every node is tried on the largest, since the estimate may be wrong.
        memory = min(-(-peak // _MEMORY_UNIT) * _MEMORY_UNIT, max(node.memory for node in nodes))
        needs = Needs(cpu=self._cpu, cores=1, memory=memory, is_step=True)
        arguments = (self._job, title, step, list(paths_by_digest), *contents)
        result, node = self._cluster.call(title, needs, _step_on_node, *arguments, cancel=cancel)
        return result and _with_outputs(result, zstandard.decompress), node


def _with_outputs(result: RemoteResult, convert: Callable[[bytes], bytes]) -> RemoteResult:
    return structs.replace(result, outputs={path: convert(data) for path, data in result.outputs.items()})


def _tools_on_node(job: Job) -> Tools:
    if job.cell.id not in _tools:
        # A node is sent the files that a step reads, so it need not fetch the project's third-party sources.
        _tools[job.cell.id] = _toolchains.locked_tools(job, with_sources=False)
    return _tools[job.cell.id]


def _isolation_on_node(job: Job, _: Listener) -> str:
    return _tools_on_node(job).runner.isolation


def _step_on_node(job: Job, title: str, step: RemoteStep, digests: list[str], *rest: object) -> RemoteResult | None:
    """`rest` holds the compressed file for each digest, and then the listener."""
    *compressed, notify = rest
    assert callable(notify)
    notify(Progress(job.cell.id, f"running {title}"))
    tools = _tools_on_node(job)
    if tools.runner.isolation != "container":
        return None
    contents = {
        digest: zstandard.decompress(data)
        for digest, data in zip(digests, compressed, strict=True)
        if isinstance(data, bytes)
    }
    results = []

    def serve(launcher: Launcher) -> None:
        launcher.greeting()
        try:
            results.append(perform(step, contents, launcher))
        finally:
            launcher.finish(0, b"")

    with tempfile.TemporaryDirectory(prefix="kbuild-") as scratch:
        guests = (paths.SOURCES, paths.BUILD, paths.TOOLS, paths.TEMP)
        own = {guest: Mount(Path(scratch, Path(guest).name), guest, writable=True) for guest in guests}
        for mount in own.values():
            mount.host.mkdir()
        for name, program in compiled_helpers(job, tools, own[paths.BUILD]).items():
            (own[paths.TOOLS].host / name).write_bytes(program)
            (own[paths.TOOLS].host / name).chmod(0o755)
        sandbox = Sandbox(mounts=(*own.values(), *tools.mounts))
        with serving(own[paths.TOOLS].host, serve):
            run(tools.runner.command(sandbox, [f"{paths.TOOLS}/{LAUNCHER}", paths.TOOLS, "true"]))
    result = results[0] if results else None
    return result and _with_outputs(result, functools.partial(zstandard.compress, level=1))
