"""Getting a receipt for each architecture of each wheel: one that is there already, or else by a test."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from kbuild.errors import CannotCheckError, FailedError, KbuildError
from kbuild.formats import documents
from kbuild.host.gpus import host_gpus
from kbuild.model.arch import capability_of, parse_gpu, sorted_archs
from kbuild.model.cells import Cell
from kbuild.model.events import Listener, Notice
from kbuild.model.gpus import Capability
from kbuild.model.receipt import RECEIPT_SUFFIX, RECEIPT_VERSION, Receipt
from kbuild.model.recipe import DEFAULT_SUITES, SuiteName
from kbuild.stages.build.report import Failure
from kbuild.stages.publish.gate import Code
from kbuild.stages.release.checking import Checked
from kbuild.stages.release.report import ArchTest, ReleasedCell, Status
from kbuild.stages.testing.remote import on_cluster
from kbuild.stages.testing.trial import Trial, run_trial
from kbuild.stages.wheels import beside

if TYPE_CHECKING:
    from kbuild.cluster.tasks import Cluster

_WORST_FIRST: tuple[Status, ...] = ("failed", "untested", "waived", "passed")
_SUITES = list(DEFAULT_SUITES)  # Each on a GPU stands for those before it.


@dataclass(frozen=True)
class Qualifier:
    suite: SuiteName
    pythons: tuple[str, ...]
    waived: bool
    cluster: "Cluster | None"
    notify: Listener

    def foretell(self, cells: Sequence[Cell], out: Path) -> None:
        """Says before a long build what cannot be tested after it."""
        lacking = sorted_archs(
            arch
            for cell in cells
            for arch in cell.archs
            if not self._gpus_for(Code(cell.archs, cell.ptx), arch, cell.cpu)
            and not any(out.glob(f"*{cell.local_version}-*{RECEIPT_SUFFIX}"))
        )
        if lacking and not self.waived:
            text = f"{self._place} has no GPU for {', '.join(f'sm_{arch}' for arch in lacking)}"
            self.notify(Notice(f"{text}: publishing will need receipts from elsewhere, or --untested", warning=True))

    def qualify(self, wheels: Sequence[Checked]) -> list[ReleasedCell]:
        pairs = [(wheel, arch) for wheel in wheels if wheel.cell.verify == "pass" for arch in wheel.code.archs]

        def one(pair: tuple[Checked, str]) -> ArchTest:
            return self._test(*pair)

        done = self.cluster.each(one, pairs) if self.cluster else list(map(one, pairs))
        tests: dict[str, list[ArchTest]] = {wheel.cell.id: [] for wheel in wheels}
        for (wheel, _), test in zip(pairs, done, strict=True):
            tests[wheel.cell.id].append(test)
        return [
            structs.replace(
                cell, tests=tuple(own), status=min([cell.status, *(t.status for t in own)], key=_WORST_FIRST.index)
            )
            for cell, own in ((wheel.cell, tests[wheel.cell.id]) for wheel in wheels)
        ]

    @property
    def _place(self) -> str:
        return "the cluster" if self.cluster else "this machine"

    def _gpus_for(self, code: Code, arch: str, cpu: str) -> list[Capability]:
        """The one that the code was compiled for comes first."""
        if self.cluster:
            gpus = {node.gpu for node in self.cluster.nodes if node.gpu and node.cpu == cpu}
        else:
            gpus = {gpu.capability for gpu in host_gpus().visible}
        return sorted(
            (gpu for gpu in gpus if code.tested_by(gpu) == arch), key=lambda gpu: (gpu != capability_of(arch), gpu)
        )

    def _test(self, wheel: Checked, arch: str) -> ArchTest:
        try:
            receipts = self._receipts(wheel, arch)
            # A failure stands until its own suite passes on that kind of GPU.
            failed = next((each for each in receipts if each.verdict != "pass"), None)
            tests, gpus = wheel.manifest.tests, self._gpus_for(wheel.code, arch, wheel.manifest.platform.cpu)
            if failed and not (failed.suite == self.suite and _gpu_of(failed) in gpus):
                return _judged(arch, failed)
            for each in () if failed else receipts:
                enough = each.suite in _SUITES[_SUITES.index(self.suite) :]
                if enough and each.qualifies and each.counts.passed and tests and each.tests_sha256 == tests.sha256:
                    return _judged(arch, each)
            if not gpus:
                fix = "run `kbuild test` on one and copy its receipt beside the wheel, or give --untested REASON"
                raise CannotCheckError(f"{self._place} has no GPU for sm_{arch}", fix=fix)
            return self._run(wheel, arch, (failed and _gpu_of(failed)) or gpus[0])
        except (KbuildError, OSError) as error:
            known = error if isinstance(error, KbuildError) else FailedError.of(error)
            status: Status = "failed" if known.kind != "cannot-check" else "waived" if self.waived else "untested"
            return ArchTest(arch=arch, status=status, error=Failure.of(known))

    def _receipts(self, wheel: Checked, arch: str) -> list[Receipt]:
        found = (
            documents.read(path, Receipt, RECEIPT_VERSION, self.notify) for path in beside(wheel.path, RECEIPT_SUFFIX)
        )
        return [
            each for each in found if each.wheel == wheel.manifest.wheel and wheel.code.tested_by(_gpu_of(each)) == arch
        ]

    def _run(self, wheel: Checked, arch: str, gpu: Capability) -> ArchTest:
        trial, cluster = Trial(self.suite, gpu, self.pythons, fresh_torch=None), self.cluster
        report = (
            on_cluster(cluster, wheel.path, trial, self.notify)
            if cluster
            else run_trial(wheel.path, trial, self.notify)
        )
        seconds = round(report.receipt.setup_seconds + report.receipt.test_seconds, 2)
        test = _judged(arch, report.receipt, report.output)
        return structs.replace(test, started_at=round(time.time() - seconds, 3), seconds=seconds, node=report.node)


def _gpu_of(receipt: Receipt) -> Capability | None:
    gpu = parse_gpu(receipt.gpu.capability) if receipt.gpu else None
    return gpu if isinstance(gpu, tuple) else None


def _judged(arch: str, receipt: Receipt, output: str = "") -> ArchTest:
    if receipt.verdict == "pass":
        return ArchTest(arch=arch, status="passed", receipt=receipt)
    error = FailedError(
        f"the {receipt.suite} suite failed on {receipt.gpu and receipt.gpu.name}",
        where=receipt.wheel.file,
        fix="mend it, or run that suite again if the fault was the machine's. --untested does not waive a failure",
        output=output or "\n".join(receipt.problems),
    )
    return ArchTest(arch=arch, status="failed", receipt=receipt, error=Failure.of(error))
