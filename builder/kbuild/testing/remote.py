"""Takes a bundle to a node of a cluster whose GPU fits it, and works on it there."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.nodes import Needs
from kbuild.cluster.tasks import Cluster
from kbuild.model.arch import loaded_on, sm_name
from kbuild.model.events import Event, Listener, Progress
from kbuild.model.gpus import ALL_CAPABILITIES
from kbuild.model.manifest import Manifest
from kbuild.testing.rig import TestOptions

T = TypeVar("T")
# It is called with the bundle, the options, a listener, and the path of each other file that was sent along.
Work = Callable[..., T]


def on_cluster(
    cluster: Cluster, work: Work[T], bundle: Bundle, options: TestOptions, notify: Listener, others: Sequence[Path] = ()
) -> tuple[T, str]:
    """Return what `work` returns, and the name of the node that ran it."""
    manifest = bundle.manifest
    needs = require_node(cluster, manifest, options)
    files = {bundle.path.name: bundle.path.read_bytes()}
    if manifest.tests:
        files[manifest.tests.file] = bundle.file(manifest.tests).read_bytes()
    extra = {path.name: path.read_bytes() for path in others}
    task = f"{manifest.cell.id} {options.suite} {sm_name(options.gpu) if options.gpu else ''}".strip()
    try:
        return cluster.call(task, needs, _on_node, work, bundle, (files, extra), options, task)
    finally:
        notify(Progress(task, finished=True))


def require_node(cluster: Cluster, manifest: Manifest, options: TestOptions) -> Needs:
    needs = _node_needs(manifest, options, cluster)
    cluster.require(needs)
    return needs


def _node_needs(manifest: Manifest, options: TestOptions, cluster: Cluster) -> Needs:
    """Ask for a GPU that runs the wheel's SASS. Settle for one that compiles its PTX only if there is none."""
    cpu = manifest.platform.cpu
    if options.suite == "cpu":
        lock = manifest.toolchain.lock
        is_at_hand = any(node.cpu == cpu for node in cluster.nodes)
        return Needs(cpu=cpu if is_at_hand or lock is None else lock.toolchain.runs_on, cores=1)
    wanted = [options.gpu] if options.gpu else ALL_CAPABILITIES
    if not manifest.cell.archs:
        return Needs(cpu=cpu, gpus=tuple(wanted))
    native = Needs(cpu=cpu, gpus=tuple(gpu for gpu in wanted if loaded_on(gpu, manifest.gpu.sass)))
    if any(map(native.fits, cluster.nodes)):
        return native
    return Needs(cpu=cpu, gpus=tuple(gpu for gpu in wanted if loaded_on(gpu, manifest.gpu.sass, manifest.gpu.ptx)))


def _on_node(
    work: Work[T], bundle: Bundle, sent: Sequence[dict[str, bytes]], options: TestOptions, task: str, notify: Listener
) -> T:
    def notify_as_task(event: Event) -> None:  # Several wheels are tested at once, so each needs its own task name.
        notify(structs.replace(event, task=task) if isinstance(event, Progress) else event)

    with tempfile.TemporaryDirectory(prefix="kbuild-") as temporary:
        # Another wheel may have the same name as the bundle's, so it gets a folder of its own.
        own_folder = Path(temporary, "bundle")
        other_folder = Path(temporary, "others")
        for folder, files in zip((own_folder, other_folder), sent, strict=True):
            folder.mkdir()
            for name, data in files.items():
                (folder / name).write_bytes(data)
        notify(Progress(task, "starting"))
        copy = Bundle(own_folder / bundle.path.name, bundle.manifest)
        return work(copy, options, notify_as_task, *(other_folder / name for name in sent[1]))
