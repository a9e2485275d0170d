"""What all the compiles of one cell's build share, and the state of a single compile."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kbuild.model.cells import Profile
from kbuild.system.process import Cancelled
from kbuild.workspace.budget import Budget, Claim
from kbuild.workspace.steps.costs import CompileStep, Costs
from kbuild.workspace.steps.inputs import FileDigests
from kbuild.workspace.steps.launcher import Invocation, Ran
from kbuild.workspace.steps.records import Result, StepCache
from kbuild.workspace.steps.remote import Workers


@dataclass(frozen=True, kw_only=True)
class Context:
    cell_id: str
    tools_id: str  # This stands for every file of the lock.
    compilers_id: str  # This stands for the compilers alone, so it is the same for every Python and framework.
    budget: Budget
    costs: Costs
    cache: StepCache | None  # None if the compilers are not from a lock.
    reads_cache: bool
    splits: bool  # Whether commands are split into steps. If not, each goes to its compiler as it is.
    profile: Profile
    source_root: str | None  # Debugging information names the sources below this folder, and not the sandbox's.
    workers: Workers | None
    on_change: Callable[[str], None]  # It is given the source of each slow step that starts.
    digests: FileDigests = field(default_factory=FileDigests)
    scratch_locks: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))

    def alone_with(self, key: str, cancel: threading.Event) -> contextlib.AbstractContextManager[None]:
        return self.cache.alone_with(key, cancel) if self.cache and self.reads_cache else contextlib.nullcontext()


class Compilation:
    """One command of the build, and the steps that have been taken for it so far."""

    def __init__(self, context: Context, command: Invocation, source: str) -> None:
        self.context = context
        self.command = command
        self.source = source
        self.started_ns = time.time_ns()
        self.cancel = threading.Event()
        self.steps: list[CompileStep] = []
        self.is_compiled = False  # Whether any step that could have come from a cache has had to run.
        self.running: list[int] = []  # The threads of each step that is running now.
        self.most_threads = 1
        self._priority = context.costs.seconds(source)

    def check_cancelled(self) -> None:
        if self.cancel.is_set():
            raise Cancelled

    @contextlib.contextmanager
    def slot(self, peak: int, most_threads: int = 1) -> Iterator[int]:
        """Wait until a step fits into this machine's budget. Yields the number of threads to use."""
        self.check_cancelled()
        claim = Claim(peak, most_threads, owner=self, priority=self._priority, since_ns=self.started_ns)
        with self.context.budget.slot(claim, self.cancel) as threads:
            yield threads

    @contextlib.contextmanager
    def compiling(self, threads: int = 1) -> Iterator[None]:
        self.is_compiled = True
        self.running.append(threads)
        self.most_threads = max(self.most_threads, sum(self.running))
        self.context.on_change(self.source)
        try:
            yield
        finally:
            self.running.remove(threads)

    def note_run(self, name: str, ran: Ran, node: str | None = None) -> None:
        self.steps.append(
            CompileStep(
                name=name,
                started_at=round(time.time() - ran.seconds, 3),
                seconds=round(ran.seconds, 3),
                cpu_seconds=ran.cpu_seconds,
                peak_memory=ran.peak_memory,
                node=node,
            )
        )

    def note_found(self, name: str, found: Result) -> None:
        cost = found.record.cpu_seconds
        self.steps.append(
            CompileStep(name=name, started_at=round(time.time(), 3), seconds=0, cpu_seconds=cost, cache=found.origin)
        )
