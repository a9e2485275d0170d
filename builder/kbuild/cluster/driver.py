"""The process that talks to Ray. It runs functions on nodes, relays their progress, and retries if a node is lost."""

import contextlib
import logging
import os
import pickle
import platform
import signal
import socket
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from msgspec import structs
from ray import exceptions
from ray.util.queue import Queue

from kbuild.cluster.nodes import Needs, Node, describe, probe_node, refusal
from kbuild.errors import CannotCheckError, FailedError, KbuildError, explained
from kbuild.model.events import Event, Notice, Progress

_ATTEMPTS = 4
_SECONDS_TO_ANSWER = 120
_SECONDS_BETWEEN_POLLS = 0.5
_NODE_LABEL = "ray.io/node-id"
_LOST = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)
_SAME_PACKAGES = "install kbuild with its `ray` extra on every node, in the Python that runs Ray"


def _on_node(cpu: str, inbox: Queue, names: dict[str, str], *parts: bytes) -> tuple[bytes, str]:
    if platform.machine() != cpu:
        raise RuntimeError(f"this node is not {cpu}")
    node = names.get(ray.get_runtime_context().get_node_id()) or socket.gethostname()

    def notify(event: Event) -> None:
        if isinstance(event, Notice):
            event = structs.replace(event, text=f"{node}: {event.text}")
        elif event.status:
            event = structs.replace(event, status=f"{event.status} on {node}")
        inbox.put(pickle.dumps(event))  # Events travel as bytes, so that the head needs none of kbuild's dependencies.

    function, *arguments = map(pickle.loads, parts)
    try:
        return pickle.dumps(function(*arguments, notify)), node
    except (KbuildError, OSError) as error:
        return pickle.dumps(explained(error)), node


_IN_A_KEPT_PROCESS = ray.remote(_on_node)
_IN_ITS_OWN_PROCESS = ray.remote(max_calls=1)(_on_node)  # This one holds on to no memory and no GPU afterwards.


