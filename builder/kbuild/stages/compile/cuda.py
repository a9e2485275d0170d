"""Making an ordinary .cu file fit for NVRTC, which has neither a C++ library nor the CUDA runtime's functions.

Host functions are compiled as device code that nothing calls, so that their launches instantiate the kernels'
templates. Where that fails they are left out.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.errors import UsageError
from kbuild.toolchain.nvrtc import Unit

MOST_BYTES = 64 << 20
_PRELUDE = "kbuild_runtime.h"
_INCLUDE = re.compile(r"""(?m)^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))""")
_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    r"|(?P<directive>^[ \t]*#(?:\\\n|[^\n])*)",
    re.S | re.M,
)
_HOST_ONLY = re.compile(
    r"(torch|ATen|c10|pybind11|THC|sys|cub/device)/.*|thrust/(?!complex|pair|tuple|functional).*|Python\.h|cuda\.h"
    r"|(std\w+|assert|math|float|limits|string|time|inttypes)\.h|[a-z_]+"
)
_NOT_HOST = re.compile(
    r"__(global|device|constant)__|\b(constexpr|struct|union|enum)\b|\b[A-Z_]*(DEVICE|INLINE|GLOBAL|HD)\w*"
)
_INTEGERS = "".join(f"using cuda::std::{sign}int{bits}_t;" for sign in ("", "u") for bits in (8, 16, 32, 64, "ptr"))
_EXTRA = {
    "cstdint": _INTEGERS,
    "algorithm": "".join(
        f"namespace std {{ template <class T> constexpr const T& {name}(const T& a, const T& b) {{ return {body}; }} }}"
        for name, body in (("min", "b < a ? b : a"), ("max", "a < b ? b : a"))
    ),
}


def read_source(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over {MOST_BYTES >> 20} MiB", fix="check the path")
    if b"\0" in (data := path.read_bytes()):
        raise UsageError(f"{path} is not source text", fix="check the path, and save it as UTF-8")
    return data.decode("utf-8-sig", "replace")


def unit_for(path: Path, folders: Sequence[Path], toolkit: Sequence[Path]) -> Unit:
    """Includes are followed whatever `#if` says, so the digest covers too much and never too little."""
    texts, waiting, shims, known = {path: read_source(path)}, [path], {}, True
    while waiting:
        including = waiting.pop()
        for quoted, angled, macro in _INCLUDE.findall(texts[including]):
            name, places = quoted or angled, [*([including.parent] if quoted else []), *folders]
            found = next((place / name for place in places if (place / name).is_file()), None)
            if macro:
                known = False
            elif found and (found := found.resolve()) not in texts:
                texts[found] = read_source(found)
                waiting.append(found)
            elif not found and _HOST_ONLY.fullmatch(name):
                shims[name] = _shim(name, toolkit)
    shims[_PRELUDE] = _prelude("\n".join(texts.values()))
    headers = [f"{file} {text}" for file, text in texts.items() if file != path]
    return Unit(
        name=str(path),
        source=texts[path],
        options=("-std=c++17", "-default-device", f"--pre-include={_PRELUDE}", *(f"-I{each}" for each in folders)),
        shims=dict(sorted(shims.items())),
        headers=hashlib.sha256("\0".join(headers).encode()).hexdigest() if known else None,
    )


def _shim(name: str, toolkit: Sequence[Path]) -> str:
    """libcu++'s header where there is one, and otherwise nothing: only host code could use it."""
    plain = {"cuda.h": "cstdint", "inttypes.h": "cstdint"}.get(name) or re.sub(r"(\w+)\.h$", r"c\1", name)
    lines = ["#pragma once"]
    if plain != "algorithm" and any((folder / "cuda/std" / plain).is_file() for folder in toolkit):
        lines += [f"#include <cuda/std/{plain}>", "namespace std { using namespace cuda::std; }"]
    return "\n".join([*lines, _EXTRA.get(plain, ""), ""])


def _prelude(code: str) -> str:
    """Stand-ins for the runtime functions that are called, and the types that nvcc gives every file."""
    called = set(re.findall(r"\b(cuda[A-Z]\w*)\s*\(", code))
    lines = ["#include <cuda/std/cstdint>", _INTEGERS]
    if "<<<" in code or re.search(r"\bcuda[A-Z]", code):
        lines += ["#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__", "#include <cuda_runtime.h>"]
        lines += ["#include <cuda_device_runtime_api.h>"]
    for name in sorted(name for name in called if not re.search(r"_t$|GridDependency|ProgrammaticLaunch", name)):
        result = "const char*" if name.startswith("cudaGetError") else "cudaError_t"
        lines.append(f"template <class... A> {result} {name}(A&&...) {{ return {{}}; }}")
    return "\n".join([*lines, "#undef __host__", "#define __host__", ""])


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def host_functions(source: str) -> list[range]:
    """Where the functions stand that are not marked for the device. It goes by braces, and expands no macro."""
    code = _NOT_CODE.sub(lambda found: _blank(found[0]), source)
    spans, start, depth, head = [], 0, 0, ""
    for mark in re.finditer(r"[{};]", code):
        if mark[0] == "{" and depth == 0:
            head = code[start : mark.start()]
            depth = 0 if re.search(r"\bnamespace\b[^()]*$|\bextern\s*$", head) else 1
        elif mark[0] != ";" and depth:
            depth += 1 if mark[0] == "{" else -1
            if depth == 0 and re.search(r"\)[^=]*$", head) and not _NOT_HOST.search(head):
                spans.append(range(start + len(head) - len(head.lstrip()), mark.end()))
        if depth == 0:
            start = mark.end()
    return spans


def lines_of(source: str, spans: list[range]) -> set[int]:
    return {
        n for span in spans for n in range(source.count("\n", 0, span.start) + 1, source.count("\n", 0, span.stop) + 2)
    }


def without(source: str, spans: list[range]) -> str:
    """Lines keep their numbers, and directives stay, since an #if may reach beyond a function."""
    for span in spans:
        inside = source[span.start : span.stop]
        kept = _blank(inside)
        for found in (found for found in _NOT_CODE.finditer(inside) if found["directive"]):
            kept = kept[: found.start()] + found[0] + kept[found.end() :]
        source = source[: span.start] + kept + source[span.stop :]
    return source
