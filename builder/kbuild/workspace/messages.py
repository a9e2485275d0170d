"""Reads the warnings, and what `ptxas -v` reports, from the output of a compile that succeeded."""

import posixpath
import re

from kbuild.model.diagnostics import Diagnostic

_MOST_LINES_OF_CONTEXT = 20
_WARNINGS = (
    r"(?P<file>\S.*?):(?P<line>\d+):(?:\d+:)? [wW]arning: (?P<message>.*)",  # GCC and the assembler
    r"(?P<file>\S.*?)\((?P<line>\d+)\): warning(?: #[\w-]+)?: (?P<message>.*)",  # nvcc's front end
    r"(?P<tool>ptxas|nvcc|cicc|cc1plus|cc1|<command-line>).*?\b[wW]arning *: (?P<message>.*)",
    r"[wW]arning: (?P<message>.*)",
)
# GCC prints these lines before a warning, to say how it came to the place.
_LEADS_UP = re.compile(r"In file included from | +from \S.*[:,]$|\S.*: +(In |At |required |recursively |  inlined )")
_FOLLOWS = re.compile(r"\s+\S|\S.*:\d+:(\d+:)? note: ")
_FROM_PTXAS = re.compile(r"ptxas info *: (.*)")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


def read_messages(output: str, source: str, cwd: str) -> list[Diagnostic]:
    """Every path in the result is absolute. A message that names no file is given to `source`."""
    source = posixpath.join(cwd, source)
    warnings: list[tuple[dict[str, str], list[str]]] = []
    before: list[str] = []
    report: list[str] = []
    current: list[str] = []
    for line in _COLOURS.sub("", output).splitlines():
        if info := _FROM_PTXAS.fullmatch(line):
            current = report
            if not info[1].startswith("Compile time"):  # That would make two builds' manifests differ.
                report.append(f"  {info[1]}")
        elif found := next(filter(None, (re.fullmatch(pattern, line) for pattern in _WARNINGS)), None):
            current = before
            before = []
            warnings.append((found.groupdict(), current))
        elif _LEADS_UP.match(line):
            before.append(line)
        elif _FOLLOWS.match(line):
            current.append(line)
    diagnostics = [_warning(fields, context, source, cwd) for fields, context in warnings]
    if report:
        context = "\n".join(report)
        diagnostics.append(
            Diagnostic(file=source, line=None, severity="note", message="ptxas reports", context=context)
        )
    return diagnostics


def _warning(fields: dict[str, str], context: list[str], source: str, cwd: str) -> Diagnostic:
    return Diagnostic(
        file=posixpath.normpath(posixpath.join(cwd, fields.get("file", source))),
        line=int(fields["line"]) if "line" in fields else None,
        severity="warning",
        message=f"{fields['tool']}: {fields['message']}" if "tool" in fields else fields["message"],
        context="\n".join(context[-_MOST_LINES_OF_CONTEXT:]),
    )
