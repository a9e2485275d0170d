"""Running functions on a cluster's nodes, with their progress, and again where a node is lost."""

import contextlib
import pickle
import platform
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import ray
from msgspec import structs
from ray import exceptions
from ray.util.queue import Queue

from kbuild.cluster.nodes import Needs, Node, describe, look_around
from kbuild.errors import CannotCheckError, FailedError, KbuildError, explained
from kbuild.model.events import Event, Listener, Notice, Progress
from kbuild.system.process import Cancelled

_ATTEMPTS = 4
_MOST_AT_ONCE = 256
_SECONDS_TO_ANSWER = 120
_SECONDS_WITHOUT_HEAD = 20  # After 60, Ray ends this process.
_SECONDS_BETWEEN_LOOKS = 0.5
_NODE_LABEL = "ray.io/node-id"
_LOST = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)
_SAME_PACKAGES = "install kbuild with its `ray` extra on every node, in the Python that runs Ray"

T = TypeVar("T")
Item = TypeVar("Item")


def _on_node(
    function: Callable[..., object], cpu: str, inbox: Queue, names: Mapping[str, str], *arguments: object
) -> tuple[object, str]:
    if platform.machine() != cpu:
        raise RuntimeError(f"this node is not {cpu}")
    node = names.get(ray.get_runtime_context().get_node_id()) or socket.gethostname()

    def notify(event: Event) -> None:
        if isinstance(event, Notice):
            event = structs.replace(event, text=f"{node}: {event.text}")
        elif event.status:
            event = structs.replace(event, status=f"{event.status} on {node}")
        inbox.put(pickle.dumps(event))  # As bytes, so that the head need not have kbuild's dependencies.

    try:
        return function(*arguments, notify), node
    except (KbuildError, OSError) as error:
        return explained(error), node


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (exceptions.RayError, ConnectionError) as error:
        raise CannotCheckError(
            "Ray could not run it", fix=f"see Ray's logs, and {_SAME_PACKAGES}", output=str(error)
        ) from None


