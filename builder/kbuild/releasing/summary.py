"""Sums a release up: the wheel that each machine gets, and what the headline must not leave unsaid."""

from collections.abc import Iterator, Sequence

from kbuild.model.arch import arch_name, parse_gpu, sorted_archs
from kbuild.model.fleet import Machine
from kbuild.model.versions import numbers
from kbuild.releasing.qualifying import Verified
from kbuild.releasing.report import ArchTest, Comparison, ReleasedCell, ServedMachine, untimed_note


def served_machines(
    machines: dict[str, Machine], wheels: Sequence[Verified], cells: dict[str, ReleasedCell]
) -> dict[str, ServedMachine]:
    return {name: _served(name, machine, wheels, cells) for name, machine in machines.items()}


def _served(name: str, machine: Machine, wheels: Sequence[Verified], cells: dict[str, ReleasedCell]) -> ServedMachine:
    def test_of(wheel: Verified) -> ArchTest | None:
        arch = wheel.code.loaded_by(parse_gpu(machine.gpu))
        return next((test for test in cells[wheel.cell.id].tests if test.arch == arch), None)

    def rank(wheel: Verified) -> tuple[object, ...]:
        """This is the order in which `select` prefers the wheels of one version."""
        cell = wheel.bundle.manifest.cell
        test = test_of(wheel)
        is_native = wheel.cell.fleet[name].status == "native"
        versions = (numbers(cell.variant.removeprefix("torch")), numbers(cell.cuda))
        return is_native, bool(test and test.status == "passed"), versions, -len(cell.families), wheel.bundle.path.name

    best = max(
        (wheel for wheel in wheels if wheel.cell.fleet[name].status in ("native", "jit")), key=rank, default=None
    )
    if best is None:
        fits = {wheel.cell.id: wheel.cell.fleet[name] for wheel in wheels}
        reasons = tuple(f"{cell}: {'; '.join(fit.reasons)}" for cell, fit in fits.items())
        is_unknown = any(fit.status == "unknown" for fit in fits.values())
        return ServedMachine(gpu=machine.gpu, status="unknown" if is_unknown else "fails", reasons=reasons)
    fit = best.cell.fleet[name]
    test = test_of(best)
    return ServedMachine(
        gpu=machine.gpu,
        status=fit.status,
        cell=best.cell.id,
        arch=test.arch if test else None,
        tests=test.status if test else None,
        reasons=fit.reasons,
        unchecked=tuple(key for key in fit.unchecked if key != "torch" or best.bundle.manifest.torch),
    )


def caveats(cells: Sequence[ReleasedCell], machines: dict[str, ServedMachine]) -> tuple[str, ...]:
    """List everything that was waived or left unchecked, in one line for each kind."""
    return tuple(dict.fromkeys([*_of_tests(cells), *_of_comparisons(cells), *_of_checks(cells, machines)]))


def _of_tests(cells: Sequence[ReleasedCell]) -> Iterator[str]:
    untested: dict[str, list[str]] = {}
    for cell in cells:
        yield from (f"{cell.id} {failure.summary}" for failure in cell.waived_failures)
        for test in cell.tests:
            if test.status == "waived":
                untested.setdefault(test.waiver, []).append(test.arch)
            if test.status == "passed" and test.receipt:
                coverage = test.receipt.coverage
                if coverage is None or coverage.not_observed:
                    yield f"which kernels ran on {arch_name(test.arch)} is not known"
    for reason, archs in untested.items():
        yield f"tests were waived for {', '.join(map(arch_name, sorted_archs(archs)))}: {reason}"


def _of_comparisons(cells: Sequence[ReleasedCell]) -> Iterator[str]:
    unchecked: dict[str, list[str]] = {}
    untimed: list[str] = []
    for cell in cells:
        comparison = cell.comparison or Comparison()
        yield from (f"a regression was accepted: {found.waiver}" for found in comparison.regressions if found.waiver)
        untimed += comparison.untimed
        for why in comparison.unchecked:
            unchecked.setdefault(why, []).append(cell.id)
    if untimed:
        yield untimed_note(untimed)
    for why, ids in unchecked.items():
        yield why if len(ids) == len(cells) else f"{why} ({', '.join(ids)})"


def _of_checks(cells: Sequence[ReleasedCell], machines: dict[str, ServedMachine]) -> Iterator[str]:
    if codes := sorted(
        {found.code for cell in cells if cell.verify == "pass" for found in cell.findings if found.waiver}
    ):
        yield f"findings were waived: {', '.join(codes)}"
    if keys := sorted({key for machine in machines.values() for key in machine.unchecked}):
        yield f"the fleet file does not give {', '.join(keys)} for every machine, so that was not checked"
