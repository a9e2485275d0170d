"""A real cluster on loopback. Each node has its own cache, and none can read the project."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kbuild as api
from support import KBUILD, append, commit_all, free_ports, kbuild, new_cache, wait_for

pytestmark = pytest.mark.toolchain

HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's outer address.
LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "no_proxy": HOST}
LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}
        self.warm = {"KBUILD_CACHE_DIR": os.environ["KBUILD_CACHE_DIR"]}  # A node with this cache compiles little.
        port, client = free_ports(2)
        self.address = f"{HOST}:{port}"
        self.client = f"ray://{HOST}:{client}"
        checks = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
        options = [f"--port={port}", f"--ray-client-server-port={client}", f"--system-config={json.dumps(checks)}"]
        self._start(
            "head", ["--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats", *options], {}
        )

    def join(self, name, *options, env=None):
        self._start(name, [f"--address={self.address}", "--num-cpus=1", f"--memory={2 << 30}", *options], env or {})

    def _start(self, name, options, env):
        log = self.folder / f"{name}.log"
        argv = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-name={name}", *options]
        argv += [f"--node-ip-address={HOST}", f"--object-store-memory={100 << 20}", f"--temp-dir={self.folder}/ray"]
        argv += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        own = {"KBUILD_CACHE_DIR": str(new_cache(self.folder / name)), "PYTHONUNBUFFERED": "1"}
        env = os.environ | LOOPBACK | own | env
        with log.open("w") as output:
            node = subprocess.Popen(argv, env=env, cwd="/", stdout=output, stderr=output, start_new_session=True)
        self.nodes[name] = node
        wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), f"{name} start")
        assert node.poll() is None, log.read_text()

    def kill(self, name):
        node = self.nodes.pop(name)
        os.killpg(node.pid, signal.SIGKILL)
        node.wait()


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


def build_while(project, cluster, on_line, *args):
    argv = [*KBUILD, "build", "--json", "--ray", cluster.address, *args]
    with subprocess.Popen(argv, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as build:
        try:
            said = "".join(on_line(line, build) or line for line in build.stderr)
            return build.stdout.read(), said, build.wait()
        finally:
            build.kill()


def test_a_worker_is_killed_and_the_wheels_are_those_of_a_local_build(cluster, releasable, cold_cache):
    cluster.join("one")
    cluster.join("two")

    def kill(line, _):
        if re.search("compiling .* on one", line) and "one" in cluster.nodes:
            cluster.kill("one")

    document, said, code = build_while(releasable, cluster, kill, "--sm=80,90")
    assert code == 0, said
    report = json.loads(document)
    assert "one" not in cluster.nodes
    assert said.count("its worker was lost") == 1
    assert [(cell["status"], cell["node"]) for cell in report["cells"]] == [("built", "two")] * 2
    assert not list(Path(os.environ["KBUILD_CACHE_DIR"]).glob("objects/*"))
    assert "ninja" in Path(report["cells"][0]["log"]).read_text()

    cold_cache()
    local = kbuild("build", "--json", "--out=local", "--sm=80,90", cwd=releasable).json["cells"]
    assert [cell["status"] for cell in local] == ["built"] * 2
    assert (releasable / "dist/SHA256SUMS").read_text() == (releasable / "local/SHA256SUMS").read_text()

    append(releasable / "kernels/scale_add.cu", "#error on the node")
    failed = kbuild("build", "--sm=90", "--ray", cluster.address, cwd=releasable, code=1).stderr
    assert f"{releasable}/kernels/scale_add.cu" in failed
    too_large = kbuild("build", "--sm=90", "--ray", cluster.address, "--jobs=2", cwd=releasable, code=3).stderr
    assert "no node of x86_64 with 2 cores" in too_large

    def kill_the_last(line, _):
        if " on two" in line and "two" in cluster.nodes:
            cluster.kill("two")

    document, said, code = build_while(releasable, cluster, kill_the_last)
    assert code == 3, said
    assert ["has no node" in cell["error"]["message"] for cell in json.loads(document)["cells"]] == [True] * 3


def test_each_wheel_is_tested_on_a_node_whose_gpu_fits(cluster, releasable, tmp_path, fake_gpus, torch_python):
    cluster.join("hopper", "--num-gpus=1", "--labels=ray.io/accelerator-type=H100", env=cluster.warm | fake_gpus(90))
    # Ray labels an RTX 6000 Ada as RTX, so only the driver can tell it from other cards.
    cluster.join("ada", "--num-gpus=1", "--labels=ray.io/accelerator-type=RTX", env=cluster.warm | fake_gpus(89))
    append(releasable / "kbuild.toml", "# its own commit")
    commit_all(releasable)
    options = ["--store", tmp_path / "store", "--python", torch_python(), "--json"]
    result = kbuild("release", "--ray", cluster.address, *options, cwd=releasable, code=3)
    assert re.search(r"(?s)the cluster has no GPU for sm_80, sm_100f, sm_120f:.*waiting for a node", result.stderr)
    tests = {test["arch"]: (test["status"], test["node"]) for cell in result.json["cells"] for test in cell["tests"]}
    assert tests == dict.fromkeys(("80", "100f", "120f"), ("untested", None)) | {
        "89": ("passed", "ada"),
        "90a": ("passed", "hopper"),
    }
    assert {cell["build"]["node"] for cell in result.json["cells"]} == {"hopper", "ada"}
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
    aborted = []

    def abort_driver(line, build):
        if " on last" in line and not aborted:
            aborted.extend(Path(f"/proc/{build.pid}/task/{build.pid}/children").read_text().split())
            (driver,) = aborted
            os.kill(int(driver), signal.SIGABRT)

    def kill_head(line, _):
        if " on last" in line and "head" in cluster.nodes:
            cluster.kill("head")

    for on_line, message in ((abort_driver, "Ray's driver ended"), (kill_head, "the cluster's head is gone")):
        document, said, code = build_while(project, cluster, on_line, "--sm=80,90")
        assert code == 3, said
        assert [cell["error"]["message"] for cell in json.loads(document)["cells"]] == [message] * 2
    cluster.kill("last")


def test_a_cluster_that_is_not_there(project):
    with pytest.raises(api.CannotCheckError, match=r"(?s)cannot be used.*refused"):
        api.build(project, ray=f"{HOST}:{free_ports(1)[0]}")
