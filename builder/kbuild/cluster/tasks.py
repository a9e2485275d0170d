"""A cluster as the user's process sees it. Each request goes to a driver process, which alone talks to Ray.

When the head dies, Ray's C++ library may end the process that it runs in, and Python cannot catch that. So the
user's process never loads Ray, and lives to say what happened.
"""

import contextlib
import importlib.util
import itertools
import pickle
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from subprocess import Popen
from typing import Any, TypeVar

from kbuild.cluster.nodes import Needs, Node, refusal
from kbuild.errors import CannotCheckError, KbuildError, UsageError
from kbuild.model.events import Listener, Progress
from kbuild.system.process import Cancelled, redact

_DRIVER = [sys.executable, "-c", "from kbuild.cluster.driver import Driver; Driver().serve()"]
_MOST_AT_ONCE = 256
_SECONDS_WITHOUT_HEAD = 20  # A head that is restarted within this time keeps its work.

T = TypeVar("T")
Item = TypeVar("Item")


class Shared(int):
    """The number under which the driver keeps a shared value."""


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    def __init__(self, folder: Path, notify: Listener) -> None:
        from multiprocessing import Pipe

        self._head = ""  # This is the head's address, once the driver has connected.
        self._notify = notify
        self._log = folder / "driver.log"
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._sending = threading.Lock()
        self._cancelled = threading.Event()
        # The nodes run this very kbuild, whichever one they have installed, because it decides a wheel's bytes.
        shutil.copytree(Path(__file__).parents[1], folder / "kbuild", ignore=shutil.ignore_patterns("__pycache__"))
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:  # In a session of its own, the driver does not get the user's Ctrl-C.
            stdin = theirs.fileno()
            self._driver = Popen(_DRIVER, cwd=folder, stdin=stdin, stdout=log, stderr=log, start_new_session=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __exit__(self, *_: object) -> None:
        """Give the driver a few seconds to cancel what still runs."""
        self._send(None)
        self._reader.join(10)
        self._driver.kill()
        self._driver.wait()

    def connect(self, address: str) -> None:
        self._head = self._ask("connect", address)

    @property
    def nodes(self) -> list[Node]:
        return list(self._ask("live_nodes"))

    @property
    def known_nodes(self) -> list[Node]:
        """Every node that the cluster has had since kbuild connected, including those that are gone."""
        return list(self._ask("known_nodes"))

    def require(self, needs: Needs) -> list[Node]:
        return list(self._ask("require", needs))

    def share(self, value: object) -> object:
        """Send a value once. The result stands for it as an argument of any number of calls."""
        return Shared(self._ask("share", pickle.dumps(value)))

    def map(self, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Map a function that waits in `call`. All items wait at once, so that Ray decides their order."""
        with ThreadPoolExecutor(min(len(items), _MOST_AT_ONCE) or 1) as pool:
            try:
                return list(pool.map(function, items))
            except BaseException:
                self.cancel()
                raise

    def cancel(self) -> None:
        """Make every call that is waiting raise `Cancelled`."""
        self._cancelled.set()

    def call(
        self,
        task: str,
        needs: Needs,
        function: Callable[..., T],
        *arguments: object,
        cancel: threading.Event | None = None,
    ) -> tuple[T, str]:
        """Return the function's result and the node that ran it. It gets a listener after these arguments."""
        parts = [int(part) if isinstance(part, Shared) else pickle.dumps(part) for part in (function, *arguments)]
        data, node = self._ask("call", task, needs, parts, cancel=cancel)
        result = pickle.loads(data)
        if isinstance(result, KbuildError):
            raise result
        return result, node

    def _ask(self, method: str, *arguments: object, cancel: threading.Event | None = None) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        self._send((number, method, arguments))
        while not wait([answer], 0.2).done:
            if self._cancelled.is_set() or (cancel and cancel.is_set()):
                raise Cancelled
            if not self._reader.is_alive() and not answer.done():
                time.sleep(2)  # A dying head may take the driver with it a moment before its own port closes.
                output = redact(self._log.read_text(errors="replace"))[-4000:]
                error = CannotCheckError("Ray's driver ended", fix="see Ray's logs, and run this again", output=output)
                answer.set_result(error)
        result = answer.result()
        if not isinstance(result, KbuildError):
            return result
        if self._head and refusal(self._head):
            raise CannotCheckError("the cluster's head is gone", fix="start it, and run this again to do the rest")
        raise result

    def _send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # If the driver is dead, the reader finds that out.
            self._connection.send(message)

    def _read(self) -> None:
        """Pass on events and answers until the driver ends. Without a head Ray may hang, so then end the driver."""
        heard = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            while time.monotonic() - heard < _SECONDS_WITHOUT_HEAD:
                if self._connection.poll(2):
                    number, value = self._connection.recv()
                    if number is None:
                        self._notify(value)
                    else:
                        self._answers.pop(number).set_result(value)
                elif self._head and refusal(self._head):
                    continue
                heard = time.monotonic()
        self._driver.kill()


@contextlib.contextmanager
def connected(address: str | None, notify: Listener) -> Iterator[Cluster | None]:
    """Connect to the cluster that `--ray` names, or yield None if it names none. This never starts a cluster."""
    if address is None:
        yield None
        return
    match = re.fullmatch(r"(?:ray://)?(?:\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", address, re.ASCII)
    if address != "auto" and not (match and 0 < int(match[1]) < 65536):
        fix = "give HOST:PORT or auto on one of its nodes, or ray://HOST:PORT from outside"
        raise UsageError("that is not a Ray cluster's address", where="--ray", fix=fix)
    if importlib.util.find_spec("ray") is None:
        raise CannotCheckError("--ray needs Ray", fix="pip install 'kbuild[ray]'")
    notify(Progress(address, "connecting"))
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder, Cluster(Path(folder), notify) as cluster:
        cluster.connect(address)
        notify(Progress(address, f"{len(cluster.nodes)} nodes", finished=True))
        yield cluster
