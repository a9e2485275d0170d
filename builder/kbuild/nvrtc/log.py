"""Reads the errors, and the resources that each kernel uses, from NVRTC's log."""

import re

from msgspec import Struct

from kbuild.binary.demangle import demangle
from kbuild.model.diagnostics import Diagnostic

_DIAGNOSTIC = re.compile(
    r"(?m)^(\S.*?)\((\d+)\): (?:catastrophic )?(error|warning)(?: #[\w-]+)?: (.*)((?:\n[ \t]+\S.*)*)"
)
_FROM_PTXAS = re.compile(r"(?m)^ptxas.*?(error|fatal|warning) *: (.*)")


class KernelUse(Struct, frozen=True, kw_only=True):
    name: str
    symbol: str
    registers: int
    shared_memory: int  # This is the static part, plus the dynamic part for a TileLang kernel.
    stack: int
    spill_stores: int
    spill_loads: int


def read_diagnostics(log: str, name: str, *, failed: bool) -> list[Diagnostic]:
    found = [
        Diagnostic(file=file, line=int(line), severity=severity, message=message, context=context.strip("\n"))
        for file, line, severity, message, context in _DIAGNOSTIC.findall(log)
        if "PCH" not in message
    ]
    for level, message in _FROM_PTXAS.findall(log):
        severity = level.replace("fatal", "error")
        found.append(Diagnostic(file=name, line=None, severity=severity, message=f"ptxas: {message}"))
    if failed and not any(diagnostic.severity == "error" for diagnostic in found):
        found.append(Diagnostic(file=name, line=None, severity="error", message=" ".join(log.split())))
    return found


def kernel_uses(log: str, known_shared_memory: dict[str, int]) -> tuple[KernelUse, ...]:
    sections = dict(re.findall(r"(?s)Compiling entry function '([^']+)'(.*?)(?=Compiling entry function|\Z)", log))
    uses = []
    for (symbol, text), name in zip(sections.items(), demangle(list(sections)), strict=True):
        use = KernelUse(
            name=name,
            symbol=symbol,
            registers=_count(text, "registers"),
            shared_memory=known_shared_memory.get(symbol, _count(text, "bytes smem")),
            stack=_count(text, "bytes stack frame"),
            spill_stores=_count(text, "bytes spill stores"),
            spill_loads=_count(text, "bytes spill loads"),
        )
        uses.append(use)
    return tuple(sorted(uses, key=lambda use: use.name))


def _count(text: str, unit: str) -> int:
    found = re.search(rf"(\d+) {unit}", text)
    return int(found[1]) if found else 0
