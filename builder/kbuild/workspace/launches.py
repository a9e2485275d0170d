"""The server that `launch.c` talks to. It admits each compiler to the budget, and records what the compiler used."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from kbuild.system.files import write_atomic
from kbuild.system.process import Cancelled
from kbuild.workspace.budget import Budget, Claim

# This is assumed for a file that has never been compiled here. One with a framework's full headers takes 3 GB.
_UNKNOWN_PEAK = 2 << 30
_MARGIN = 1.15


class CompiledFile(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    seconds: float
    peak_memory: int  # The peak of its largest process, which is what each nvcc thread needs.
    threads: int
    cpu_seconds: float = 0.0
    object_size: int = 0
    cached: bool = False


class Peaks:
    """Remembers each source's peak memory from earlier builds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._peaks = msgspec.json.decode(path.read_bytes(), type=dict[str, int])
        except (OSError, msgspec.DecodeError):
            self._peaks = {}

    def expected(self, source: str) -> int:
        known = self._peaks.get(source)
        return int(known * _MARGIN) if known else max([_UNKNOWN_PEAK, *self._peaks.values()])

    def learn(self, files: list[CompiledFile]) -> None:
        if measured := {file.source: file.peak_memory for file in files if not file.cached}:
            self._peaks = self._peaks | measured
            write_atomic(self._path, msgspec.json.encode(self._peaks))


class Launches:
    def __init__(self, budget: Budget, peaks: Peaks, tools_id: str, on_change: Callable[[], None]) -> None:
        self._budget = budget
        self._peaks = peaks
        self._tools_id = tools_id
        self._on_change = on_change
        self._closed = threading.Event()
        self.running: list[str] = []
        self.finished: list[CompiledFile] = []
        self.just_failed = ""  # A source that did not compile. If others start after it, it was only a probe.

    @contextlib.contextmanager
    def serving(self, folder: Path) -> Iterator[bool]:
        """Yields False on a file system that cannot hold a socket."""
        (folder / "budget").unlink(missing_ok=True)
        descriptor = os.open(folder, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as server:
            try:
                server.bind(f"/proc/self/fd/{descriptor}/budget")
                server.listen(1024)
                listening = True
            except OSError:
                listening = False
            os.close(descriptor)
            acceptor = threading.Thread(target=self._accept, args=(server,), daemon=True)
            acceptor.start()
            try:
                yield listening
            finally:
                self._closed.set()
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)
                acceptor.join(5)
                (folder / "budget").unlink(missing_ok=True)

    def _accept(self, server: socket.socket) -> None:
        handlers = []
        with contextlib.suppress(OSError):
            while True:
                handlers.append(threading.Thread(target=self._serve, args=(server.accept()[0],), daemon=True))
                handlers[-1].start()
        for handler in handlers:
            handler.join()

    def _serve(self, connection: socket.socket) -> None:
        # A launcher that is killed closes its end, which gives its slot back.
        with contextlib.suppress(OSError, ValueError, Cancelled), connection, connection.makefile("rb") as lines:
            targets, _, source = lines.readline(8192).decode(errors="replace").rstrip("\n").partition(" ")
            self.just_failed = ""
            # A file with no GPU code is the same work in every cell that has the same tools.
            same_work = None if int(targets) else (self._tools_id, source)
            claim = Claim(self._peaks.expected(source), max(1, int(targets)), same_work)
            with self._budget.slot(claim, self._closed) as threads:
                started = time.monotonic()
                self.running.append(source)
                self._on_change()
                try:
                    connection.sendall(b"%d\n" % threads)
                    kibibytes, cpu_ms, size, status = map(int, lines.readline(128).split())
                finally:
                    self.running.remove(source)
                if status and not self.just_failed:
                    self.just_failed = source
                seconds = round(time.monotonic() - started, 3)
                self.finished.append(
                    CompiledFile(
                        source=source,
                        seconds=seconds,
                        peak_memory=kibibytes * 1024,
                        threads=threads,
                        cpu_seconds=cpu_ms / 1000,
                        object_size=size,
                    )
                )
