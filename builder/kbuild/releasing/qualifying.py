"""Verifies the wheels of a release, and finds or earns a receipt for each architecture in them."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.evidence import Evidence, read_evidence, suite_failed
from kbuild.bundles.rule import Policy, excuse_for, gpu_images, outside_fleet, refuse_debug_code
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
from kbuild.model.receipt import RECEIPT_SUFFIX, FailedRun, GpuCode, Receipt
from kbuild.model.wheel_facts import WheelFacts
from kbuild.releasing.report import ArchTest, ReleasedCell, Status
from kbuild.testing.rig import TestOptions
from kbuild.testing.run import TestReport, run_tests
from kbuild.wheel.inspection import describe
from kbuild.wheel.opening import for_each_wheel

_WORST_FIRST: tuple[Status, ...] = ("failed", "untested", "waived", "passed")
_GPU_OF_RECEIPT = re.compile(r"\.whl\.[a-z]+\.(sm[0-9]+)\.")


class Verified(Struct, frozen=True):
    cell: ReleasedCell
    bundle: Bundle
    code: GpuCode
    outside_fleet: frozenset[str]  # No machine of the fleet loads these architectures.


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
        code = GpuCode.of(gpu_images(facts, bundle.manifest))
        return Verified(cell, bundle, code, outside_fleet(code, machines, cell.fleet))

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


class TestMachines:
    """The GPUs that a release can use, on this machine or on a cluster."""

    def __init__(self, options: TestOptions, cluster: Cluster | None) -> None:
        self.options = options
        self.cluster = cluster
        self.place = "the cluster" if cluster else "this machine"
        self._local_gpus = set() if cluster else {gpu.capability for gpu in host_gpus().visible}

    def gpus_for(self, code: GpuCode, arch: str, cpu: str) -> list[Capability]:
        """List the GPUs that load this architecture, starting with the one that it was compiled for."""
        gpus = self._local_gpus
        if self.cluster:
            # Nodes that have died count too. Otherwise a crash would look like "no such GPU", which --untested waives.
            gpus = {node.gpu for node in self.cluster.known_nodes if node.gpu and node.cpu == cpu}
        fitting = [gpu for gpu in gpus if code.loaded_by(gpu) == arch]
        own = parse_gpu(arch)
        return sorted(fitting, key=lambda gpu: (gpu != own, gpu))


class Qualifier:
    def __init__(self, machines: TestMachines, policy: Policy, notify: Listener) -> None:
        self._machines = machines
        self._policy = policy
        self._notify = notify

    def warn_of_missing_gpus(self, cells: Sequence[Cell], out: Path) -> None:
        """Say before a long build what cannot be tested after it."""
        fleet = [parse_gpu(machine.gpu) for machine in self._policy.machines.values()]
        lacking = []
        for cell in cells:
            code = GpuCode(cell.archs, cell.ptx)
            paths = out.glob(f"*{cell.local_version}-*_{cell.cpu}.whl.*{RECEIPT_SUFFIX}")
            tested_on = [parse_gpu(found[1]) for path in paths if (found := _GPU_OF_RECEIPT.search(path.name))]
            untested = set(cell.archs or code.archs).difference(map(code.loaded_by, tested_on))
            if fleet:
                untested.intersection_update(map(code.loaded_by, fleet))
            lacking += [arch for arch in untested if not self._machines.gpus_for(code, arch, cell.cpu)]
        if lacking and not self._policy.untested_reason:
            text = f"{self._machines.place} has no GPU for {', '.join(map(arch_name, sorted_archs(lacking)))}"
            ways = "receipts from elsewhere" if fleet else "receipts from elsewhere, a --fleet that has no such GPU"
            self._notify(Notice(f"{text}: publishing will need {ways}, or --untested", warning=True))

    def qualify(self, wheels: Sequence[Verified]) -> dict[str, ReleasedCell]:
        work = [(wheel, arch) for wheel in wheels if wheel.cell.verify == "pass" for arch in wheel.code.archs]
        run_all = self._machines.cluster.map if self._machines.cluster else map
        cells = {wheel.cell.id: wheel.cell for wheel in wheels}
        for (wheel, _), test in zip(work, run_all(lambda pair: self._test(*pair), work), strict=True):
            cell = cells[wheel.cell.id]
            status = min(cell.status, test.status, key=_WORST_FIRST.index)
            cells[cell.id] = structs.replace(cell, tests=(*cell.tests, test), status=status)
        return cells

    def _test(self, wheel: Verified, arch: str) -> ArchTest:
        failures: list[Receipt] = []
        gpus = self._machines.gpus_for(wheel.code, arch, wheel.bundle.manifest.platform.cpu)
        try:
            evidence = self._evidence(wheel)
            failures = evidence.failures_of(arch)
            reports = [self._run(wheel, gpu) for gpu in self._gpus_to_use(wheel, evidence, arch, gpus)]
            reports += self._sanitize(wheel, arch, gpus)
            test = self._judge(wheel, arch, reports, bool(gpus))
        except (KbuildError, OSError) as error:  # A test that broke down is never waived.
            status: Status = "untested" if isinstance(error, CannotCheckError) and not failures else "failed"
            receipt = failures[0] if failures else None
            return ArchTest(arch=arch, status=status, receipt=receipt, error=Failure.of(explained(error)))
        if not reports:
            return test
        seconds = round(sum(report.receipt.setup_seconds + report.receipt.test_seconds for report in reports), 2)
        return structs.replace(test, started_at=round(time.time() - seconds, 3), seconds=seconds, node=reports[-1].node)

    def _evidence(self, wheel: Verified) -> Evidence:
        return read_evidence(wheel.bundle, wheel.code, self._policy.minimum_suite, ignore)

    def _gpus_to_use(self, wheel: Verified, evidence: Evidence, arch: str, gpus: list[Capability]) -> list[Capability]:
        """A failed suite runs again if this may be the machine that it failed on, unless the failure is waived."""
        failures = evidence.failures_of(arch)
        if failures and not self._policy.failure_waiver:
            plain = [failure for failure in failures if not failure.sanitizer]
            failed_on = [failure.capability for failure in plain if failure.suite == self._policy.minimum_suite]
            return [gpu for gpu in gpus if gpu in failed_on]
        has_passed = arch in evidence.passes or arch in evidence.unsanitized
        return gpus[:1] if wheel.bundle.manifest.tests and not has_passed else []

    def _sanitize(self, wheel: Verified, arch: str, gpus: list[Capability]) -> list[TestReport]:
        """Once the suite itself has passed, run the smoke suite under each sanitizer that is still required."""
        reports = []
        for tool in self._evidence(wheel).unsanitized.get(arch, ()) if gpus else ():
            options = structs.replace(self._machines.options, gpu=gpus[0], suite="smoke", sanitizer=tool)
            reports.append(run_tests(wheel.bundle, options, self._machines.cluster, self._notify))
        return reports

    def _run(self, wheel: Verified, gpu: Capability) -> TestReport:
        options = structs.replace(self._machines.options, gpu=gpu)
        return run_tests(wheel.bundle, options, self._machines.cluster, self._notify)

    def _judge(self, wheel: Verified, arch: str, reports: list[TestReport], has_gpu: bool) -> ArchTest:
        """Judge an architecture by all its receipts, now that those of `reports` are among them."""
        evidence = self._evidence(wheel)
        failures = evidence.failures_of(arch)
        waiver = self._policy.failure_waiver
        if failures and not waiver:
            outputs = [report.output for report in reports if report.receipt == failures[0]]
            file = failures[0].wheel.file
            output = outputs[0] if outputs else "\n".join(failures[0].problems)
            error = suite_failed(file, FailedRun.of(failures[0]), file, output)
            return ArchTest(arch=arch, status="failed", receipt=failures[0], error=Failure.of(error))
        waived = tuple(structs.replace(FailedRun.of(failure), waiver=waiver) for failure in failures)
        if arch in evidence.passes:
            return ArchTest(arch=arch, status="passed", receipt=evidence.passes[arch], waived_failures=waived)
        for report in reports:
            if report.shortfall:
                fix = "test more kernels, release with a larger --suite, or change tests.kernel_coverage"
                short = CannotCheckError(f"{arch_name(arch)} passed, but {report.shortfall}", fix=fix)
                return ArchTest(arch=arch, status="untested", receipt=report.receipt, error=Failure.of(short))
        excuse = excuse_for(arch, evidence, wheel.outside_fleet, self._policy)
        if waived and has_gpu:
            return ArchTest(arch=arch, status="waived", receipt=failures[0], waiver=excuse, waived_failures=waived)
        status: Status = "waived" if excuse else "untested"
        if tools := evidence.unsanitized.get(arch):
            fix = "run `kbuild test --for-release` on such a GPU, and copy its receipts beside the wheel"
            lack = CannotCheckError(f"{arch_name(arch)} has passed, but not under {' and '.join(tools)}", fix=fix)
            return ArchTest(arch=arch, status=status, error=Failure.of(lack), waiver=excuse, waived_failures=waived)
        return ArchTest(
            arch=arch, status=status, error=self._lack(arch, has_gpu), waiver=excuse, waived_failures=waived
        )

    def _lack(self, arch: str, has_gpu: bool) -> Failure:
        if has_gpu:
            return Failure.of(CannotCheckError("the project has no tests", fix="add some, or give --untested REASON"))
        fix = "run `kbuild test` on one and copy its receipt beside the wheel, or give --untested REASON"
        if not self._policy.machines:
            fix += ". If your machines have no such GPU, name them with --fleet FILE instead"
        return Failure.of(CannotCheckError(f"{self._machines.place} has no GPU for {arch_name(arch)}", fix=fix))
