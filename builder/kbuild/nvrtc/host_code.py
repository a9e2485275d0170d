"""Compiles a .cu file again without its host code, which is found by counting braces. No macro is expanded.

NVRTC has no option to skip host functions, and a name that it cannot resolve, such as torch::Tensor, is always fatal.
"""

import re
from collections.abc import Iterator

from msgspec import structs

from kbuild.model.diagnostics import Diagnostic
from kbuild.nvrtc.compiler import Compiled, Nvrtc, Unit

# This matches comments, literals and directives, in which a brace means nothing.
_NOT_CODE = (
    r"""(?sm)//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    r"|(?P<directive>^[ \t]*#(?:\\\n|[^\n])*)"
)
_FOR_DEVICE = "__(?:global|device|constant)__"


def retry_without_host_code(nvrtc: Nvrtc, unit: Unit, failed: Compiled) -> tuple[Compiled, str]:
    """Try again if every error lies in host code. Returns the outcome, and a warning if code was left out."""
    errors = [diagnostic for diagnostic in failed.diagnostics if diagnostic.severity == "error"]
    functions, classes = host_blocks(unit.source)
    remaining = [error for error in errors if not any(_holds(unit, span, error) for span in functions)]
    # A kernel may use a class that has no device members, so a class goes only if it has an error.
    classes = [span for span in classes if any(_holds(unit, span, error) for error in remaining)]
    if all(any(_holds(unit, span, error) for span in classes) for error in remaining):
        compiled = nvrtc.compile(structs.replace(unit, source=blank_out(unit.source, functions + classes)))
        if compiled.cubin or not classes:  # Otherwise a kernel needs such a class, whose errors are the cause.
            cause = f"line {errors[0].line}: {errors[0].message}"
            return compiled, f"host code was left out, so templates need --kernel ({cause})"
    return structs.replace(failed, diagnostics=remaining), ""


def _holds(unit: Unit, span: slice, error: Diagnostic) -> bool:
    lines = range(unit.source.count("\n", 0, span.start) + 1, unit.source.count("\n", 0, span.stop) + 2)
    return error.file == unit.name and error.line in lines


def host_blocks(source: str) -> tuple[list[slice], list[slice]]:
    """Find the functions that are not marked for the device, and the classes that have no such member."""
    code = re.sub(_NOT_CODE, lambda found: _spaces(found[0]), source)
    macros = re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\n|.)*)", source)
    marks = "|".join([_FOR_DEVICE, *(rf"\b{name}\b" for name, body in macros if re.search(_FOR_DEVICE, body))])
    functions: list[slice] = []
    classes: list[slice] = []
    for head, span in _top_level_blocks(code):
        if re.search(marks, head if "(" in head else code[span]):
            continue
        # A word in capitals may be a header's macro for __device__. The errors of such a function must be shown.
        specifiers = re.sub(r"(?s)<.*>|\w+\s*$", " ", head.partition("(")[0])
        if re.search(r"\b(struct|class)\s+\w+[^()<>]*$", head):
            classes.append(span)
        elif re.search(r"\)[^=]*$", head) and not re.search(r"\b(constexpr|[A-Z][A-Z0-9_]+)\b", specifiers):
            functions.append(span)
    return functions, classes


def _top_level_blocks(code: str) -> Iterator[tuple[str, slice]]:
    """Yield the text before each outermost brace, and the whole definition's place. Namespaces do not count."""
    start = depth = 0
    for mark in re.finditer(r"[{};]", code):
        if mark[0] == "{" and depth == 0:
            head = code[start : mark.start()].lstrip()
            head_start = mark.start() - len(head)
            depth = 0 if re.search(r"\bnamespace\b[^()]*$|\bextern\s*$", head) else 1
        elif mark[0] != ";" and depth:
            depth += 1 if mark[0] == "{" else -1
            if depth == 0:
                yield head, slice(head_start, mark.end())
        if depth == 0:
            start = mark.end()


def blank_out(source: str, spans: list[slice]) -> str:
    """Lines keep their numbers. Directives stay too, because an #if may reach beyond a function."""
    for span in spans:
        blank = re.sub(rf"{_NOT_CODE}|\S", lambda found: found["directive"] or _spaces(found[0]), source[span])
        source = source[: span.start] + blank + source[span.stop :]
    return source


def _spaces(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)
