"""One NVRTC compile: reads a request on stdin, and writes log, cubin and PTX into its folder."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

_HEAP = 1 << 30  # Address space only. CUTLASS fills the default.


def main() -> None:
    request = json.load(sys.stdin)
    folder, options, header = Path(request["folder"]), request["options"], request["pch"]
    if header:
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
    os._exit(0)  # Taking NVRTC apart would only cost time.
