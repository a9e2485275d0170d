"""From what `--ray` says to a cluster."""

import contextlib
import logging
import re
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.errors import CannotCheckError, UsageError
from kbuild.model.events import Listener, Progress

if TYPE_CHECKING:
    from kbuild.cluster.tasks import Cluster

_SECONDS_TO_CONNECT = 10


@contextlib.contextmanager
def connected(address: str | None, notify: Listener) -> Iterator["Cluster | None"]:
    """None for no address. No cluster is ever started."""
    if address is None:
        yield None
        return
    found = re.fullmatch(r"(?:ray://)?(?:\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", address, re.ASCII)
    if address != "auto" and not (found and 0 < int(found[1]) < 65536):
        fix = "give HOST:PORT or auto on one of its nodes, or ray://HOST:PORT from outside"
        raise UsageError("that is not a Ray cluster's address", where="--ray", fix=fix)
    try:
        import ray

        from kbuild.cluster.tasks import Cluster
    except ModuleNotFoundError:
        raise CannotCheckError("--ray needs Ray", fix="pip install 'kbuild[ray]'") from None
    if ray.is_initialized():
        raise UsageError("this process is connected to Ray already", fix="call ray.shutdown() first")

    with contextlib.ExitStack() as stack:
        notify(Progress(address, "connecting"))
        # The nodes run this very kbuild, whichever they have installed, because it has a say in a wheel's bytes.
        package = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kbuild-")), "kbuild")
        shutil.copytree(Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__"))
        cluster = None
        # Without its head Ray would hang there.
        stack.callback(lambda: (cluster and cluster.gone.is_set()) or ray.shutdown())
        try:
            if found:  # Ray would go on trying for many minutes.
                socket.create_connection(_host_and_port(address), _SECONDS_TO_CONNECT).close()
            with _own_signals():
                settings = {"py_modules": [str(package)]}
                ray.init(address, runtime_env=settings, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:  # Ray raises many kinds.
            fix = (
                "check the address, and that the cluster has this Ray and Python. From outside it, use ray://HOST:PORT"
            )
            raise CannotCheckError(f"Ray at {address} cannot be used", fix=fix, output=str(error)) from None
        head = _host_and_port(address if found else ray.get_runtime_context().gcs_address)
        cluster = stack.enter_context(Cluster(head, notify))
        notify(Progress(address, f"{len(cluster.nodes)} nodes", finished=True))
        yield cluster


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    return host.strip("[]"), int(port)


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """Ray takes SIGTERM for itself."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
