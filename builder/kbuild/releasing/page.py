"""Renders a release's report as one HTML file."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from html import escape
from itertools import starmap

from kbuild.compiling.report import CellResult, Failure
from kbuild.formats.html import isolated, page
from kbuild.model.arch import arch_name
from kbuild.model.findings import TONES
from kbuild.model.forms import format_size
from kbuild.model.versions import numbers
from kbuild.releasing.report import (
    ArchTest,
    Comparison,
    Phase,
    ReleasedCell,
    ReleaseReport,
    ServedMachine,
    table_row,
    untimed_note,
)

_STYLE = """
h1 { margin-bottom: .2rem; } th[scope=row] { font-weight: normal; } th, td { overflow-wrap: normal; }
th[scope=row] code, td span { white-space: nowrap; } td code { overflow-wrap: anywhere; }
.problem { border-left: 3px solid light-dark(#b3202c, #ff7b72); padding-left: .8rem; margin: 1rem 0; }
.outcome { font-size: 1.2rem; } h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
.caveats { border-left: 3px solid light-dark(#8a5a00, #e3b341); padding-left: 1.8rem; overflow-wrap: anywhere; }
.cells td > span { white-space: normal; } .cells td code { display: block; min-width: 16rem; }
.named th[scope=row] code { white-space: normal; overflow-wrap: anywhere; }
.timeline th[scope=row] { width: 1%; } .timeline td { min-width: 20rem; }
.timeline tbody > * > * { padding: .25rem .6rem; }
.track { position: relative; height: 1.3rem; } .axis { display: flex; justify-content: space-between; }
.bar { position: absolute; height: 100%; min-width: 3px; border-radius: 3px; color: #fff; font-size: 12px;
  line-height: 1.3rem; text-indent: .4rem; white-space: nowrap; overflow: hidden; }
.bar.build { background: #0b63b6; } .bar.test { background: #1a7f37; } .bar.failed { background: #b3202c; }
.bar.cached, .bar.verify, .bar.compare, .bar.publish { background: #6e7781; }
"""
_BARS = {"built": "build", "passed": "test"}
_ORIGINS = {"local": "this machine's cache", "shared": "the shared cache", "out": "the output folder"}


def render(report: ReleaseReport) -> bytes:
    cells = report.cells
    body = [*_headline(report), *_problems(report)]
    sections = {
        "Cells": _cells(report),
        "Fleet": _fleet(report.machines),
        "Receipts": _table(["Code", "On", "Result", "Finished"], _receipt_rows(cells)),
        "Kernel coverage": "".join(_coverage(cells)) or '<p class="dim">No receipt says which kernels ran.</p>',
        "Comparison": _comparison(report),
        "Findings": _table(["Finding", "What", "Fix, or why it is waived"], _finding_rows(cells)),
        "Timeline": _timeline(report),
        "Cache hits": _table(["Wheel", "Cached objects", "Slowest compile"], map(_cache_row, cells)),
        "Size per SM": _sizes(cells),
    }
    for title, content in sections.items():
        body += [f'<h2 id="{title.split()[0].lower()}">{title}</h2>', content]
    return page(f"{report.name} {report.version}", _STYLE, body)


def _headline(report: ReleaseReport) -> Iterator[str]:
    started = datetime.fromtimestamp(report.phases[0].started_at, timezone.utc)
    facts = [report.destination, f"{started:%Y-%m-%d %H:%M} UTC", f"{report.suite} suite"]
    if report.commit:
        facts.append(f"commit {report.commit}")
    outcome = f'<b class="{"good" if report.ok else "bad"}">{report.outcome.capitalize()}</b>'
    yield f'<p class="outcome">{outcome}<b class="doubtful">{report.reservations if report.ok else ""}</b></p>'
    yield f'<p class="dim">{" · ".join(map(isolated, facts))}</p>'
    if report.caveats:
        yield f'<ul class="caveats">{"".join(f"<li>{isolated(caveat)}</li>" for caveat in report.caveats)}</ul>'


def _status(status: str, detail: str = "") -> str:
    return f'<span><span class="{TONES.get(status, "")}">{escape(status)}</span>{escape(detail)}</span>'


def _table(
    headings: Sequence[str], rows: Iterable[list[str]], otherwise: str = "None.", kind: str = "", first: str = "Cell"
) -> str:
    """Each row starts with its name as plain text. Its other columns are HTML."""
    body = ""
    for name, *columns in rows:
        data = "".join(f"<td>{column}</td>" for column in columns)
        body += f'<tr><th scope="row"><code>{escape(name)}</code></th>{data}</tr>'
    head = "".join(f'<th scope="col">{isolated(heading)}</th>' for heading in (first, *headings))
    table = f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll">{table}</div>' if body else f'<p class="dim">{otherwise}</p>'


def _problems(report: ReleaseReport) -> Iterator[str]:
    """Show each error once, because a mistake in a source file fails every cell in the same way."""
    cells: dict[Failure, list[str]] = {report.error: []} if report.error else {}
    for cell in report.cells:
        for error in filter(None, (cell.error, *(test.error for test in cell.tests if test.status == "failed"))):
            cells.setdefault(error, []).append(cell.id)
    for error, ids in cells.items():
        parts = {
            "<p><b>{}</b></p>": error.message,
            '<p class="dim">in {}</p>': ", ".join(ids) or error.where,
            "<pre>{}</pre>": error.output,
            "<p>Fix: {}</p>": error.fix,
        }
        html = "".join(template.format(isolated(text)) for template, text in parts.items() if text)
        yield f'<div class="problem">{html}</div>'


def _cells(report: ReleaseReport) -> str:
    rows = []
    for cell in report.cells:
        columns = ["<br>".join(starmap(_status, pairs)) for pairs in table_row(cell, report).values()]
        sha256 = f'<code class="dim" title="{escape(cell.build.wheel or "")}">{escape(cell.build.sha256 or "")}</code>'
        rows.append([cell.id, *columns, sha256])
    return _table([*map(str.capitalize, table_row(report.cells[0], report)), "sha256"], rows, kind="cells")


def _timeline(report: ReleaseReport) -> str:
    start = report.phases[0].started_at
    whole = max(report.phases[-1].started_at + report.phases[-1].seconds - start, 0.001)

    def bar(label: str, step: Phase | CellResult | ArchTest, status: str, node: str | None = None) -> str:
        if not step.started_at:
            return ""
        text = escape(f"{label} {step.seconds:.1f} s" + (f" on {node}" if node else ""))
        left = min(max(step.started_at - start, 0) / whole, 1)
        place = f"left: {left:.2%}; width: {min(step.seconds / whole, 1 - left):.2%}"
        return f'<div class="bar {_BARS.get(status, status)}" style="{place}" title="{text}">{text}</div>'

    phases = "".join(bar(phase.name, phase, phase.name) for phase in report.phases)
    ticks = "".join(f"<span>{whole * quarter / 4:.{int(whole < 20)}f} s</span>" for quarter in range(5))
    rows = [["all", f'<div class="axis dim">{ticks}</div><div class="track">{phases}</div>']]
    for cell in report.cells:
        build = bar(cell.build.status, cell.build, cell.build.status, cell.build.node)
        tests = [bar(arch_name(test.arch), test, test.status, test.node) for test in cell.tests if test.started_at]
        tracks = [build + "".join(tests[:1]), *tests[1:]]  # The tests of one wheel may run side by side.
        rows.append([cell.id, "".join(f'<div class="track">{track}</div>' for track in tracks)])
    return _table(["Time"], rows, kind="timeline")


def _cache_row(cell: ReleasedCell) -> list[str]:
    files = cell.build.files
    compiled = [file for file in files if not file.cached]
    origin = f"found in {_ORIGINS[cell.build.cache]}" if cell.build.cache else _status(cell.build.status)
    cost = ""
    if slowest := max(compiled, key=lambda file: file.seconds, default=None):
        cost = f"{isolated(slowest.source)}, {slowest.seconds:.1f} s, {format_size(slowest.peak_memory)}"
    return [cell.id, origin, f"{len(files) - len(compiled)} of {len(files)}" if files else "", cost]


def _sizes(cells: Sequence[ReleasedCell]) -> str:
    names = {name for cell in cells for name in cell.code_sizes}
    targets = sorted(names, key=lambda name: (numbers(name.rpartition("_")[2]), name))
    rows = []
    for cell in cells:
        if cell.build.size:
            sizes = (cell.build.size, *map(cell.code_sizes.get, targets))
            rows.append([cell.id, *(f"<span>{format_size(size)}</span>" if size else "" for size in sizes)])
    return _table(["Wheel, compressed", *targets], rows)


def _finding_rows(cells: Sequence[ReleasedCell]) -> Iterator[list[str]]:
    for cell in cells:
        for finding in cell.findings:
            status = _status("waived" if finding.waiver else finding.severity, f" {finding.code}")
            message = f"{finding.member}: {finding.message}" if finding.member else finding.message
            yield [cell.id, status, isolated(message), isolated(finding.waiver or finding.fix)]


def _fleet(machines: dict[str, ServedMachine]) -> str:
    rows = []
    for name, machine in machines.items():
        wheel = f"<code>{escape(machine.cell)}</code>" if machine.cell else "no wheel"
        tests = _status(machine.tests, f" {arch_name(machine.arch)}") if machine.tests and machine.arch else ""
        notes = [*machine.reasons]
        if machine.unchecked:
            notes.append(f"not checked: {', '.join(machine.unchecked)}")
        rows.append(
            [name, isolated(machine.gpu), wheel, _status(machine.status), tests, "<br>".join(map(isolated, notes))]
        )
    otherwise = "No fleet was checked. <code>--fleet FILE</code> names the machines."
    return _table(["GPU", "Wheel that it gets", "Runs", "Tests", "Notes"], rows, otherwise, first="Machine")


def _receipt_rows(cells: Sequence[ReleasedCell]) -> Iterator[list[str]]:
    for cell in cells:
        for test in cell.tests:
            columns = [test.error.message if test.error else "", test.waiver, ""]
            if (receipt := test.receipt) and receipt.gpu:
                counts = receipt.counts
                tally = f"{counts.passed} passed, {counts.failed + counts.errors} failed, {counts.skipped} skipped"
                finished = receipt.finished_at.replace("T", " ").replace("+00:00", " UTC")
                columns = [receipt.conditions.machine, f"{receipt.suite}: {tally}", finished]
            yield [cell.id, _status(test.status, f" {arch_name(test.arch)}"), *map(isolated, columns)]


def _coverage(cells: Sequence[ReleasedCell]) -> Iterator[str]:
    for cell in cells:
        for test in cell.tests:
            if coverage := test.receipt and test.receipt.coverage:
                title = f"<code>{escape(cell.id)}</code> on {arch_name(test.arch)}"
                yield f"<h3>{title}: {isolated(coverage.summary)}</h3>"
                for source, names in coverage.missed.items():
                    summary = f"<summary>{len(names)} did not run in <code>{isolated(source)}</code></summary>"
                    listed = isolated("\n".join(names))
                    yield f"<details>{summary}<pre>{listed}</pre></details>"


def _comparison(report: ReleaseReport) -> str:
    if report.against is None:
        return '<p class="dim">No earlier release was compared. <code>--against CHANNEL</code> does that.</p>'
    parts = []
    for cell in report.cells:
        if cell.comparison:
            version = f"{cell.comparison.version} in " if cell.comparison.version else ""
            title = f"<code>{escape(cell.id)}</code> against {escape(version + report.against)}"
            parts += [f"<h3>{title}: {_status(cell.comparison.status)}</h3>", *_comparison_of_cell(cell.comparison)]
    return "".join(parts) or '<p class="dim">No wheel got as far as the comparison.</p>'


def _comparison_of_cell(comparison: Comparison) -> Iterator[str]:
    for change in comparison.build_changes:
        yield f"<p>{isolated(change.name)} changed from {isolated(change.old or 'nothing')}"
        yield f" to {isolated(change.new or 'nothing')}.</p>"
    untimed = [untimed_note(comparison.untimed)] if comparison.untimed else []
    for why in (*comparison.unchecked, *untimed):
        yield f"<p>{_status('unchecked')}: {isolated(why)}</p>"
    rows = []
    for found in comparison.regressions:
        status = _status("accepted" if found.waiver else "worse", f" {found.kind}")
        rows.append([found.name, status, isolated(found.detail), isolated(found.waiver or "")])
    if rows:
        yield _table(["Regression", "Change", "Why it is accepted"], rows, kind="named", first="What")
    for result in comparison.benchmarks:
        rows = [[timing.name, *map(_status, (*timing.columns, timing.verdict))] for timing in result.timings]
        first = f"Benchmark on {result.gpu.name}, {result.tolerance:g}% allowed"
        yield _table(["Old", "New", "Change", "Noise", "Verdict"], rows, kind="named", first=first)
