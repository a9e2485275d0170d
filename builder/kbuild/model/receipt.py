"""The receipt: proof that one exact wheel ran one suite on one GPU."""

from typing import Literal

from msgspec import Struct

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


class Receipt(Struct, frozen=True, kw_only=True):
    schema_version: int
    wheel: Artifact
    tests_sha256: str
    suite: str
    verdict: Literal["pass", "fail"]
    qualifies: bool  # Passed on a GPU. Only such a receipt counts towards publishing.
    problems: tuple[str, ...]
    counts: Counts
    gpu: TestedGpu | None
    python: str
    torch: str
    torch_source: Literal["borrowed", "locked"]
    kbuild_version: str
    finished_at: str
    setup_seconds: float
    test_seconds: float

    @property
    def file_name(self) -> str:
        machine = f".sm{self.gpu.capability.replace('.', '')}" if self.gpu else ""
        return f"{self.wheel.file}.{self.suite}{machine}{RECEIPT_SUFFIX}"
