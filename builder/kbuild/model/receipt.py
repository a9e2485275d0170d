"""A receipt records that one exact wheel ran one test suite on one GPU."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, structs

from kbuild.model.arch import JIT, capability_of, loaded_on, parse_gpu, sorted_archs
from kbuild.model.binaries import Image
from kbuild.model.gpus import Capability
from kbuild.model.manifest import Artifact

RECEIPT_VERSION = 1
RECEIPT_SUFFIX = ".receipt.json"


class Counts(Struct, frozen=True, kw_only=True):
    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0


class TestedGpu(Struct, frozen=True, kw_only=True):
    name: str
    capability: str
    driver: str | None

    @property
    def parsed_capability(self) -> Capability | None:
        gpu = parse_gpu(self.capability)
        return gpu if isinstance(gpu, tuple) else None


class Coverage(Struct, frozen=True, kw_only=True):
    """Which of the wheel's own kernels ran, out of those that the tested GPU loads."""

    ran: int = 0
    total: int | None = None  # This is None if the wheel compiles its kernels at run time, or if none was observed.
    missed: dict[str, tuple[str, ...]] = {}  # These kernels did not run. The keys are their source files.
    not_observed: str = ""  # This says why launches could not be seen. The suite then had to make a CUDA context.

    @property
    def summary(self) -> str:
        if self.not_observed:
            return f"launches were not observed, but the suite used the GPU: {self.not_observed}"
        if self.total is None:
            return f"{self.ran} {'kernel' if self.ran == 1 else 'kernels'} ran, compiled at run time"
        return f"{self.ran} of {self.total} kernels ran"


class Conditions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pass says nothing about a failure unless all of these were the same."""

    suite: str
    gpu: TestedGpu | None
    python: str
    torch: str
    sanitizer: str = ""

    @property
    def machine(self) -> str:
        gpu = f"{self.gpu.name}, driver {self.gpu.driver}" if self.gpu else "a machine with no GPU"
        return f"{gpu}, Python {self.python}, " + (f"torch {self.torch}" if self.torch else "no torch")


class Receipt(Struct, frozen=True, kw_only=True):
    schema_version: int
    wheel: Artifact
    tests_sha256: str
    suite: str
    verdict: Literal["pass", "fail"]
    qualifies: bool  # The suite passed on a GPU. Only such a receipt counts towards publishing.
    problems: tuple[str, ...]
    counts: Counts
    gpu: TestedGpu | None
    python: str
    torch: str  # This is empty if the environment had no torch.
    torch_source: Literal["borrowed", "locked"]
    kbuild_version: str
    finished_at: str
    setup_seconds: float
    test_seconds: float
    emulated: bool = False  # The suite ran under an emulator of the wheel's CPU, and so without a GPU.
    # Older receipts have neither of these. Only a pass on a GPU has a coverage.
    suite_args: tuple[str, ...] | None = None
    coverage: Coverage | None = None
    sanitizer: str = ""  # The suite ran under this tool of compute-sanitizer. Such a pass does not qualify by itself.

    @property
    def file_name(self) -> str:
        """The latest run of a suite on a kind of GPU has this name."""
        gpu = self.capability
        machine = f".sm{gpu[0]}{gpu[1]}" if gpu else ""
        suite = re.sub(r"[^a-z]", "", self.suite)  # A receipt from elsewhere must not choose where a file goes.
        tool = f".{re.sub(r'[^a-z]', '', self.sanitizer)}" if self.sanitizer else ""
        return f"{self.wheel.file}.{suite}{machine}{tool}{RECEIPT_SUFFIX}"

    def lasting_name(self, data: bytes) -> str:
        """Return a name that no other run takes, even when the receipts of several machines are copied together."""
        return f"{self.file_name.removesuffix(RECEIPT_SUFFIX)}.{hashlib.sha256(data).hexdigest()[:12]}{RECEIPT_SUFFIX}"

    @property
    def capability(self) -> Capability | None:
        return self.gpu.parsed_capability if self.gpu else None

    @property
    def conditions(self) -> Conditions:
        return Conditions(
            suite=self.suite, gpu=self.gpu, python=self.python, torch=self.torch, sanitizer=self.sanitizer
        )


class FailedRun(Struct, frozen=True, kw_only=True):
    """A failure of one wheel, and what became of it. A store's catalog keeps these."""

    conditions: Conditions
    finished_at: str
    problem: str  # This is the first of the run's problems.
    tests_sha256: str
    tests_run: int
    waiver: str = ""  # Someone published the wheel in spite of the failure, for this reason.
    passed_at: str = ""  # The same suite passed in the same conditions at this later time.

    @staticmethod
    def of(receipt: Receipt) -> "FailedRun":
        return FailedRun(
            conditions=receipt.conditions,
            finished_at=receipt.finished_at,
            problem=receipt.problems[0][:200] if receipt.problems else "",
            tests_sha256=receipt.tests_sha256,
            tests_run=receipt.counts.passed + receipt.counts.failed,
        )

    @property
    def stands(self) -> bool:
        return not self.waiver and not self.passed_at

    @property
    def summary(self) -> str:
        tool = f" under {self.conditions.sanitizer}" if self.conditions.sanitizer else ""
        text = f"failed its {self.conditions.suite} suite{tool} on {self.conditions.machine}"
        return f"{text}, which was waived: {self.waiver}" if self.waiver else text

    def is_repeated_by(self, receipt: Receipt) -> bool:
        """A run of the same tests in which fewer of them ran may have skipped the one that failed."""
        ran_fewer = receipt.counts.passed + receipt.counts.failed < self.tests_run
        return receipt.conditions == self.conditions and not (ran_fewer and receipt.tests_sha256 == self.tests_sha256)

    def is_cleared_by(self, receipt: Receipt) -> bool:
        return receipt.verdict == "pass" and receipt.finished_at > self.finished_at and self.is_repeated_by(receipt)


def merged_failures(failures: Iterable[FailedRun]) -> tuple[FailedRun, ...]:
    """Combine the records of each run. A waiver or a later pass stays once it is known."""
    runs: dict[tuple[str, Conditions], FailedRun] = {}
    for failure in failures:
        key = (failure.finished_at, failure.conditions)
        first = runs.get(key, failure)
        passed_at = first.passed_at or failure.passed_at
        runs[key] = structs.replace(first, waiver=first.waiver or failure.waiver, passed_at=passed_at)
    return tuple(runs.values())


class GpuCode(Struct, frozen=True):
    """A wheel that has no code compiles its kernels at run time, and needs a receipt from any one GPU."""

    sass: Sequence[str]
    ptx: Sequence[str]

    @staticmethod
    def of(images: Sequence[Image]) -> "GpuCode":
        sass = [image.arch for image in images if image.kind == "sass"]
        return GpuCode(sass, [image.arch for image in images if image.kind == "ptx"])

    @property
    def archs(self) -> tuple[str, ...]:
        """The architectures that need a receipt. PTX needs none if the wheel has SASS for the same GPU."""
        if not self.sass and not self.ptx:
            return (JIT,)
        native = set(map(capability_of, self.sass))
        return sorted_archs([*self.sass, *(arch for arch in self.ptx if capability_of(arch) not in native)])

    def loaded_by(self, gpu: Capability | str | None) -> str | None:
        """Return the architecture that this GPU's driver loads, which is the only one that a test there covers."""
        if not isinstance(gpu, tuple):
            return None
        arch = loaded_on(gpu, self.sass, self.ptx) or JIT
        return arch if arch in self.archs else None
