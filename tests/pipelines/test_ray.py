"""A real cluster on loopback. Each node has its own cache, and none can read the project."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import kbuild as api
from ray_cluster import HOST, LOOPBACK, Cluster
from support import KBUILD, append, build, commit_all, compiled, free_ports, kbuild, replace, write_zip

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def head(session_cache, toolchain):
    # The path of tmp_path would be too long for Ray's sockets.
    folder = Path(tempfile.mkdtemp(prefix="ray"))
    cluster = Cluster(folder)
    yield cluster
    if "head" in cluster.nodes:
        cluster.kill("head")
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(head, monkeypatch, cold_cache):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    yield head
    for name in head.nodes.keys() - {"head"}:
        with contextlib.suppress(subprocess.TimeoutExpired):
            head.nodes[name].terminate()  # It tells the head, so the next test does not meet its ghost.
            head.nodes[name].wait(60)
        with contextlib.suppress(ProcessLookupError):
            head.kill(name)


def build_while(project, cluster, meanwhile, *args):
    argv = [*KBUILD, "build", "--json", "--ray", cluster.address, *args]
    with subprocess.Popen(argv, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            meanwhile(child)
            said = child.stderr.read()
            return child.stdout.read(), said, child.wait()
        finally:
            child.kill()


def include_a_locked_source(project, archive):
    write_zip(archive, {"top/library.h": "#pragma once\n"})
    append(project / "kbuild.toml", f'[sources.library]\nurl = "{archive.as_uri()}"\nat = "kernels/library"')
    append(project / "kernels/scale_add.cu", '#include "library/library.h"')
    api.lock(project)


def test_a_worker_is_killed_and_the_wheels_are_those_of_a_local_build(cluster, releasable, cold_cache, tmp_path):
    include_a_locked_source(releasable, tmp_path / "library.zip")
    cluster.join("one")
    append(releasable / "kernels/embeds.cpp", r'asm(".section .rodata\n.incbin \"/kbuild/src/kernels/data\"\n.text");')
    append(releasable / "kernels/data", "No node is sent this, because no preprocessor reads it.")

    def replace_the_node(_):
        with cluster.in_the_middle_of_a_step("one"):
            cluster.join("two")
            cluster.kill("one")

    document, said, code = build_while(releasable, cluster, replace_the_node, "--sm=80,90")
    assert code == 0, said
    cells = json.loads(document)["cells"]
    assert "its worker was lost" in said
    assert [(cell["status"], cell["node"]) for cell in cells] == [("built", "two")] * 2
    steps = [(file["source"], step) for cell in cells for file in cell["files"] for step in file["steps"]]
    slow = [(source, step) for source, step in steps if re.match("cicc|ptxas|cudafe|host", step["name"])]
    ran = [(source, step["name"], step["node"] is not None) for source, step in slow if not step["cache"]]
    assert [source for source, _, on_a_node in ran if not on_a_node] == ["kernels/embeds.cpp"]
    assert [name for _, name, _ in ran].count("cudafe++") == 1
    assert not list(cluster.folder.glob("*/objects/*")) + list(cluster.folder.glob("*/sources/*"))

    cold_cache()
    local = kbuild("build", "--json", "--out=local", "--plain-nvcc", "--sm=80,90", cwd=releasable).json["cells"]
    assert [cell["status"] for cell in local] == ["built"] * 2
    assert (releasable / "dist/SHA256SUMS").read_text() == (releasable / "local/SHA256SUMS").read_text()

    append(releasable / "kernels/scale_add.cu", "int on_the_node = undeclared;")
    failed = kbuild("build", "--sm=90", "--ray", cluster.address, cwd=releasable, code=1).stderr
    assert f"{releasable}/kernels/scale_add.cu" in failed
    assert "int on_the_node = undeclared" in failed

    def kill_the_last(_):
        with cluster.in_the_middle_of_a_step("two"):
            cluster.kill("two")

    replace(releasable / "kernels/scale_add.cu", "undeclared", "1")
    document, said, code = build_while(releasable, cluster, kill_the_last)
    assert code == 3, said
    assert ["has no node" in cell["error"]["message"] for cell in json.loads(document)["cells"]] == [True] * 3


def test_a_machine_that_cannot_start_the_container_sends_whole_cells(cluster, project, tmp_path):
    include_a_locked_source(project, tmp_path / "library.zip")
    (tmp_path / "shared").mkdir()
    cluster.join("whole")
    # No process of this build may make a mount namespace, which bubblewrap needs.
    forbid = 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"'
    program = ["unshare", "--user", "--map-root-user", "sh", "-c", forbid, "sh", *KBUILD]

    def on_cluster(*args, code=0):
        options = ["--sm=90", "--runner=bwrap", "--ray", cluster.address, *args]
        return kbuild("build", *options, cwd=project, program=program, code=code)

    (cell,) = on_cluster("--json", "--shared-cache", tmp_path / "shared").json["cells"]
    assert (cell["status"], cell["node"]) == ("built", "whole")
    assert not list(Path(os.environ["KBUILD_CACHE_DIR"]).glob("objects/*"))
    assert "ninja" in Path(cell["log"]).read_text()
    # The node has filled the shared cache, so this machine compiles nothing for the same bytes.
    shutil.rmtree(Path(os.environ["KBUILD_CACHE_DIR"], "cells"))
    shutil.rmtree(tmp_path / "shared/_cache/1/cells")
    here = build(project, "--shared-cache", tmp_path / "shared")
    assert (here["status"], compiled(here), here["sha256"]) == ("built", [], cell["sha256"])
    append(project / "kernels/scale_add.cu", "#error on the node")
    assert f"{project}/kernels/scale_add.cu" in on_cluster(code=1).stderr
    assert "no node of x86_64 with 2 cores" in on_cluster("--jobs=2", code=3).stderr


def test_each_wheel_is_tested_on_a_node_whose_gpu_fits(cluster, releasable, tmp_path, fake_gpus, torch_python):
    cluster.join("hopper", "--num-gpus=1", "--labels=ray.io/accelerator-type=H100", env=cluster.warm | fake_gpus(90))
    # Ray labels an RTX 6000 Ada as RTX, so only the driver can tell it from other cards.
    cluster.join("ada", "--num-gpus=1", "--labels=ray.io/accelerator-type=RTX", env=cluster.warm | fake_gpus(89))
    append(releasable / "kbuild.toml", "# its own commit")
    commit_all(releasable)
    options = ["--store", tmp_path / "store", "--python", torch_python(), "--json"]
    result = kbuild("release", "--ray", cluster.address, *options, cwd=releasable, code=3)
    assert re.search(r"(?s)the cluster has no GPU for sm_80, sm_100f, sm_120f:.*running cicc", result.stderr)
    tests = {test["arch"]: (test["status"], test["node"]) for cell in result.json["cells"] for test in cell["tests"]}
    assert tests == dict.fromkeys(("80", "100f", "120f"), ("untested", None)) | {
        "89": ("passed", "ada"),
        "90a": ("passed", "hopper"),
    }
    files = [file for cell in result.json["cells"] for file in cell["build"]["files"]]
    assert {step["node"] for file in files for step in file["steps"]} == {"hopper", "ada", None}
    assert not (tmp_path / "store").exists()

    wheels = {cell["build"]["sm"]: cell["build"]["path"] for cell in result.json["cells"]}
    from_outside = kbuild("test", wheels["90"], "--ray", cluster.client, *options[2:]).json
    assert (from_outside["node"], from_outside["receipt"]["gpu"]["capability"]) == ("hopper", "9.0")
    assert Path(from_outside["receipt_path"]).parent == releasable / "dist"
    # The node has no real GPU, so this shows that the benchmarks got as far as running there.
    timed = kbuild(
        "benchmark", wheels["90"], "--against", wheels["90"], "--ray", cluster.address, *options[2:4], code=1
    )
    assert "failed its benchmarks: benchmarks/test_speed.py::test_scale_add" in timed.stderr
    refused = kbuild("test", wheels["100"], "--ray", cluster.address, code=3).stderr
    assert re.search(r"(?s)hopper: x86_64, 1 cores, .* sm_90.*no node of x86_64 with a GPU that fits", refused)

    done = kbuild("release", "--untested=no such cards", *options, cwd=releasable).json
    assert [cell["published"]["untested"] for cell in done["cells"]] == [["sm_80"], [], ["sm_100f", "sm_120f"]]


def test_the_driver_or_the_head_dies(cluster, project):
    """This test comes last, because the others need the head."""
    cluster.join("last")

    def abort_driver(child):
        assert any(" on last" in line for line in child.stderr)
        (driver,) = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
        os.kill(int(driver), signal.SIGABRT)

    def kill_head(child):
        assert any(" on last" in line for line in child.stderr)
        cluster.kill("head")

    for meanwhile, message in ((abort_driver, "Ray's driver ended"), (kill_head, "the cluster's head is gone")):
        document, said, code = build_while(project, cluster, meanwhile, "--sm=80,90")
        assert code == 3, said
        assert [cell["error"]["message"] for cell in json.loads(document)["cells"]] == [message] * 2
    cluster.kill("last")


def test_a_cluster_that_is_not_there(project):
    with pytest.raises(api.CannotCheckError, match=r"(?s)cannot be used.*refused"):
        api.build(project, ray=f"{HOST}:{free_ports(1)[0]}")
