"""Whatever is edited, a build that uses the caches gives the wheel that a build with none gives."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path

import pytest

import kbuild as api
from kbuild.frameworks.torch import TorchSdk
from kbuild.workspace.steps.advice import advice_on, parsing_seconds
from kbuild.workspace.steps.costs import CompileStep
from support import append, build, compiled, kbuild, new_cache, replace

pytestmark = pytest.mark.toolchain

FILES = {
    "kbuild.toml": 'schema_version = 1\n[matrix]\nsm = 90\ntorch = []\n[project]\npackages = ["small"]',
    "pyproject.toml": '[project]\nname = "small"\nversion = "1"',
    "small/__init__.py": "",
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.25)
project(small LANGUAGES CXX CUDA)
include(Kbuild)
kbuild_add_extension(_C SOURCES src/*.cpp src/*.cu)
target_include_directories(_C PRIVATE ${CMAKE_BINARY_DIR}/generated src/near src/defaults)
if(EXISTS ${CMAKE_SOURCE_DIR}/tuning.h.in)
  configure_file(tuning.h.in generated/tuning.h)
endif()
file(STRINGS src/size.h size LIMIT_COUNT 1)
target_compile_definitions(_C PRIVATE SIZE=${size})
add_custom_command(OUTPUT copied.h COMMAND cp ${CMAKE_SOURCE_DIR}/notes.md copied.h) # It lacks a DEPENDS.
target_sources(_C PRIVATE copied.h)""",
    "notes.md": "1",
    "src/size.h": "1",
    "src/defaults/tuning.h": "1",
    "src/defaults/device.cuh": "1",
    "src/near/unrelated.h": "",
    "src/kernel.cu": """
__global__ void kernel(int* out) {
#ifdef __CUDA_ARCH__
  *out =
#include <device.cuh>
  ;
#endif
}""",
    "src/host.cpp": r"""
asm(".section .rodata\n.incbin \"" __FILE__ "\"\n.incbin \"/kbuild/src/src/kernel.cu\"\n.text");
__attribute__((visibility("default"))) int values[] = {SIZE,
#include <tuning.h>
,
#include "/kbuild/build/cmake/copied.h"
#define OPTIONAL "optional.txt"
#if __has_include(OPTIONAL)
,
#include OPTIONAL
#endif
};""",
}
# Each of these holds a number that reaches the library, once it exists.
ALWAYS_THERE = ("notes.md", "src/size.h", "src/defaults/tuning.h", "src/defaults/device.cuh")
COME_AND_GO = ("tuning.h.in", "src/near/tuning.h", "src/near/device.cuh", "src/optional.txt")


@pytest.fixture
def small(tmp_path):
    for name, text in FILES.items():
        append(tmp_path / "small" / name, text)
    return tmp_path / "small"


def wheel_of(project, **options):
    (cell,) = api.build(project / "kbuild.toml", out=project / "dist", **options).cells
    assert cell.error is None, cell.error
    return cell


@pytest.fixture
def afresh(small, tmp_path_factory, monkeypatch, cold_cache):
    """Builds a copy of the project with plain nvcc and an empty cache."""

    def build_copy():
        copy = tmp_path_factory.mktemp("copy") / "small"
        shutil.copytree(small, copy, ignore=shutil.ignore_patterns(".kbuild", "dist"))
        with monkeypatch.context() as patch:
            patch.setenv("KBUILD_CACHE_DIR", str(new_cache(copy.with_name("cache"))))
            return wheel_of(copy, plain_nvcc=True).sha256

    return build_copy


def test_an_embedded_source_and_a_generated_header_that_hides_another(small, afresh):
    wheel_of(small)
    append(small / "src/kernel.cu", "// The library holds this text.")
    cell = wheel_of(small)
    assert {file.source: file.reason for file in cell.files}["src/host.cpp"] == "src/kernel.cu changed"
    assert cell.sha256 == afresh()
    append(small / "tuning.h.in", "2")
    assert wheel_of(small).sha256 == afresh()


def test_random_edits(small, afresh):
    chance = random.Random(20)
    names = [*ALWAYS_THERE, *COME_AND_GO, "src/kernel.cu"]
    wheel_of(small)
    # A few edits at a time, so that six builds try each kind, and then some in the states that the others left.
    edits = [*chance.sample(names, len(names)), *chance.choices(COME_AND_GO, k=3)]
    for number in range(2, 8):
        for name in (edits.pop(0), edits.pop(0)):
            path = small / name
            if name == "src/kernel.cu":
                append(path, f"// {number}")
            elif name in COME_AND_GO and path.exists() and chance.random() < 0.7:
                path.unlink()
            else:
                path.write_text(f"{number}\n")
        assert wheel_of(small).sha256 == afresh(), f"after edit {number}"


def test_cmake_runs_again_only_for_a_file_that_it_read(small):
    def configures():
        return "Configuring done" in Path(wheel_of(small).log).read_text()

    assert configures()
    (small / "src/defaults/tuning.h").write_text("2\n")
    assert not configures()
    (small / "src/size.h").write_text("2\n")
    assert configures()
    append(small / "CMakeLists.txt", "file(SIZE ${CMAKE_SOURCE_DIR}/small/__init__.py size)")
    assert configures()
    append(small / "small/__init__.py", "# longer")
    assert configures()


def test_where_the_time_went_and_why(small, cold_cache):
    assert "run `kbuild build` first" in kbuild("why", cwd=small, code=2).stderr
    build(small)
    replace(small / "src/defaults/device.cuh", "1", "2")
    shown = kbuild("build", cwd=small).stdout
    assert re.search(r"(?s)compiled 1 of 2 files, in .* Caches saved .* steps .*cicc \d+%.* .kbuild/trace.json", shown)
    (file,) = kbuild("why", "--json", cwd=small).json["files"]
    assert (file["source"], file["reason"]) == ("src/kernel.cu", "src/defaults/device.cuh changed")
    assert file["from_cache"] == ["cudafe++"]
    assert "nothing that the compiler had read" in kbuild("why", "host.cpp", cwd=small).stdout
    assert "did you mean 'src/host.cpp'" in kbuild("why", "src/hots.cpp", cwd=small, code=2).stderr

    slices = [event for event in json.loads((small / ".kbuild/trace.json").read_text())["traceEvents"] if "ts" in event]
    assert "cicc compute_90a: src/kernel.cu" in [event["name"] for event in slices]
    # Perfetto drops a slice that overlaps another of its row.
    for one, other in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]

    replace(small / "CMakeLists.txt", "SIZE=", "ADDED SIZE=")
    assert compiled(build(small)) == ["src/host.cpp"]
    assert "its command gained -DADDED" in kbuild("why", "host.cpp", cwd=small).stdout


@pytest.mark.parametrize(
    ("cicc", "own_text", "advice"),
    [(12, 100, "about 32 s of its 34 s go to parsing, and torch's headers are 99%"), (300, 100, ""), (12, 9000, "")],
)
def test_a_file_that_mostly_parses_torchs_headers_is_pointed_out(cicc, own_text, advice):
    costs = {"preprocess": 2, "cudafe++": 10, "cicc compute_90a": cicc, "host compiler": 10}
    steps = [CompileStep(name=name, started_at=0, seconds=cost, cpu_seconds=cost) for name, cost in costs.items()]
    sizes = {"/kbuild/torch/include/a.h": 10_000, "/opt/kbuild/include/vector": 50_000, "/kbuild/src/k.cu": own_text}
    given = advice_on(TorchSdk.slow_headers, steps, sizes) if parsing_seconds(steps) else ""
    assert given.partition(" of what")[0] == advice