class Driver:
    """`Cluster` calls the public methods by name, over the socket that is this process's standard input."""

    def __init__(self) -> None:
        self._connection = Connection(0)
        self._sending = threading.Lock()
        self._relaying = threading.Lock()
        self._surveying = threading.Lock()
        self._seen: dict[str, Node | None] = {}  # A node that cannot run kbuild has None.
        self._alive: list[Node] = []
        self._shared: dict[int, Any] = {}
        self._running: set[Any] = set()

    def serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while request := self._connection.recv():
                threading.Thread(target=self._answer, args=request, daemon=True).start()
        signal.alarm(10)  # Without its head, Ray would hang in the calls below.
        for task in list(self._running):
            ray.cancel(task)
        ray.shutdown()
        os._exit(0)

    def _answer(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            result = getattr(self, method)(*arguments)
        except KbuildError as error:
            result = error
        except Exception as error:  # Ray raises many kinds.
            fix = f"see Ray's logs, and {_SAME_PACKAGES}"
            result = CannotCheckError("Ray could not run it", fix=fix, output=str(error))
        self._send(result, number)

    def _send(self, value: object, number: int | None = None) -> None:
        """A message with no number is an event."""
        with self._sending:
            self._connection.send((number, value))

    def connect(self, address: str) -> str:
        """Return the address of the head."""
        try:
            if address != "auto" and (refused := refusal(address)):  # Ray would go on trying for many minutes.
                raise refused
            settings = {"py_modules": [str(Path(__file__).parents[1])]}
            ray.init(address, runtime_env=settings, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:
            fix = "check the address, and that the cluster has this Ray and Python. From outside, use ray://HOST:PORT"
            raise CannotCheckError(f"Ray at {address} cannot be used", fix=fix, output=str(error)) from None
        self._inbox = Queue(actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}})
        self._survey()
        threading.Thread(target=self._watch, daemon=True).start()
        return ray.get_runtime_context().gcs_address if address == "auto" else address

    def live_nodes(self) -> list[Node]:
        return self._alive

    def known_nodes(self) -> list[Node]:
        return [node for node in list(self._seen.values()) if node]

    def require(self, needs: Needs) -> list[Node]:
        if fitting := [node for node in self._alive if needs.fits(node)]:
            return fitting
        fix = "add one, or ask for less with --jobs and --memory" if needs.cores else "add one, and run this again"
        raise CannotCheckError(f"the cluster has no node of {needs}", fix=fix, output="\n".join(map(str, self._alive)))

    def share(self, data: bytes) -> int:
        reference = ray.put(data)
        self._shared[id(reference)] = reference
        return id(reference)

    def call(self, task: str, needs: Needs, parts: list[bytes | int]) -> Any:
        """Each part is pickled, or is the number of a shared value. The first is the function."""
        arguments = [self._shared[part] if isinstance(part, int) else part for part in parts]
        for attempt in range(1, _ATTEMPTS + 1):
            if not needs.is_step:
                self._send(Progress(task, "waiting for a node"))
            unfit = self._unfit(needs)
            try:
                result = self._attempt(needs, arguments)
                break
            except _LOST as error:
                if attempt == _ATTEMPTS:
                    fix = "see Ray's logs. If the nodes run out of memory, raise --memory"
                    raise FailedError(f"its worker was lost {attempt} times", fix=fix, output=str(error)) from None
                self._send(Notice(f"{task}: its worker was lost: trying again", warning=True))
                self._survey()
            except exceptions.RayError:
                self._survey()
                # A node that had only just joined may have taken work that it cannot do. Then it is worth a retry.
                if attempt == _ATTEMPTS or self._unfit(needs) == unfit:
                    raise
        self._relay()
        return result

    def _attempt(self, needs: Needs, arguments: list[Any]) -> Any:
        fitting = {node.id for node in self.require(needs)}
        selector = None
        if needs.gpus is not None:
            selector = {_NODE_LABEL: f"in({','.join(fitting)})"}
        elif unfit := self._unfit(needs):  # Excluding nodes lets Ray also use a node that joins later.
            selector = {_NODE_LABEL: f"!in({','.join(unfit)})"}
        placed = (_IN_A_KEPT_PROCESS if needs.is_step else _IN_ITS_OWN_PROCESS).options(
            num_cpus=needs.cores,
            num_gpus=int(needs.gpus is not None),
            memory=needs.memory or None,
            label_selector=selector,
            max_retries=0,  # Ray's own retry would wait for ever for a node that is gone.
        )
        task = placed.remote(needs.cpu, self._inbox, {node.id: node.name for node in self._alive}, *arguments)
        self._running.add(task)
        try:
            while not ray.wait([task], timeout=_SECONDS_BETWEEN_POLLS, fetch_local=False)[0]:
                if not any(node.id in fitting for node in self._alive):
                    ray.cancel(task)
                    raise exceptions.NodeDiedError("every node that fits is gone")
            return ray.get(task)
        finally:
            self._running.discard(task)

    def _unfit(self, needs: Needs) -> list[str]:
        return [node_id for node_id, node in list(self._seen.items()) if node is None or node.cpu != needs.cpu]

    def _watch(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            with contextlib.suppress(exceptions.RayError, ConnectionError):  # The waiting calls get the same error.
                self._relay()
                self._survey()

    def _relay(self) -> None:
        with self._relaying:
            for data in self._inbox.get_nowait_batch(self._inbox.size()):
                self._send(pickle.loads(data))

    def _survey(self) -> None:
        with self._surveying:
            listed: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
            alive = {row["NodeID"]: row for row in listed if row["Alive"] and row["Resources"].keys() & {"CPU", "GPU"}}
            probe = ray.remote(num_cpus=0, max_retries=0)(probe_node)
            new = [node_id for node_id in alive if node_id not in self._seen]
            probes = {node_id: probe.options(label_selector={_NODE_LABEL: node_id}).remote() for node_id in new}
            for node_id, task in probes.items():
                try:
                    self._seen[node_id] = describe(alive[node_id], *ray.get(task, timeout=_SECONDS_TO_ANSWER))
                except exceptions.RayError as error:
                    self._seen[node_id] = None
                    cause = str(error).strip().rpartition("\n")[2]
                    text = f"{alive[node_id]['NodeName']} is left out ({cause}): {_SAME_PACKAGES}"
                    self._send(Notice(text, warning=True))
            self._alive = [node for node in map(self._seen.get, alive) if node]
