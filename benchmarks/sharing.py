"""Measures how much of a compile one cell takes from another, and how well one cell spreads over a cluster.

The project is a setup.py extension whose kernel files are slow to compile, and include neither Python nor Thrust.
`shares` counts CPU time. `cold` and `ray` count wall time, so they need an idle machine with at least two cores.
Usage: PYTHONPATH=tests python benchmarks/sharing.py [shares] [cold] [ray] [--files N] [--rounds N]
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import kbuild
from builds import KBUILD, empty_cache, timed, without_kbuild
from kbuild.compiling.report import CellResult

RECIPE = """schema_version = 1
[matrix]
sm = [80, 90, 100, "all"]
cuda = "13.0"
torch = ["2.11.0", "2.12.0"]
python = ["3.11", "3.12"]
[build]
backend = "pep517"
abi = "classic"
"""
SETUP = """
from glob import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("slow._C", ["module.cpp", *sorted(glob("*.cu"))], extra_compile_args={"nvcc": ["-O3"]})
setup(name="slow", version="1", packages=["slow"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
MODULE = """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&module); }
"""
# As in a real library, the time goes to instantiating one unrolled kernel for many tile shapes.
KERNEL = """#include <c10/util/Half.h>
#include <utility>

template <int Rows, int Columns>
__global__ void productNUMBER(const c10::Half* a, const c10::Half* b, float* out, int depth) {
  float sums[Rows][Columns] = {};
  for (int step = 0; step < depth; step += 4) {
#pragma unroll
    for (int inner = 0; inner < 4; inner++)
#pragma unroll
      for (int row = 0; row < Rows; row++)
#pragma unroll
        for (int column = 0; column < Columns; column++)
          sums[row][column] += float(a[(threadIdx.x * Rows + row) * depth + step + inner]) *
                               float(b[(blockIdx.x * Columns + column) * depth + step + inner]);
  }
#pragma unroll
  for (int row = 0; row < Rows; row++)
#pragma unroll
    for (int column = 0; column < Columns; column++)
      out[((blockIdx.x * blockDim.x + threadIdx.x) * Rows + row) * Columns + column] = tanhf(sums[row][column]);
}

template <int... Shape>
static const void* kernel_for(int shape, std::integer_sequence<int, Shape...>) {
  static const void* kernels[] = {(const void*)productNUMBER<Shape / 10 + 4, Shape % 10 + 5>...};
  return kernels[shape];
}

const void* kernelNUMBER(int shape) { return kernel_for(shape, std::make_integer_sequence<int, 80>()); }
"""
FIRST = {"sm": "90", "torch": "2.11.0", "python_version": "3.12"}
FIRST_OPTIONS = ["--sm=90", "--torch=2.11.0", "--python-version=3.12"]


def write_project(folder: Path, files: int) -> None:
    (folder / "slow").mkdir(parents=True)
    texts = {"kbuild.toml": RECIPE, "setup.py": SETUP, "module.cpp": MODULE, "slow/__init__.py": ""}
    texts |= {f"kernel{number}.cu": KERNEL.replace("NUMBER", str(number)) for number in range(files)}
    for name, text in texts.items():
        (folder / name).write_text(text)


def kernel_seconds(cell: CellResult, program: str = "") -> float:
    steps = [step for file in cell.files if file.source.endswith(".cu") for step in file.steps]
    return sum(step.cpu_seconds for step in steps if not step.cache and step.name.startswith(program))


def shares(project: Path, scratch: Path) -> None:
    def build(cache: dict[str, str], plain: bool = False, **changes: str) -> tuple[CellResult, float]:
        """Also return the CPU time of kbuild itself, which does the hashing and much else besides."""
        os.environ.update(cache)
        before = time.process_time()
        selection = FIRST | changes
        (cell,) = kbuild.build(project / "kbuild.toml", out=scratch / "dist", plain_nvcc=plain, **selection).cells
        if cell.error:
            raise SystemExit(f"{cell.error.output}\n{cell.error.message}")
        return cell, time.process_time() - before

    def compare(title: str, **changes: str) -> None:
        afresh, _ = build(empty_cache(scratch), plain=True, **changes)  # This also installs what the cell needs.
        cell, own = build(warm, **changes)
        whole = kernel_seconds(afresh)
        same = "the same bytes as" if cell.sha256 == afresh.sha256 else "OTHER BYTES THAN"
        print(f"{title}: {kernel_seconds(cell) / whole:.3f} of {whole:.0f} s", end=", ")
        print(
            f"or {(kernel_seconds(cell) + own) / whole:.3f} with all of kbuild's own time. It has {same} plain nvcc's."
        )

    warm = empty_cache(scratch)
    first, _ = build(warm)
    print(f"the share outside ptxas: {1 - kernel_seconds(first, 'ptxas') / kernel_seconds(first):.3f}")
    compare("another Python", python_version="3.11")
    compare("another torch", torch="2.12.0")
    for family in ("80", "100"):
        build(warm, sm=family)
    compare("all families", sm="all")


def cold(project: Path, scratch: Path, rounds: int) -> None:
    """The peer is the project's own build in the same sandbox, timed from inside so that it pays nothing for kbuild."""
    timed([KBUILD, "shell", *FIRST_OPTIONS, "--", "true"], project, {})
    ratios = []
    for _ in range(rounds):
        ours = timed([KBUILD, "build", *FIRST_OPTIONS], project, empty_cache(scratch))[0]
        theirs = without_kbuild(project, FIRST_OPTIONS, "python setup.py bdist_wheel")
        ratios.append(ours / theirs)
        print(f"cold: {ours:.1f} s against {theirs:.1f} s with plain nvcc and Ninja, which is {ratios[-1]:.3f}")
    print(f"cold: the median is {statistics.median(ratios):.3f}")


def ray(project: Path, scratch: Path, rounds: int) -> None:
    ratios = [one_node_and_two(project, scratch) for _ in range(rounds)]
    print(f"ray: the median is {statistics.median(ratios):.3f}")


def one_node_and_two(project: Path, scratch: Path) -> float:
    """Each node is pinned to a core. The head and kbuild itself may use both."""
    from ray_cluster import LOOPBACK, Cluster

    os.environ.update(empty_cache(scratch))
    folder = Path(tempfile.mkdtemp(prefix="ray"))  # Ray's sockets need a short path.
    cluster = Cluster(folder)
    cores = sorted(os.sched_getaffinity(0))
    seconds = []
    hashes = set()
    try:
        for core in cores[:2]:
            os.sched_setaffinity(0, {core})
            cluster.join(f"core{core}")
            os.sched_setaffinity(0, cores[:2])
            argv = [KBUILD, "build", "--json", *FIRST_OPTIONS, "--ray", cluster.address]
            taken, report = timed(argv, project, empty_cache(scratch) | LOOPBACK)
            seconds.append(taken)
            hashes.add(json.loads(report)["cells"][0]["sha256"])
    finally:
        for name in list(cluster.nodes):
            cluster.kill(name)
        shutil.rmtree(folder, ignore_errors=True)
    one, two = seconds
    print(f"ray: {two:.1f} s on two nodes against {one:.1f} s on one, which is {two / one:.3f}", end=". ")
    print("The bytes are the same." if len(hashes) == 1 else "THE BYTES DIFFER.")
    return two / one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=("shares", "cold", "ray"))
    parser.add_argument("--files", type=int, default=6, help="the number of kernel files")
    parser.add_argument("--rounds", type=int, default=3, help="how often `cold` and `ray` are measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        project = scratch / "slow"
        write_project(project, options.files)
        timed([KBUILD, "lock"], project, {})
        if "shares" in options.parts:
            shares(project, scratch)
        if "cold" in options.parts:
            cold(project, scratch, options.rounds)
        if "ray" in options.parts:
            ray(project, scratch, options.rounds)


if __name__ == "__main__":
    main()
