"""The same bytes from the same inputs, other bytes from others, and no more work than that takes."""

import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from kbuild.backends.cmake.probes import stand_in_for
from kbuild.bundles.bundle import Bundle
from kbuild.compiling.gate import recheck
from kbuild.model.events import ignore
from support import KBUILD, ROOT, append, build, commit_all, compiled, git, kbuild, manifest_of, replace

pytestmark = pytest.mark.toolchain
# With no external definition, nvcc would name its symbols after the process id.
ONLY_INTERNAL = """
namespace {
__global__ void hidden() {}
volatile int never;
struct Start { Start() { if (never) hidden<<<1, 1>>>(); } } start;
}
extern const char* const stamp;
"""
STRICTER = """
import msgspec
lenient = check_wheel
def check_wheel(*args):
    return msgspec.structs.replace(lenient(*args), verdict="fail")
"""


def test_nothing_but_the_inputs_changes_the_bytes(project, tmp_path, cold_cache):
    append(project / "kernels/internal.cu", ONLY_INTERNAL)
    append(project / "kernels/binding.cpp", "__attribute__((used)) static char when[] = __DATE__ __TIME__ __FILE__;")
    first = build(project, "--jobs", 1, sm=80)

    moved = Path(
        shutil.copytree(project, tmp_path / "else, where" / "é", ignore=shutil.ignore_patterns(".kbuild", "dist"))
    )
    commit_all(moved)
    for path in moved.rglob("*"):
        os.utime(path, (2_000_000_000, 2_000_000_000))
        path.chmod(path.stat().st_mode & 0o700)
    cold_cache()
    env = {"TZ": "Asia/Tokyo", "LC_ALL": "tr_TR.UTF-8", "CFLAGS": "-O0", "CXXFLAGS": "-O0", "NVCC_APPEND_FLAGS": "-G"}
    second = build(
        moved, "--jobs", 3, "--nvcc-threads", 2, "--out", "o", env=env | {"SOURCE_DATE_EPOCH": 5}, umask=0o077, sm=80
    )
    assert len(compiled(second)) == 3
    assert max(file["threads"] for file in second["files"]) == 2
    assert second["sha256"] == first["sha256"]
    assert manifest_of(second)["tests"] == manifest_of(first)["tests"]


