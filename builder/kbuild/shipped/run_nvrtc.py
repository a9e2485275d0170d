"""One NVRTC compile: reads a request on stdin, and writes log, cubin and PTX into its folder."""

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any

_QUERY, _FIXED_ADDRESSES = 0xFFFFFFFF, 0x40000
_HEAP = 1 << 30  # Address space only. CUTLASS fills the default.


def fix_addresses() -> bool:
    """A precompiled header holds pointers, so it serves only a process whose heap is at the same address."""
    personality = ctypes.CDLL(None).personality
    current = personality(ctypes.c_ulong(_QUERY))
    if not current & _FIXED_ADDRESSES and len(sys.argv) == 1 and personality(current | _FIXED_ADDRESSES) >= 0:
        os.execv(sys.executable, [sys.executable, sys.argv[0], "again"])
    return bool(current >= 0 and current & _FIXED_ADDRESSES)


def main() -> None:
    fixed = fix_addresses()
    from cuda.bindings import nvrtc

    request = json.load(sys.stdin)
    folder, options, header = Path(request["folder"]), request["options"], request["pch"]
    if header and fixed:
        nvrtc.nvrtcSetPCHHeapSize(_HEAP)
        options.append(f"--use-pch={header}" if Path(header).exists() else f"--create-pch={folder / 'new.pch'}")
    names, texts = ([each.encode() for each in part] for part in (request["shims"], request["shims"].values()))
    _, program = nvrtc.nvrtcCreateProgram(
        request["source"].encode(), os.fsencode(request["name"]), len(names), texts, names
    )
    for expression in request["kernels"]:
        nvrtc.nvrtcAddNameExpression(program, expression.encode())
    (result,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])

    def fetch(what: str) -> Any:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer

    (folder / "log").write_bytes(fetch("ProgramLog").rstrip(b"\0").strip() or (result.name.encode() if result else b""))
    if not result:
        (folder / "ptx").write_bytes(fetch("PTX").rstrip(b"\0"))
        (folder / "cubin").write_bytes(fetch("CUBIN"))


if __name__ == "__main__":
    main()
