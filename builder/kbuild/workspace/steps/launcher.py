"""Talks to `shipped/launch.c`, which runs commands and handles files for kbuild inside the sandbox."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from kbuild.model.sandbox import TEMP
from kbuild.workspace.steps.trace import Trace, read_trace, tracing_variables

SOCKET = "socket"
_LONGEST_TEXT = 1 << 21  # The kernel allows no longer command line.


class LauncherGoneError(Exception):
    """The launcher was killed, as happens when the build is stopped."""


class Invocation(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]


class Ran(Struct, frozen=True, kw_only=True):
    code: int  # This is negative if a signal ended the command.
    messages: bytes
    seconds: float
    cpu_seconds: float
    peak_memory: int
    trace: Trace | None = None


class FileStatus(NamedTuple):
    size: int
    changed_ns: int
    inode: bytes


class Launcher(contextlib.AbstractContextManager["Launcher"]):
    """Paths are the sandbox's. Only `duplicate` may be called from several threads at once."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._replies = connection.makefile("rb")
        self._duplicating = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self._replies.close()
        self._connection.close()

    def greeting(self) -> Invocation:
        """The command that the build gave the launcher."""
        cwd = self._text()
        env = dict(self._text().partition("=")[::2] for _ in range(self._number()))
        return Invocation(tuple(self._text() for _ in range(self._number())), cwd, env)

    def run(self, command: Invocation) -> Ran:
        started = time.monotonic()
        self._send("run", command.cwd, [f"{name}={value}" for name, value in command.env.items()], command.argv)
        messages = self._block() or b""
        return Ran(
            code=os.waitstatus_to_exitcode(self._number()),
            messages=messages,
            peak_memory=self._number() * 1024,
            cpu_seconds=self._number() / 1000,
            seconds=time.monotonic() - started,
        )

    def run_traced(self, command: Invocation) -> Ran:
        log = f"{TEMP}/trace-{os.urandom(8).hex()}"
        ran = self.run(structs.replace(command, env={**command.env, **tracing_variables(command.env, log)}))
        trace = read_trace(self.read(log) or b"", command.env.get("TMPDIR", TEMP))
        self.remove(log)
        return structs.replace(ran, trace=trace)

    def look(self, paths: Sequence[str]) -> list[FileStatus | bool]:
        """Return the status of each plain file. For any other path, return whether something is there."""
        self._send("look", paths)
        found: list[FileStatus | bool] = []
        for line in (self._block() or b"").splitlines():
            if len(line) > 1:
                size, changed_ns, inode = line.split()
                found.append(FileStatus(int(size), int(changed_ns), inode))
            else:
                found.append(bool(line))
        return found

    def read(self, path: str) -> bytes | None:
        self._send("read", path)
        return self._block()

    def write(self, path: str, data: bytes = b"") -> None:
        """The folders on the path are made too. If it ends in a slash, only they are."""
        self._send("write", path, data)
        if error := self._number():
            raise OSError(error, os.strerror(error), path)

    def remove(self, path: str) -> None:
        """Remove a file or an empty folder, if it is there."""
        self._send("remove", path)

    def duplicate(self) -> "Launcher":
        with self._duplicating:
            self._send("duplicate")
            try:
                (descriptor,) = socket.recv_fds(self._connection, 1, 1)[1]
            except (OSError, ValueError):
                raise LauncherGoneError from None
        return Launcher(socket.socket(fileno=descriptor))

    def finish(self, code: int, messages: bytes) -> None:
        """Make the launcher print the messages and exit, as the compiler would have."""
        self._send("finish", messages, str(code))

    def _send(self, *parts: str | bytes | Sequence[str]) -> None:
        chunks = []
        for part in parts:
            if isinstance(part, bytes):
                chunks += [b"%d\0" % len(part), part]
            elif isinstance(part, str):
                chunks.append(os.fsencode(f"{part}\0"))
            else:
                chunks.append(os.fsencode("\0".join([str(len(part)), *part, ""])))
        try:
            self._connection.sendall(b"".join(chunks))
        except OSError:
            raise LauncherGoneError from None

    def _text(self) -> str:
        text = b""
        with contextlib.suppress(OSError):
            while len(text) < _LONGEST_TEXT and (waiting := self._replies.peek()):
                end = waiting.find(b"\0")
                text += self._replies.read(len(waiting) if end < 0 else end + 1)
                if end >= 0:
                    return os.fsdecode(text[:-1])
        raise LauncherGoneError

    def _number(self) -> int:
        try:
            return int(self._text())
        except ValueError:
            raise LauncherGoneError from None

    def _block(self) -> bytes | None:
        size = self._number()
        if size < 0:
            return None
        with contextlib.suppress(OSError):
            if len(data := self._replies.read(size)) == size:
                return data
        raise LauncherGoneError


@contextlib.contextmanager
def serving(folder: Path, serve: Callable[[Launcher], None]) -> Iterator[bool]:
    """Call `serve`, on a thread of its own, for each launcher that connects.

    Yields False on a file system that cannot hold a socket.
    """

    def handle(connection: socket.socket) -> None:
        with contextlib.suppress(LauncherGoneError), Launcher(connection) as launcher:
            serve(launcher)

    def accept() -> None:
        handlers = []
        with contextlib.suppress(OSError):
            while True:
                handlers.append(threading.Thread(target=handle, args=(server.accept()[0],), daemon=True))
                handlers[-1].start()
        for handler in handlers:
            handler.join()

    (folder / SOCKET).unlink(missing_ok=True)
    descriptor = os.open(folder, os.O_PATH)
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.bind(f"/proc/self/fd/{descriptor}/{SOCKET}")
            server.listen(1024)
            listening = True
        except OSError:
            listening = False
        os.close(descriptor)
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield listening
        finally:
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            acceptor.join(5)
            (folder / SOCKET).unlink(missing_ok=True)
