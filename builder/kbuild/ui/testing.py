"""Renders the reports of `test` and `benchmark`."""

import sys
from typing import TYPE_CHECKING

from rich.console import Console

from kbuild.model.findings import some
from kbuild.ui import actions
from kbuild.ui.console import block, console_on, field, line, table, text
from kbuild.ui.diagnostics import near
from kbuild.ui.errors import explain
from kbuild.ui.findings import STYLES

if TYPE_CHECKING:
    from kbuild.model.receipt import Coverage
    from kbuild.testing.benchmarks import BenchmarkReport
    from kbuild.testing.run import TestReport
    from kbuild.testing.several import TestsReport


def show_test(console: Console, report: "TestReport") -> None:
    receipt = report.receipt
    problems = receipt.problems[:20]
    if not problems and not report.receipt_path:  # The user's arguments may have asked pytest to print something.
        block(console_on(sys.stderr), report.output)
    if problems:
        errors = console_on(sys.stderr)
        block(errors, report.output)
        for problem in problems:
            explain(errors, problem)
    counts = receipt.counts
    tally = f"{counts.passed} passed, {counts.failed + counts.errors} failed, {counts.skipped} skipped"
    gpu = receipt.gpu
    place = f"{gpu.name} ({gpu.capability}, driver {gpu.driver})" if gpu else "no GPU, so it cannot qualify the wheel"
    if receipt.emulated:
        place = f"an emulator with {place}"
    torch = f", torch {receipt.torch} ({receipt.torch_source})" if receipt.torch else ""
    line(console, (f"{receipt.verdict} ", STYLES[receipt.verdict]), (receipt.wheel.file, "bold"))
    tool = f", under {receipt.sanitizer}" if receipt.sanitizer else ""
    field(console, receipt.suite, f"{tally} in {receipt.test_seconds:.1f} s{tool}")
    field(console, "on", f"{place}, node {report.node}" if report.node else place)
    field(console, "with", f"Python {receipt.python}{torch}")
    if receipt.coverage and not receipt.sanitizer:
        _show_coverage(console, receipt.coverage)
    field(console, "receipt", near(report.receipt_path) if report.receipt_path else "none, because the run was partial")
    if report.shortfall:
        fix = "test more kernels, run a larger suite, or change tests.kernel_coverage"
        explain(console_on(sys.stderr), f"the receipt does not count: {report.shortfall}", fix=fix)
    row = (receipt.wheel.file, receipt.suite, tally, place)
    actions.summarise(f"kbuild test: {receipt.verdict}", ["wheel", "suite", "tests", "on"], [row], "; ".join(problems))


def show_tests(console: Console, report: "TestsReport") -> None:
    for one in report.tests:
        show_test(console, one)
    for found in report.not_tested:
        if found.kind == "unfit":
            line(console, ("skip ", "dim"), found.wheel, f": {found.message}")
        else:
            explain(console_on(sys.stderr), found.message, found.wheel, found.fix, found.output)


def _show_coverage(console: Console, coverage: "Coverage") -> None:
    field(console, "kernels", coverage.summary)
    for source, names in coverage.missed.items():
        # The receipt lists each instance of a template, and here they would fill the screen.
        templates = sorted({name.partition("<")[0].rpartition("::")[2] for name in names})
        field(console, "", f"{len(names)} did not run in {source}: {some(templates, 4)}")


def show_benchmark(console: Console, report: "BenchmarkReport") -> None:
    result = report.result
    line(console, ("old  ", "dim"), result.old.file)
    line(console, ("new  ", "dim"), result.new.file)
    console.print()
    measures = ["old", "new", "change", "noise"]
    rows = [(timing.name, *timing.columns, text(timing.verdict, STYLES[timing.verdict])) for timing in result.timings]
    table(console, ["benchmark", *measures, ""], rows, right=measures)
    console.print()
    for name in result.not_compared:
        line(console, ("not compared: ", "yellow"), f"{name} ran on only one of the wheels")
    node = f", node {report.node}" if report.node else ""
    field(console, "on", f"{result.gpu.name}{node}, in {len(result.timings[0].new)} turns each")
    field(console, "allowed", f"{result.tolerance:g}%, or the noise if that is more")
    field(console, "result", near(report.result_path))


def show_nothing_compared(reason: str) -> None:
    line(console_on(sys.stderr), ("not compared: ", "yellow"), reason)