class Cluster:
    def __init__(self, head: tuple[str, int], notify: Listener) -> None:
        self._head, self.gone, self._left = head, threading.Event(), threading.Event()
        self._notify, self._closed = notify, threading.Event()
        self._relaying, self._surveying = threading.Lock(), threading.Lock()
        self._seen: dict[str, Node | None] = {}  # None for a node that cannot run kbuild.
        self._inbox = Queue(actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}})
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.nodes: list[Node] = []

    def __enter__(self) -> "Cluster":
        with _reported():
            self._survey()
        self._watcher.start()
        threading.Thread(target=self._watch_head, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._left.set()
        self._watcher.join(0 if self.gone.is_set() else 5)

    @property
    def met(self) -> list[Node]:
        """Those that are gone too."""
        return [node for node in [*self._seen.values()] if node]

    def share(self, value: object) -> object:
        """For an argument that many calls take, so that it is sent once."""
        with _reported():
            return ray.put(value)

    def require(self, needs: Needs) -> list[Node]:
        if fitting := [node for node in self.nodes if needs.fits(node)]:
            return fitting
        raise CannotCheckError(
            f"the cluster has no node of {needs}",
            fix="add one, or ask for less with --jobs and --memory" if needs.cores else "add one, and run this again",
            output="\n".join(map(str, self.nodes)),
        )

    def each(self, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """For a function that waits in `call`. All wait at once, so that the order is Ray's to decide."""
        with ThreadPoolExecutor(min(len(items), _MOST_AT_ONCE) or 1) as pool:
            try:
                return list(pool.map(function, items))
            except BaseException:
                self._closed.set()
                raise

    def call(self, task: str, needs: Needs, function: Callable[..., T], *arguments: object) -> tuple[T, str]:
        """Its result, and the node that ran it. The function gets a listener after these arguments."""
        outcome: Future[tuple[T, str]] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._call(task, needs, function, arguments))
            except BaseException as error:
                outcome.set_exception(error)

        # On a thread that can be left behind, because any call of Ray's may hang once the head is gone.
        if not self.gone.is_set():
            threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], _SECONDS_BETWEEN_LOOKS).done:
            if self.gone.is_set():
                fix = "start it, and run this again, which keeps what is done"
                raise CannotCheckError("the cluster's head is gone", fix=fix)
        return outcome.result()

    def _call(self, task: str, needs: Needs, function: Callable[..., T], arguments: Sequence[object]) -> tuple[T, str]:
        with _reported():
            for attempt in range(1, _ATTEMPTS + 1):
                self._notify(Progress(task, "waiting for a node"))
                unfit = self._unfit(needs)
                try:
                    result, node = self._attempt(needs, function, arguments)
                    break
                except _LOST as error:
                    if attempt == _ATTEMPTS:
                        fix = "see Ray's logs. If the nodes run out of memory, raise --memory"
                        raise FailedError(f"its worker was lost {attempt} times", fix=fix, output=str(error)) from None
                    self._notify(Notice(f"{task}: its worker was lost: trying again", warning=True))
                    self._survey()
                except exceptions.RayError:
                    self._survey()
                    if attempt == _ATTEMPTS or self._unfit(needs) == unfit:  # Or else a new node took it unasked.
                        raise
            self._relay()
        if isinstance(result, KbuildError):
            raise result
        return result, node

    def _attempt(self, needs: Needs, function: Callable[..., T], arguments: Sequence[object]) -> tuple[Any, str]:
        fitting = {node.id for node in self.require(needs)}
        if needs.gpus is not None:
            selector = f"in({','.join(fitting)})"
        else:  # By exclusion, so that a node which joins later is used too.
            others = self._unfit(needs)
            selector = f"!in({','.join(others)})" if others else ""
        # A process for each call, so that none holds on to memory or a GPU.
        placed = ray.remote(max_calls=1)(_on_node).options(
            num_cpus=needs.cores,
            num_gpus=int(needs.gpus is not None),
            memory=needs.memory or None,
            label_selector={_NODE_LABEL: selector} if selector else None,
            max_retries=0,  # Ray would wait for ever for a node that is gone.
        )
        reference = placed.remote(
            function, needs.cpu, self._inbox, {node.id: node.name for node in self.nodes}, *arguments
        )
        try:
            while not ray.wait([reference], timeout=_SECONDS_BETWEEN_LOOKS, fetch_local=False)[0]:
                if self._closed.is_set():
                    raise Cancelled
                if not any(node.id in fitting for node in self.nodes):
                    raise exceptions.NodeDiedError("every node that fits is gone")
            result: tuple[Any, str] = ray.get(reference)
        except BaseException:
            with contextlib.suppress(Exception):
                ray.cancel(reference)
            raise
        return result

    def _unfit(self, needs: Needs) -> list[str]:
        return [id for id, node in [*self._seen.items()] if node is None or node.cpu != needs.cpu]

    def _watch_head(self) -> None:
        answered = time.monotonic()
        while not self._left.wait(2) and not self.gone.is_set():
            with contextlib.suppress(OSError), socket.create_connection(self._head, 5):
                answered = time.monotonic()
            if time.monotonic() - answered > _SECONDS_WITHOUT_HEAD:
                self.gone.set()

    def _watch(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            with contextlib.suppress(exceptions.RayError, ConnectionError):  # Those who wait will hear of it.
                self._relay()
                self._survey()

    def _relay(self) -> None:
        with self._relaying:
            for data in self._inbox.get_nowait_batch(self._inbox.size()):
                self._notify(pickle.loads(data))

    def _survey(self) -> None:
        with self._surveying:
            listed: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
            alive = [each for each in listed if each["Alive"] and each["Resources"].keys() & {"CPU", "GPU"}]
            self._meet(each for each in alive if each["NodeID"] not in self._seen)
            self.nodes = [node for each in alive if (node := self._seen[each["NodeID"]])]

    def _meet(self, strangers: Iterable[Mapping[str, Any]]) -> None:
        look = ray.remote(num_cpus=0, max_retries=0)(look_around)
        asked = [(each, look.options(label_selector={_NODE_LABEL: each["NodeID"]}).remote()) for each in strangers]
        for listed, reference in asked:
            try:
                self._seen[listed["NodeID"]] = describe(listed, *ray.get(reference, timeout=_SECONDS_TO_ANSWER))
            except exceptions.RayError as error:
                self._seen[listed["NodeID"]] = None
                cause = str(error).strip().rpartition("\n")[2]
                self._notify(Notice(f"{listed['NodeName']} is left out ({cause}): {_SAME_PACKAGES}", warning=True))
