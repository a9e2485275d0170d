"""Says which conda-forge package has a CUDA library that a build did not find."""

import contextlib
import re

from kbuild.errors import KbuildError
from kbuild.workspace.job import Job

# These are the names of the libraries and of their headers, by the package that has them.
_PACKAGES = {
    "libcublas": r"cublas\w*|nvblas",
    "libcufft": r"cufft\w*",
    "libcufile": r"cufile\w*",
    "libcurand": r"curand\w*",
    "libcusolver": r"cusolver\w*",
    "libcusparse": r"cusparse(?!Lt)\w*",
    "libnpp": r"npp\w*",
    "libnvjitlink": r"nvJitLink\w*",
    "libnvjpeg": r"nvjpeg\w*",
    "cuda-cupti": r"cupti\w*",
    "cuda-nvrtc": r"nvrtc\w*",
    "cuda-nvml": r"nvml|nvidia-ml",
    "cuda-nvtx": r"nvToolsExt\w*",
}
_MISSING = re.compile(
    r"CUDA::([\w-]+)\"?\s+(?:but the target was |which was )?not found"
    r"|CUDA_(\w+?)_LIBRARY(?:-NOTFOUND| \(ADVANCED)"
    r"|non-existent target \"CUDA::([\w-]+)|cannot find -l([\w-]+)|fatal error: (?:\w+/)?(\w+)\.h: No such file"
)


def missing_library(job: Job, output: str) -> tuple[str, str] | None:
    """Return the message and the fix, if the output says that a CUDA library is missing."""
    for match in _MISSING.finditer(output):
        name = next(filter(None, match.groups()))
        for stem, pattern in _PACKAGES.items():
            if re.fullmatch(pattern, name, re.I):
                # A static package has no headers.
                packages = [f"{stem}-dev", f"{stem}-static"] if "_static" in name else [f"{stem}-dev"]
                return f"the build needs {name}, which is in conda-forge's {packages[-1]}", _fix(job, packages)
    return None


def _fix(job: Job, packages: list[str]) -> str:
    from kbuild.inputs.conda import Channel

    add = f"add {' and '.join(packages)} to build.headers"
    with contextlib.suppress(KbuildError):  # A build may have no network.
        cudas = Channel().cudas_with(packages, job.cell.cpu)
        listed = f"conda-forge has {'them' if len(packages) > 1 else 'it'} for CUDA {', '.join(cudas)}"
        if not cudas:
            return f"the channel has no {packages[-1]} for {job.cell.cpu}: check that the mirror is complete"
        if job.cell.cuda not in cudas:
            return f"{listed}, and not for {job.cell.cuda}. Set matrix.cuda to one of those, and {add}"
        return f"{add}. {listed}"
    return add
