"""Build times of the `init` project and of the kernel library, beside bare CMake and torch's CUDAExtension.

kbuild's times are whole processes, with the toolchain already installed. The peers need CUDA_HOME and a C++
compiler on this machine, and --python names an interpreter with torch, setuptools and Ninja for them.
Usage: python benchmarks/builds.py [--python PATH] [--rounds 3]
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kbuild.system.cache import cache_root

ROOT = Path(__file__).parents[1]
KBUILD = shutil.which("kbuild", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
JOBS = len(os.sched_getaffinity(0))
ARCH_LISTS = {"80": "8.0;8.9", "90": "9.0a", "100": "10.0;12.0"}

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
flags = ["-O3", *{flags}]
setup(name="peer", version="1", packages=[], cmdclass={{"build_ext": BuildExtension}},
      ext_modules=[CUDAExtension("_C", {sources}, extra_compile_args={{"cxx": flags, "nvcc": flags}})])
"""
USUAL_BINDING = """
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>
torch::Tensor op(torch::Tensor x, torch::Tensor y, double alpha) {
  c10::cuda::CUDAGuard guard(x.device());
  auto out = torch::empty_like(x);
  scale_add(out.data_ptr<float>(), x.data_ptr<float>(), y.data_ptr<float>(), alpha, x.numel(),
            c10::cuda::getCurrentCUDAStream());
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale_add", &op); }
"""


def timed(argv: list[Any], folder: Path, env: dict[str, str]) -> tuple[float, str]:
    started = time.monotonic()
    done = subprocess.run(argv, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.monotonic() - started, done.stdout


def edit(path: Path) -> None:
    path.write_text(path.read_text() + f"\n__device__ int edit{time.monotonic_ns()} = 1;\n")


def empty_cache(scratch: Path) -> dict[str, str]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for kind in ("toolchains", "torch", "environments"):
        (folder / kind).symlink_to(cache_root() / kind)
    return {"KBUILD_CACHE_DIR": str(folder)}


def without_kbuild(project: Path, cell: list[str], commands: str) -> float:
    """Time a setup.py project's own commands in a cell's sandbox, with kbuild's wrappers passing everything through."""
    plain = f"unset DIST_EXTRA_CONFIG; export KBUILD_INSIDE_COMPILER=1 MAX_JOBS={JOBS}; cd /kbuild/src"
    script = f"{plain}; TIMEFORMAT=%R; {{ time {{ {commands}; }} >&3 2>&3; }} 3>&2 2>&1"
    return float(timed([KBUILD, "shell", *cell, "--", "bash", "-ec", script], project, {})[1])


def bare_configure(log: str) -> str:
    """Return the CMake command in a build's log, changed to use no launcher and to write to the folder `bare`."""
    logged = re.search(r"(?m)^\$ (.*cmake -G .* -S /kbuild/src.*)", log)
    assert logged
    words = shlex.split(logged[1])
    return shlex.join(word.replace("/build/cmake", "/build/bare") for word in words if "LAUNCHER" not in word)


def bare(project: Path, state: Path, env: dict[str, str]) -> float:
    """Time CMake and Ninja by themselves, inside the same sandbox."""
    configure = bare_configure(next(state.glob("*sm90*/build.log")).read_text())
    commands = f"{configure} && ninja -C bare -j{JOBS} install"
    script = f"TIMEFORMAT=%R; {{ time {{ {commands}; }} >/dev/null 2>&1; }} 2>&1"
    return float(timed([KBUILD, "shell", "--sm", "90", "--", "bash", "-ec", script], project, env)[1])


def ours(project: Path, sources: Path, edited: str, scratch: Path) -> dict[str, float]:
    def build(env: dict[str, str], *args: str) -> tuple[float, str]:
        return timed([KBUILD, "build", "--json", *args], project, env)

    times, env = {}, empty_cache(scratch)
    shutil.rmtree(sources / ".kbuild", ignore_errors=True)
    times["three families, cold"] = build(empty_cache(scratch))[0]
    shutil.rmtree(sources / ".kbuild")
    times["cold"] = build(env, "--sm", "90")[0]
    first_log = next((sources / ".kbuild").glob("*sm90*/build.log"))
    configured = first_log.read_text()
    times["unchanged"] = build(env, "--sm", "90")[0]
    edit(sources / edited)
    times["one edit"], report = build(env, "--sm", "90")
    files = json.loads(report)["cells"][0]["files"]
    (times["that file's compile"],) = (file["seconds"] for file in files if not file["cached"])
    first_log.write_text(configured)
    times["bare CMake and Ninja, cold"] = bare(project, sources / ".kbuild", env)
    return times


def peer(project: Path, python: str, usual: bool) -> dict[str, float]:
    shutil.rmtree(project / "build", ignore_errors=True)
    kernel = project / "kernels" / ("usual.cu" if usual else "scale_add.cu")
    if usual:
        kernel.write_text((project / "kernels/scale_add.cu").read_text() + USUAL_BINDING)
    sources = ["kernels/usual.cu"] if usual else ["kernels/scale_add.cu", "kernels/binding.cpp"]
    flags = [] if usual else ["-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    (project / "setup.py").write_text(SETUP.format(sources=sources, flags=flags))

    def build(folder: Path, family: str) -> float:
        env = {"TORCH_CUDA_ARCH_LIST": ARCH_LISTS[family], "MAX_JOBS": str(JOBS)}
        return timed([python, "setup.py", "bdist_wheel"], folder, env)[0]

    def hopper() -> dict[str, float]:
        times = {"cold": build(project, "90"), "unchanged": build(project, "90")}
        edit(kernel)
        return times | {"one edit": build(project, "90")}

    # Three families is the sum of three runs. They overlap only where each has cores to spare.
    with tempfile.TemporaryDirectory() as copies, ThreadPoolExecutor(max(1, JOBS // 4)) as pool:
        others = [pool.submit(build, shutil.copytree(project, Path(copies, sm)), sm) for sm in ("80", "100")]
        times = pool.submit(hopper).result()
        return times | {"three families, cold": times["cold"] + sum(other.result() for other in others)}


def show(title: str, measure: Callable[[], dict[str, float]], rounds: int) -> None:
    runs = [measure() for _ in range(rounds)]
    print(f"{title} (median of {rounds})")
    for name in runs[0]:
        print(f"  {name:28}{statistics.median(run[name] for run in runs):8.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="run the peers with this interpreter")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-peers", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        demo, library = scratch / "demo", scratch / "library"
        timed([KBUILD, "init", demo], scratch, {})
        if not options.only_peers:
            timed([KBUILD, "build", "--sm", "90"], demo, {})
            for part in ("csrc", "recipes"):
                shutil.copytree(ROOT / part, library / part, ignore=shutil.ignore_patterns(".kbuild"))
            shutil.copy(ROOT / "pyproject.toml", library)
            show("kbuild, init project", lambda: ours(demo, demo, "kernels/scale_add.cu", scratch), options.rounds)
            show("kbuild, csrc", lambda: ours(library, library / "csrc", "kernels/rmsnorm.cu", scratch), options.rounds)
        if options.python:
            (demo / "pyproject.toml").unlink()
            show("CUDAExtension, the same sources", lambda: peer(demo, options.python, False), options.rounds)
            show("CUDAExtension, torch/extension.h in the .cu file", lambda: peer(demo, options.python, True), 1)


if __name__ == "__main__":
    main()
