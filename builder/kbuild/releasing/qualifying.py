"""Verifies the wheels of a release, and finds or earns a receipt for each architecture in them."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.rule import gpu_images, read_evidence, refuse_debug_code, suite_failed
from kbuild.checks.fleet import judge
from kbuild.checks.subject import Subject
from kbuild.checks.verdict import Criteria, WheelReport, check_wheel
from kbuild.cluster.tasks import Cluster
from kbuild.compiling.report import CellResult, Failure
from kbuild.errors import CannotCheckError, FailedError, KbuildError, explained
from kbuild.host.gpus import host_gpus
from kbuild.model.arch import arch_name, parse_gpu, sorted_archs
from kbuild.model.cells import Cell
from kbuild.model.events import Listener, Notice, ignore
from kbuild.model.fleet import Machine
from kbuild.model.gpus import Capability
from kbuild.model.receipt import RECEIPT_SUFFIX, GpuCode, Receipt
from kbuild.model.wheel_facts import WheelFacts
from kbuild.releasing.report import ArchTest, ReleasedCell, Status
from kbuild.testing.run import TestOptions, run_tests
from kbuild.wheel.inspection import describe
from kbuild.wheel.opening import for_each_wheel

_WORST_FIRST: tuple[Status, ...] = ("failed", "untested", "waived", "passed")


class Verified(Struct, frozen=True):
    cell: ReleasedCell
    bundle: Bundle
    code: GpuCode


def verify_wheels(built: Sequence[CellResult], machines: dict[str, Machine], notify: Listener) -> list[Verified]:
    """A wheel may have come from a cache or from another job, so the check at the end of its build is not trusted."""
    results = {Path(result.path): result for result in built if result.path}

    def verify(path: Path, facts: WheelFacts) -> Verified:
        bundle = Bundle.open(path, notify)
        report = check_wheel(facts, Criteria(strict=True), path, notify)
        error = _verify_error(report)
        cell = ReleasedCell(
            id=results[path].id,
            status="failed" if error else "passed",
            build=results[path],
            verify=report.verdict,
            error=error,
            findings=report.findings,
            code_sizes=describe(facts).code_sizes,
            # The fleet has no say in the verdict, because no family's wheel is meant for every machine.
            fleet=judge(Subject(facts, machines=machines)).fits,
        )
        return Verified(cell, bundle, GpuCode.of(gpu_images(facts, bundle.manifest)))

    return for_each_wheel(list(results), verify, notify)


def _verify_error(report: WheelReport) -> Failure | None:
    try:
        refuse_debug_code(report)
    except FailedError as error:
        return Failure.of(error)
    if report.verdict == "pass":
        return None
    kind = FailedError if report.verdict == "fail" else CannotCheckError
    fix = "build it again with --no-cache"
    return Failure.of(kind(f"{report.file} does not pass verify", fix=fix, output="\n".join(report.unknown)))


class Qualifier:
    def __init__(self, options: TestOptions, waived: bool, cluster: Cluster | None, notify: Listener) -> None:
        self._options = options
        self._waived = waived
        self._cluster = cluster
        self._notify = notify
        self._place = "the cluster" if cluster else "this machine"
        self._local_gpus = set() if cluster else {gpu.capability for gpu in host_gpus().visible}

    def warn_of_missing_gpus(self, cells: Sequence[Cell], out: Path) -> None:
        """Say before a long build what cannot be tested after it."""
        lacking = []
        for cell in cells:
            code = GpuCode(cell.archs, cell.ptx)
            pattern = f"*{cell.local_version}-*_{cell.cpu}.whl.*.sm*{RECEIPT_SUFFIX}"
            tested_on = [parse_gpu(path.name.split(".")[-3]) for path in out.glob(pattern)]
            untested = set(cell.archs or code.archs).difference(map(code.loaded_by, tested_on))
            lacking += [arch for arch in untested if not self._gpus_for(code, arch, cell.cpu)]
        if lacking and not self._waived:
            text = f"{self._place} has no GPU for {', '.join(arch_name(arch) for arch in sorted_archs(lacking))}"
            self._notify(Notice(f"{text}: publishing will need receipts from elsewhere, or --untested", warning=True))

    def qualify(self, wheels: Sequence[Verified]) -> dict[str, ReleasedCell]:
        work = [(wheel, arch) for wheel in wheels if wheel.cell.verify == "pass" for arch in wheel.code.archs]
        run_all = self._cluster.map if self._cluster else map
        cells = {wheel.cell.id: wheel.cell for wheel in wheels}
        for (wheel, _), test in zip(work, run_all(lambda pair: self._test(*pair), work), strict=True):
            cell = cells[wheel.cell.id]
            status = min(cell.status, test.status, key=_WORST_FIRST.index)
            cells[cell.id] = structs.replace(cell, tests=(*cell.tests, test), status=status)
        return cells

    def _gpus_for(self, code: GpuCode, arch: str, cpu: str) -> list[Capability]:
        """List the GPUs that load this architecture, starting with the one that it was compiled for."""
        gpus = self._local_gpus
        if self._cluster:
            # Nodes that have died count too. Otherwise a crash would look like "no such GPU", which --untested waives.
            gpus = {node.gpu for node in self._cluster.known_nodes if node.gpu and node.cpu == cpu}
        fitting = [gpu for gpu in gpus if code.loaded_by(gpu) == arch]
        own = parse_gpu(arch)
        return sorted(fitting, key=lambda gpu: (gpu != own, gpu))

    def _test(self, wheel: Verified, arch: str) -> ArchTest:
        retried = None  # If the rerun of a failed suite breaks down, that failure stands.
        try:
            evidence = read_evidence(wheel.bundle, wheel.code, self._options.suite, ignore)
            test = _from_receipt(arch, evidence.passes[arch]) if arch in evidence.passes else None
            gpus = self._gpus_for(wheel.code, arch, wheel.bundle.manifest.platform.cpu)
            # A failure stands until its own suite passes on the same kind of GPU.
            for failure in evidence.failures_of(arch):
                if failure.suite != self._options.suite or failure.capability not in gpus:
                    return _from_receipt(arch, failure)
                retried = failure
                test = self._run(wheel, arch, failure.capability)
                if test.status != "passed":
                    break
            if test:
                return test
            if gpus and wheel.bundle.manifest.tests:
                return self._run(wheel, arch, gpus[0])
        except (KbuildError, OSError) as error:  # A test that broke down is never waived.
            status: Status = "untested" if isinstance(error, CannotCheckError) and not retried else "failed"
            return ArchTest(arch=arch, status=status, receipt=retried, error=Failure.of(explained(error)))
        if gpus:
            lack = CannotCheckError("the project has no tests", fix="add some, or give --untested REASON")
        else:
            fix = "run `kbuild test` on one and copy its receipt beside the wheel, or give --untested REASON"
            lack = CannotCheckError(f"{self._place} has no GPU for {arch_name(arch)}", fix=fix)
        return ArchTest(arch=arch, status="waived" if self._waived else "untested", error=Failure.of(lack))

    def _run(self, wheel: Verified, arch: str, gpu: Capability | None) -> ArchTest:
        report = run_tests(wheel.bundle, structs.replace(self._options, gpu=gpu), self._cluster, self._notify)
        seconds = round(report.receipt.setup_seconds + report.receipt.test_seconds, 2)
        test = _from_receipt(arch, report.receipt, report.output)
        return structs.replace(test, started_at=round(time.time() - seconds, 3), seconds=seconds, node=report.node)


def _from_receipt(arch: str, receipt: Receipt, output: str = "") -> ArchTest:
    if receipt.verdict == "pass":
        return ArchTest(arch=arch, status="passed", receipt=receipt)
    error = suite_failed(receipt, receipt.wheel.file, output)
    return ArchTest(arch=arch, status="failed", receipt=receipt, error=Failure.of(error))
