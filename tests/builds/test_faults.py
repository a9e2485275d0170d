"""Kills, full disks, damaged caches and builds side by side."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kbuild as api
from support import KBUILD, append, build, compiled, kbuild, processes_with, sha256, unavailable, wait_for

pytestmark = pytest.mark.toolchain


def assert_whole(dist, expected):
    """Whatever is there is complete, and SHA256SUMS tells no lie."""
    assert not list(dist.glob(".*"))
    for wheel in dist.glob("*.whl"):
        assert sha256(wheel) in expected
        (report,) = api.verify(wheel).wheels
        assert (report.verdict, report.manifest) == ("pass", True)
    if (dist / "SHA256SUMS").exists() and (dist / "SHA256SUMS").read_text():
        subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=dist, check=True)


def test_kill_9_at_each_step_and_resume(demo, project, cold_cache):
    for step in ("configuring", "compiling kernels/binding.cpp", "scale_add.cu", "packing", "checking"):
        with subprocess.Popen(
            [*KBUILD, "build", "--sm", "90", "-j1"], cwd=project, stderr=subprocess.PIPE, text=True
        ) as child:
            assert any(step in line for line in child.stderr), step
            child.kill()
        wait_for(lambda: not processes_with(str(project)), "the sandbox's end", 20)
        assert_whole(project / "dist", {demo["sha256"]})
    cell = build(project)
    assert (cell["sha256"], compiled(cell)) == (demo["sha256"], [])


DIE_AT_COMMIT = """
import os, sys
from kbuild.cli import main
from kbuild.system.files import PendingFile
commit, left = PendingFile.commit, [int(sys.argv.pop(1))]
def dying(self):
    left[0] -= 1
    if left[0] < 0:
        os.kill(os.getpid(), 9)
    commit(self)
PendingFile.commit = dying
main()
"""


def test_kill_9_between_any_two_writes(project, cold_cache):
    hashes = {build(project)["sha256"]}
    append(project / "python/demo/__init__.py", "# edited")
    hashes.add(build(project, "--out", "new")["sha256"])
    cold_cache()
    for commits in range(20):
        dying = [sys.executable, "-c", DIE_AT_COMMIT, str(commits)]
        code = kbuild("build", "--sm", 90, cwd=project, program=dying, code=None).returncode
        assert_whole(project / "dist", hashes)
        if code != -9:
            break
    assert (commits > 3, code) == (True, 0)
    assert sha256(next((project / "dist").glob("*.whl"))) == sha256(next((project / "new").glob("*.whl")))


@contextlib.contextmanager
def small_disk(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True).returncode:
        unavailable("the right to mount a tmpfs")
    try:
        yield lambda: subprocess.run(["mount", "-o", "remount,size=200m", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(("where", "size"), [("dist", "64k"), (".kbuild", "60k"), (".kbuild", "2m"), ("cells", "16k")])
def test_a_full_disk(demo, project, cold_cache, where, size):
    folder = cold_cache() / where if where == "cells" else project / where
    with small_disk(folder, size) as enlarge:
        if where == "cells":
            assert build(project)["sha256"] == demo["sha256"]
        else:
            assert "the disk is full" in build(project, code=1)["error"]["fix"]
            assert not list((project / "dist").glob("*"))
        enlarge()
        cell = build(project)
        assert (cell["status"], cell["sha256"]) == ("cached" if where == "dist" else "built", demo["sha256"])


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_damaged_cache_entries_are_rebuilt(demo, project, cold_cache):
    cache = cold_cache()
    build(project)
    for name in (demo["sha256"], "cell"):
        flip_a_byte(next(cache.glob(f"cells/*/{name}")))
        cell = build(project)
        assert (cell["status"], cell["sha256"]) == ("built", demo["sha256"])
        assert build(project)["status"] == "cached"
    for path in cache.glob("objects/*/steps/*"):
        if path.stat().st_size > 2000:
            flip_a_byte(path)
    next(cache.glob("cells/*/cell")).unlink()
    next(project.glob(".kbuild/*/configured")).unlink()
    cell = build(project)
    assert (cell["sha256"], len(compiled(cell))) == (demo["sha256"], 2)


def test_builds_at_once_beside_pruning(demo, project, tmp_path, cold_cache):
    kbuild("init", tmp_path / "other/demo")
    cache, dist = cold_cache(), tmp_path / "dist"
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(build, folder, "--out", dist, sm=sm)
            for folder, sm in ((project, 90), (project, 90), (tmp_path / "other/demo", 80))
        ]
        wait_for(lambda: list(cache.glob("objects/*/steps/*")), "compiling")
        # Through a cache folder that has the locks and the objects, but not the developer's downloads.
        (view := tmp_path / "view").mkdir()
        for kind in ("locks", "objects"):
            (view / kind).symlink_to(cache / kind)
        pruned = kbuild("cache", "prune", "--all", "--json", env={"KBUILD_CACHE_DIR": view}).json
    assert [entry["name"] for entry in pruned["in_use"]] == ["demo"]
    cells = [run.result() for run in runs]
    assert sorted(cell["status"] for cell in cells[:2]) == ["built", "cached"]
    assert cells[0]["sha256"] == cells[1]["sha256"] == demo["sha256"]
    assert_whole(dist, {cell["sha256"] for cell in cells})
    assert len((dist / "SHA256SUMS").read_text().splitlines()) == 6


@contextlib.contextmanager
def memory_limit(limit):
    """A real cgroup, so that the kernel does the killing. Yields the function that a child joins it by."""
    first = Path("/sys/fs/cgroup/memory")
    own = next(
        (line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().splitlines() if ":memory:" in line), ""
    )
    group = (first / own.lstrip("/") if first.exists() else Path("/sys/fs/cgroup")) / f"kbuild-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if first.exists() else "memory.max")).write_text(str(limit))
        with contextlib.suppress(OSError):
            (group / ("memory.swappiness" if first.exists() else "memory.swap.max")).write_text("0")
    except OSError:
        unavailable("the right to make a memory cgroup")
    try:
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "an empty cgroup")
        group.rmdir()


# Hundreds of megabytes in the compiler.
HUNGRY = """
#include <utility>
template <int> struct S {};
template <int... I> static int f(std::integer_sequence<int, I...>) {
  int sizes[] = {int(sizeof(S<I>))...};
  return sizes[0];
}
static int used = f(std::make_integer_sequence<int, 150000>());
"""


def test_a_compiler_killed_for_memory(project, cold_cache):
    for name in "ab":
        append(project / f"kernels/{name}.cpp", HUNGRY)
    peak = max(file["peak_memory"] for file in build(project)["files"])
    assert peak > 300 << 20

    # Room for one of them. kbuild sees the limit and what each took, so nothing is killed.
    with memory_limit(peak * 3 // 2 + (60 << 20)) as join:
        careful = kbuild("build", "--sm", 90, "--no-cache", "-j2", cwd=project, preexec_fn=join)
        assert "killed" not in careful.stderr
        misled = kbuild("build", "--sm", 90, "--no-cache", "-j2", "--memory", "99GB", cwd=project, preexec_fn=join)
        assert "killed for lack of memory: trying again with --jobs 1" in misled.stderr
    with memory_limit(peak * 3 // 4) as join:
        error = build(project, "--no-cache", "-j1", preexec_fn=join, code=1)["error"]
    assert "kernels/a.cpp was killed for lack of memory, even with one job" in error["message"]