def test_only_what_changed_is_compiled(project, cold_cache):
    append(
        project / "kernels/other.cu", '#if __CUDA_ARCH__ == 800\n#include "ampere.h"\n#else\n#define VALUE 0\n#endif'
    )
    append(project / "kernels/other.cu", "__global__ void k(int* x) { *x = VALUE; }")
    append(project / "kernels/ampere.h", "#define VALUE 1")
    hashes = [build(project, sm=80)["sha256"]]

    def rebuild(*args):
        cell = build(project, *args, sm=80)
        assert cell["sha256"] not in hashes
        hashes.append(cell["sha256"])
        return compiled(cell)

    def library(cell):
        return next(member["sha256"] for member in manifest_of(cell)["members"] if member["path"].endswith(".so"))

    os.utime(project / "kernels/binding.cpp")
    before = build(project, sm=80)
    assert (before["status"], before["sha256"]) == ("cached", hashes[0])
    before_library = library(before)

    # The same size and the same time: only the content tells. And only one architecture's pass sees it.
    times = (project / "kernels/ampere.h").stat()
    replace(project / "kernels/ampere.h", "1", "2")
    os.utime(project / "kernels/ampere.h", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert rebuild() == ["kernels/other.cu"]
    assert library(build(project, sm=80)) != before_library

    replace(project / "kernels/scale_add.cu", "256", "128")
    assert rebuild() == ["kernels/scale_add.cu"]
    append(project / "python/demo/__init__.py", "# edited")
    assert rebuild() == []
    append(project / "CMakeLists.txt", "# edited")
    assert rebuild() == []
    append(project / "kernels/unheard_of.h", "")
    assert rebuild() == []
    assert rebuild("--env", "CUDAFLAGS=-lineinfo") == ["kernels/other.cu", "kernels/scale_add.cu"]

    append(project / "tests/test_more.py", "")
    again = build(project, sm=80)
    assert (again["status"], again["sha256"]) == ("cached", hashes[-2])
    assert build(project, "--no-cache", sm=80)["sha256"] == hashes[-2]


def test_an_edited_cmake_default_takes_effect(project):
    append(
        project / "CMakeLists.txt",
        'option(NAMED "" OFF)\nif(NAMED)\ninstall(FILES CMakeLists.txt DESTINATION demo)\nendif()',
    )
    members = len(manifest_of(build(project))["members"])
    replace(project / "CMakeLists.txt", '"" OFF', '"" ON')
    assert len(manifest_of(build(project))["members"]) == members + 1


def test_the_compilers_are_probed_once_unless_the_project_steers_them(demo, project):
    def probes_of(cell):
        return Path(cell["log"]).read_text().count("The CUDA compiler identification")

    append(project / "CMakeLists.txt", "file(WRITE ${CMAKE_INSTALL_PREFIX}/../name ${CMAKE_PROJECT_NAME})")
    cell = build(project)
    assert probes_of(cell) == 0
    assert Path(cell["log"]).with_name("build").joinpath("name").read_text() == "demo"
    replace(project / "CMakeLists.txt", "project(", "set(CMAKE_CXX_FLAGS_INIT -no-such-flag)\nproject(")
    assert "-no-such-flag" in Path(build(project, code=1)["log"]).read_text()


@pytest.mark.parametrize(
    ("opening", "stand_in"),
    [
        ("# a (b)\ncmake_minimum_required(VERSION 3.25)\nPROJECT (a-b CUDA)\nset(A 1)", "project(kbuild_probe CUDA)\n"),
        ("cmake_minimum_required(VERSION 3.25)\nproject(a CXX)\n# b\ninclude(Kbuild)", "(CUDAToolkit REQUIRED)\n"),
        ("cmake_minimum_required(VERSION 3.25)\nset(CMAKE_CUDA_HOST_COMPILER a)\nproject(a CUDA)", None),
        ("cmake_minimum_required(VERSION 3.25)\nproject(a ${LANGUAGES})", None),
        ("cmake_minimum_required(VERSION 3.25)\n#[[ a ]] set(CMAKE_CXX_FLAGS -m32)\nproject(a CXX)", None),
    ],
)
def test_only_a_plain_opening_has_a_stand_in(opening, stand_in):
    assert stand_in_for(opening).endswith(stand_in) if stand_in else stand_in_for(opening) is None


NEW_HEADERS = {
    "value.h": '#include "value.h"',  # It hides one of the project's own.
    "errno.h": '#include "errno.h"',  # It hides one of the toolchain's.
    "optional.h2": '#if __has_include("optional.h2")\n#include "optional.h2"\n#endif',
}


def test_a_new_header_that_an_unchanged_source_would_find(project):
    append(project / "kernels/far/value.h", "")
    append(project / "kernels/scale_add.cu", "\n".join(NEW_HEADERS.values()))
    append(project / "CMakeLists.txt", "target_include_directories(_C PRIVATE kernels/far)")
    build(project)
    for name in NEW_HEADERS:
        append(project / "kernels" / name, f"#error the new {name}")
        assert f"the new {name}" in build(project, code=1)["error"]["output"]
        (project / "kernels" / name).unlink()


def test_an_edit_to_kbuild_costs_only_what_it_can_change(demo, project, tmp_path):
    copy = shutil.copytree(ROOT / "builder/kbuild", tmp_path / "edited/kbuild")
    edited = {"env": {"PYTHONPATH": copy.parent}}
    replace(copy / "cli/options.py", "Write the wheels to", "Put the wheels into")
    append(copy / "checks/contents.py", "# edited")
    assert "Put the wheels into" in kbuild("build", "--help", **edited).stdout
    cell = build(project, **edited)
    assert (cell["status"], cell["sha256"]) == ("cached", demo["sha256"])
    # A check that has become stricter also judges the wheels that are already in the cache.
    append(copy / "checks/verdict.py", STRICTER)
    assert "did not pass the gate" in build(project, code=1, **edited)["error"]["message"]


def test_a_wheel_is_not_checked_again_with_less_than_its_gate_had(demo):
    wheel = Path(demo["path"])
    manifest = Bundle.open(wheel, ignore).manifest
    older = structs.replace(manifest, kbuild=structs.replace(manifest.kbuild, checks="other"))
    assert recheck(older, wheel) == manifest
    assert recheck(structs.replace(older, checked_with_inputs=True), wheel) is None


def test_a_source_that_cmake_itself_reads(project):
    append(project / "python/demo/tile.py", "64")
    append(project / "CMakeLists.txt", "file(STRINGS python/demo/tile.py tile)")
    append(project / "CMakeLists.txt", "target_compile_definitions(_C PRIVATE TILE=${tile})")
    append(project / "kernels/scale_add.cu", 'static_assert(TILE == 64, "the new tile");')
    build(project)
    replace(project / "python/demo/tile.py", "64", "32")
    assert "the new tile" in build(project, code=1)["error"]["output"]


def test_another_lock_gives_other_bytes(demo, project):

    shutil.copy(ROOT / "recipes/matrix.lock", project / "kbuild.lock")
    # The other lock's CUDA 12.8 build of torch 2.10, passed off as this recipe's.
    replace(project / "kbuild.lock", 'version = "2.10.0"\ncuda = "12.8"', 'version = "2.11.0"\ncuda = "13.0"')
    cell = build(project, "--locked")
    assert cell["wheel"] == demo["wheel"]
    # The kernel includes none of torch's headers, so its steps are the same.
    assert (cell["status"], compiled(cell)) == ("built", ["kernels/binding.cpp"])
    assert cell["sha256"] != demo["sha256"]


def test_host_files_compile_once_for_all_families(project, cold_cache):
    cells = kbuild("build", "--json", "--jobs", 4, cwd=project).json["cells"]
    sources = [source for cell in cells for source in compiled(cell)]
    assert (sources.count("kernels/binding.cpp"), sources.count("kernels/scale_add.cu")) == (1, 3)


def test_a_warm_cache_needs_no_network(demo, project):
    # A user namespace of its own, whose network has not even loopback.
    offline = ["unshare", "--user", "--map-current-user", "--net", *KBUILD]
    assert build(project, "--no-cache", program=offline)["sha256"] == demo["sha256"]


def test_reproduce_from_the_recorded_commit(project, tmp_path):
    commit = commit_all(project)
    cell = build(project)
    replace(project / "kernels/scale_add.cu", "256", "128")
    git(project, "commit", "-qam", "later")
    shutil.copy(cell["manifest"], tmp_path / "kept.json")
    report = kbuild("reproduce", tmp_path / "kept.json", "--json", cwd=project).json
    assert (report["identical"], report["sources"], report["inputs"]) == (True, f"commit {commit}", [])
    assert len(compiled(report["build"])) == 2


def test_reproduce_says_what_differs(project):
    cell = build(project)
    replace(project / "kernels/scale_add.cu", "alpha * x[at] +", "alpha * x[at] -")
    manifest = manifest_of(cell)
    manifest["kbuild"]["version"] = "0.0.9"
    Path(cell["manifest"]).write_text(json.dumps(manifest))
    result = kbuild("reproduce", cell["path"], "--json", cwd=project, code=1)
    kbuild_differs, sources_differ = result.json["inputs"]
    assert "built by 0.0.9" in kbuild_differs
    assert sources_differ == "sources: kernels/scale_add.cu"
    sections = {each["member"]: each["sections"] for each in result.json["members"]}["demo/_C.so"]
    assert ".nv_fatbin" in sections
    assert ".text" not in sections
    assert "demo/_C.so differs in" in result.stderr


def test_separable_compilation_links_the_cells_architectures(project):
    append(project / "CMakeLists.txt", "set_target_properties(_C PROPERTIES CUDA_SEPARABLE_COMPILATION ON)")
    append(project / "kernels/helper.cu", "__device__ int twice(int x) { return 2 * x; }")
    caller = "__device__ int twice(int); __global__ void caller(int* x) { *x = twice(*x); }"
    append(project / "kernels/caller.cu", caller + " void call(int* x) { caller<<<1, 1>>>(x); }")
    cell = build(project, sm=80)
    (wheel,) = kbuild("inspect", "--kernels", "--json", cell["path"]).json["wheels"]
    assert sorted(kernel["arch"] for kernel in wheel["kernels"] if kernel["name"].startswith("caller")) == ["80", "89"]
