"""One budget of cores and memory, which is shared by every compiler of every cell."""

import contextlib
import math
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kbuild.errors import UsageError
from kbuild.host.resources import usable_cores, usable_memory
from kbuild.model.forms import parse_size
from kbuild.system.process import Cancelled

# Ninja starts its jobs one by one. Spare cores are shared out only once it has had time to start them all.
_SETTLE_SECONDS = 0.05
# The rest of the memory is left to the kernel, the linker and kbuild.
_USABLE_SHARE = 0.9


@dataclass(eq=False)
class Claim:
    peak: int  # The memory that each thread is expected to need, in bytes.
    most_threads: int = 1
    owner: Hashable = None  # Claims that share this are steps of one file, and together count as one job.
    priority: float = math.inf  # Of the claims that fit, the highest starts first.
    since_ns: int = 0  # When its file was started.
    threads: int = 0  # The number of threads that were granted.


class Budget:
    def __init__(self, cores: int, memory: int, jobs: int | None = None, threads: int | None = None) -> None:
        """The user's `jobs` and `threads` may add up to more cores than there are. Memory is never overbooked."""
        self.jobs = jobs or max(1, cores // (threads or 1))
        self.memory = memory
        self._cores = max(self.jobs * threads, cores) if threads else jobs or cores
        self._fixed_threads = threads
        self._most_threads = threads or cores
        self._waiting: list[Claim] = []
        self._running: list[Claim] = []
        self._changed = threading.Condition()

    @property
    def limits(self) -> tuple[int, int]:
        return self.jobs, min(self._most_threads, self._cores)

    def shrink(self, tried: tuple[int, int], threaded: bool) -> bool:
        """Lower the limits after a compiler was killed under `tried`. Returns False if they cannot go lower."""
        with self._changed:
            if self.limits == tried:
                if self.jobs == 1 and not threaded:
                    return False
                self.jobs = max(1, self.jobs // 2)
                self._most_threads = 1
            return True

    @contextlib.contextmanager
    def slot(self, claim: Claim, cancel: threading.Event) -> Iterator[int]:
        """Wait until the claim fits. Yields the number of threads to use."""
        with self._changed:
            self._waiting.append(claim)
        try:
            if claim.most_threads > 1:
                time.sleep(_SETTLE_SECONDS)
            with self._changed:
                while not (threads := self._grant_in_turn(claim)):
                    self._changed.wait(0.2)
                    if cancel.is_set():
                        raise Cancelled
                claim.threads = threads
                self._waiting.remove(claim)
                self._running.append(claim)
                self._changed.notify_all()
            yield threads
        finally:
            with self._changed:
                (self._running if claim.threads else self._waiting).remove(claim)
                self._changed.notify_all()

    def _grant_in_turn(self, claim: Claim) -> int:
        threads = self._grant(claim)
        rank = self._rank(claim)
        if threads and any(self._rank(other) > rank and self._grant(other) for other in self._waiting):
            return 0
        return threads

    def _rank(self, claim: Claim) -> tuple[float, int, int]:
        """Equally slow files each get a core before one gets two. Otherwise the last would end alone."""
        siblings = sum(other.owner == claim.owner for other in self._running) if claim.owner else 0
        return claim.priority, -siblings, -claim.since_ns

    def _grant(self, claim: Claim) -> int:
        owners = [other.owner or other for other in self._running]
        siblings = owners.count(claim.owner)
        if siblings >= self._most_threads or (not siblings and len(set(owners)) >= self.jobs):
            return 0
        cores = self._cores - sum(other.threads for other in self._running)
        memory = self.memory - sum(other.threads * other.peak for other in self._running)
        # One file compiles faster on many threads, but a queue of files is faster with one thread for each.
        wanted = self._fixed_threads or max(1, cores // len(self._waiting))
        threads = min(wanted, claim.most_threads, self._most_threads, cores, memory // max(claim.peak, 1))
        # A file that seems too large even by itself is tried alone, since the estimate may be wrong.
        return max(threads, 0 if self._running else 1)


def machine_budget(jobs: int | None = None, threads: int | None = None, memory: str | None = None) -> Budget:
    """The budget of this machine, within the user's limits."""
    if min(jobs or 1, threads or 1) < 1:
        raise UsageError("jobs and nvcc threads must be 1 or more", fix="leave them out to use the whole machine")
    allowed = parse_size(memory, "--memory") if memory else int(usable_memory() * _USABLE_SHARE)
    return Budget(usable_cores(), allowed, jobs, threads)
