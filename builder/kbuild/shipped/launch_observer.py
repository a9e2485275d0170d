"""Records the name of each GPU kernel that runs in this process, through CUPTI's activity records.

kbuild copies this module into the environment of a test, with a .pth file that starts it in every Python process.
The records come from the GPU, so a kernel in a CUDA graph counts when the graph runs, and not when it is captured.
Where there is no CUPTI, the module records only whether the process made a CUDA context.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import json
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CONCURRENT_KERNEL = 10  # Unlike the plain kind of record, this one does not make kernels run one at a time.
_NAME_OFFSET = 104  # Each version of CUpti_ActivityKernel in CUDA 12 and 13 has the kernel's name here.
_FORCED = 1
_BUFFERS_ARE_ZEROED = 5
_BUFFER_FOR_EACH_THREAD = 9
# Each buffer costs two calls into Python, so a buffer is large. Only the pages that CUPTI writes to take memory.
_BUFFER_BYTES = 64 << 20
_NOT_INITIALIZED = 3

_POINTER = ctypes.POINTER(ctypes.c_size_t)
_Request = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER)
_Completion = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t
)


def _record(log: str, lines: list[bytes]) -> None:
    """Append with a single write, so that the lines of several processes do not mix."""
    with Path(log).open("ab", buffering=0) as file:
        file.write(b"".join(line + b"\n" for line in lines))


def _call_before(action: Callable[[], None], owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


class Observer:
    def __init__(self, library: str, log: str) -> None:
        self._cupti = ctypes.CDLL(library)
        self._log = log
        self._callbacks = (_Request(self._lend_buffer), _Completion(self._read_buffer))
        self._lent: dict[int, mmap.mmap] = {}
        self._spare: list[mmap.mmap] = []
        self._hooked: set[str] = set()
        self._owner = os.getpid()  # A child that was forked from a user of CUDA must not call CUPTI.
        self._is_displaced = False
        self._is_paused = False

    def _set(self, attribute: int, value: int) -> None:
        """A CUPTI that lacks the attribute works without it."""
        size = ctypes.c_size_t(1)
        self._cupti.cuptiActivitySetAttribute(attribute, ctypes.byref(size), ctypes.byref(ctypes.c_uint8(value)))

    def start(self) -> None:
        self._owner = os.getpid()
        self._set(_BUFFERS_ARE_ZEROED, 1)
        self._set(_BUFFER_FOR_EACH_THREAD, 0)
        status = self._cupti.cuptiActivityRegisterCallbacks(*self._callbacks)
        status = status or self._cupti.cuptiActivityEnable(_CONCURRENT_KERNEL)
        if status:
            name = ctypes.c_char_p(b"an unknown error")
            self._cupti.cuptiGetResultString(status, ctypes.byref(name))
            _record(self._log, [b"error %s" % name.value])

    def flush(self) -> None:
        if self._lent and self._owner == os.getpid():
            self._cupti.cuptiActivityFlushAll(_FORCED)

    def stop(self) -> None:
        """CUPTI must be left with no reason to call back, because Python is about to end."""
        if self._owner == os.getpid():
            self._cupti.cuptiActivityDisable(_CONCURRENT_KERNEL)
            self.flush()

    def before_fork(self) -> None:
        """A child can use CUDA if its parent has not. It would then wait for CUPTI's thread, which no fork copies."""
        count = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == _NOT_INITIALIZED:
            self._cupti.cuptiFinalize()
            self._is_paused = True

    def after_fork(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.start()

    def before_test(self) -> None:
        """torch's profiler takes CUPTI over, and turns it off when it is done."""
        self._add_hooks()
        if self._is_displaced:
            self._is_displaced = False
            self.start()

    def _make_way(self) -> None:
        """The profiler would never see the records that went into a buffer of ours."""
        self.flush()
        self._is_displaced = True

    def _add_hooks(self) -> None:
        """Only modules that are already imported get a hook, so that observing changes no import."""
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
        hooks = [
            (self.flush, connection, "send_bytes"),  # A pool kills its workers once they have sent their results.
            (self._make_way, sys.modules.get("torch.autograd.profiler"), "_prepare_profiler"),
        ]
        for action, owner, name in hooks:
            if name not in self._hooked and hasattr(owner, name):
                self._hooked.add(name)
                _call_before(action, owner, name)

    def _lend_buffer(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = self._spare.pop() if self._spare else mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
        address[0] = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        size[0] = _BUFFER_BYTES
        most_records[0] = 0
        self._lent[address[0]] = buffer
        self._add_hooks()

    def _read_buffer(self, _context: int, _stream: int, address: int, _size: int, used: int) -> None:
        names = set()
        record = ctypes.c_void_p()
        arguments = (ctypes.c_void_p(address), ctypes.c_size_t(used), ctypes.byref(record))
        while self._cupti.cuptiActivityGetNextRecord(*arguments) == 0 and record.value:
            if ctypes.c_uint32.from_address(record.value).value == _CONCURRENT_KERNEL:
                names.add(ctypes.c_char_p.from_address(record.value + _NAME_OFFSET).value)
        _record(self._log, [b"kernel " + name for name in names if name])
        if buffer := self._lent.pop(address, None):
            buffer.madvise(mmap.MADV_DONTNEED)  # This gives the memory back, and the pages then read as zeros.
            self._spare.append(buffer)


def _record_context(log: str) -> None:
    """These calls fail, and start nothing, in a process that has not used CUDA."""
    cuda = ctypes.CDLL("libcuda.so.1")
    count, flags, active = (ctypes.c_int() for _ in range(3))
    current = ctypes.c_void_p()
    cuda.cuCtxGetCurrent(ctypes.byref(current))
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value or current.value:
            _record(log, [b"context"])
            return


observer: Observer | None = None


def install() -> None:
    global observer
    if observer:  # Python reads the .pth files of a virtual environment twice.
        return
    settings = json.loads(Path(__file__).with_suffix(".json").read_text())
    finish: Callable[[], None] = functools.partial(_record_context, settings["log"])
    if settings["cupti"]:
        observer = Observer(settings["cupti"], settings["log"])
        observer.start()
        finish = observer.stop
        os.register_at_fork(
            before=observer.before_fork, after_in_parent=observer.after_fork, after_in_child=observer.after_fork
        )
    atexit.register(finish)
    _call_before(finish, os, "_exit")  # The children of multiprocessing end this way, which skips atexit.
