"""What a compiler said about a source."""

from collections.abc import Iterable

from msgspec import Struct, structs


class Diagnostic(Struct, frozen=True, kw_only=True):
    file: str
    line: int | None
    severity: str  # This is "error", "warning" or "note".
    message: str
    context: str = ""  # This shows the source line, and the instantiations that led there.

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def with_folder(self, old: str, new: str) -> "Diagnostic":
        """Give every path below one folder the name that it has below another."""
        texts = {name: getattr(self, name).replace(f"{old}/", f"{new}/") for name in ("file", "message", "context")}
        return structs.replace(self, **texts)


def without_repeats(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """A warning in a header comes once for each architecture and each source, by another chain of includes."""
    first: dict[object, Diagnostic] = {}
    for diagnostic in diagnostics:
        is_warning = diagnostic.severity == "warning"
        first.setdefault(
            (diagnostic.file, diagnostic.line, diagnostic.message) if is_warning else diagnostic, diagnostic
        )
    return tuple(first.values())
