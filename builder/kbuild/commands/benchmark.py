"""`kbuild benchmark` times a wheel against an older one, with the project's benchmark suite."""

import os
import tempfile
from pathlib import Path

from kbuild.bundles.bundle import Bundle
from kbuild.cluster.tasks import connected
from kbuild.errors import NothingToCompareError
from kbuild.model.arch import checked_nvidia_gpu
from kbuild.model.events import Listener, ignore
from kbuild.model.forms import PathLike
from kbuild.model.store import Entry
from kbuild.store.catalogs import NoStoreError
from kbuild.store.choose import open_store
from kbuild.store.predecessors import download, earlier_wheels, is_same_kind, predecessor, require_channel
from kbuild.testing.benchmarks import BenchmarkReport, NotComparableError, run_benchmarks
from kbuild.testing.rig import TestOptions
from kbuild.wheel.opening import wheel_paths


def benchmark(
    wheel: PathLike,
    *,
    against: PathLike,
    store: PathLike | None = None,
    python: PathLike | None = None,
    fresh_torch: bool = False,
    sm: str | int | None = None,
    ray: str | None = None,
    notify: Listener = ignore,
) -> BenchmarkReport:
    """`against` is a wheel's path, or the channel of `store` that holds the wheel's predecessor."""
    options = TestOptions("smoke", (os.fspath(python),) if python else (), checked_nvidia_gpu(sm), fresh_torch)
    bundle = Bundle.open(Path(wheel).absolute(), notify)
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder, connected(ray, notify) as cluster:
        if os.fspath(against).endswith(".whl"):
            return run_benchmarks(bundle, wheel_paths(against)[0].absolute(), options, cluster, notify)
        entry, old = _from_channel(bundle, os.fspath(against), store, Path(folder), notify)
        try:
            return run_benchmarks(bundle, old, options, cluster, notify)
        except NotComparableError as error:
            if is_same_kind(entry, bundle.manifest):
                raise
            raise NothingToCompareError(error.message, fix=error.fix, output=error.output) from None


def _from_channel(
    bundle: Bundle, channel: str, location: PathLike | None, folder: Path, notify: Listener
) -> tuple[Entry, Path]:
    store = open_store(location, None, notify)
    try:
        store.root()
    except NoStoreError as error:
        raise NothingToCompareError(error.message, fix=error.fix) from None
    require_channel(store, channel)
    earlier = earlier_wheels(store, channel, bundle.manifest)
    entry = predecessor(earlier, bundle.manifest)
    if entry is None:
        message = f"{channel} offers no earlier {earlier.name} for the GPUs of {bundle.path.name}"
        raise NothingToCompareError(message, fix="name another channel, or a wheel's file")
    return entry, download(store, earlier, entry, folder)
