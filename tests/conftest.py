import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import kbuild
from kbuild.host.python import find_interpreter
from kbuild.inputs.conda import Channel
from kbuild.inputs.rootfs import installed_toolchain
from kbuild.inputs.sites import locked_torch
from kbuild.model.events import ignore
from kbuild.model.sandbox import BUILD, TEMP, Mount, Sandbox
from kbuild.recipe.lockfile import read_lock
from kbuild.runners.bwrap import Bwrap
from kbuild.shipped import DEFAULT_LOCK
from kbuild.system import cache
from kbuild.system.process import run
from support import ROOT, build, commit_all, new_cache, rootfs_of, unavailable

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [*os.environ]:
    if name in (
        "GITHUB_ACTIONS",
        "GITHUB_STEP_SUMMARY",
        "GITLAB_CI",
        "MAX_JOBS",
        "FORCE_COLOR",
        "CUDA_VISIBLE_DEVICES",
    ) or (name.startswith("KBUILD_") and not name.startswith(("KBUILD_TEST_", "KBUILD_CONDA_", "KBUILD_TORCH_"))):
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["KBUILD_CACHE_DIR"] = str(new_cache(tmp_path_factory.mktemp("session") / "cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def cold_cache(tmp_path_factory, monkeypatch):
    """Makes the cache one with the toolchain and nothing compiled. Call it for another."""

    def switch():
        folder = new_cache(tmp_path_factory.mktemp("cold") / "a cache")
        monkeypatch.setenv("KBUILD_CACHE_DIR", str(folder))
        return folder

    switch()
    return switch


def pytest_collection_modifyitems(items):
    for item in items:
        if {"toolchain", "demo", "torch_python", "programs"} & set(
            item.fixturenames
        ) or item.path.parent.name == "stores":
            item.add_marker(pytest.mark.toolchain)
        if "torch_python" in item.fixturenames:
            item.add_marker(pytest.mark.torch)


@pytest.fixture(scope="session")
def toolchain(session_cache):
    with installed_toolchain(read_lock(DEFAULT_LOCK).toolchains[0], ignore) as installed:
        yield installed


@pytest.fixture(scope="session")
def sandboxed(toolchain):
    """Runs a shell line with the locked compilers. Returns the file `out` if it wrote one, or else its output."""
    runner = Bwrap(rootfs_of(toolchain))
    done = {}
    assert runner.start(ignore) is None

    def shell(script, **files):
        key = (script, *sorted(files.items()))
        if key not in done:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    data = content if isinstance(content, bytes) else content.encode()
                    Path(folder, name.replace("_", ".")).write_bytes(data)
                mounts = (Mount(Path(folder), BUILD, True), Mount(Path(folder), TEMP, True))
                result = run(runner.command(Sandbox(mounts=mounts, cwd=BUILD), ["bash", "-ec", script]))
                assert result.ok, result.tail()
                done[key] = Path(folder, "out").read_bytes() if Path(folder, "out").exists() else result.stdout
        return done[key]

    return shell


@pytest.fixture
def project(tmp_path):
    kbuild.init(tmp_path / "demo")
    return tmp_path / "demo"


@pytest.fixture(scope="session")
def demo(tmp_path_factory, toolchain):
    """The report of the `init` project, built for sm_90. Tests must not change its files."""
    folder = tmp_path_factory.mktemp("built") / "demo"
    kbuild.init(folder)
    return build(folder)


@pytest.fixture(scope="session")
def torch_python(tmp_path_factory, session_cache):
    """Makes an interpreter that has the locked torch, as a GPU host's would."""
    with locked_torch(read_lock(DEFAULT_LOCK).torches[0], find_interpreter(sys.executable), ignore) as site:

        def make():
            folder = tmp_path_factory.mktemp("torch") / "env"
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            (next(folder.glob("lib/*/site-packages")) / "torch.pth").write_text(str(site.resolve()))
            return folder / "bin" / "python"

        yield make


@pytest.fixture(scope="session")
def programs(session_cache):
    def fill(folder):
        channel = Channel()
        names = ["seaweedfs", "cosign", "actionlint", "shellcheck"]
        channel.install(channel.solve(names, platform.machine()), folder, str(folder), "", ignore)

    with cache.filled("environments", "test-programs-2", fill, ignore) as folder:
        yield folder / "bin"


@pytest.fixture
def keys(tmp_path):
    def make(name="team", kind=("EC", "-pkeyopt", "ec_paramgen_curve:P-256")):
        private, public = tmp_path / f"{name}.pem", tmp_path / f"{name}.pub"
        subprocess.run(["openssl", "genpkey", "-quiet", "-algorithm", *kind, "-out", private], check=True)
        subprocess.run(["openssl", "pkey", "-in", private, "-pubout", "-out", public], check=True)
        return private, public

    return make


@pytest.fixture
def releasable(project):
    """The `init` project, committed. Its smoke test needs no real GPU, and fails on those that FAILING names."""
    test = "def test_it():\n    assert os.environ.get('FAILING') != os.environ['FAKE_GPUS'].strip()\n"
    (project / "tests/test_scale_add.py").write_text(f"import os, pytest\n@pytest.mark.smoke\n{test}")
    commit_all(project)
    return project


_NVML = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int sm(long index) {
  const char* at = getenv("FAKE_GPUS");
  while (index--) at = strchr(at, ' ') + 1;
  return atoi(at);
}
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlSystemGetDriverVersion(char* out, int n) { snprintf(out, n, "%s", getenv("FAKE_DRIVER")); return 0; }
int nvmlDeviceGetCount_v2(unsigned* n) {
  *n = 0;
  for (const char* c = getenv("FAKE_GPUS"); *c; c++) *n += *c == ' ';
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(int index, long* handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetCudaComputeCapability(long h, int* a, int* b) { *a = sm(h - 1) / 10; *b = sm(h - 1) % 10; return 0; }
int nvmlDeviceGetName(long h, char* out, int n) { snprintf(out, n, "Fake %d", sm(h - 1)); return 0; }
int nvmlDeviceGetUUID(long h, char* out, int n) { snprintf(out, n, "GPU-%ldabc", h - 1); return 0; }
"""


@pytest.fixture(scope="session")
def fake_gpus(sandboxed, tmp_path_factory):
    """The variables under which the driver reports GPUs of these SMs. fake_cuda.c says what else can be set."""
    folder = tmp_path_factory.mktemp("nvml")
    (folder / "libnvidia-ml.so.1").write_bytes(sandboxed("cc -shared -fPIC a.c -o out", a_c=_NVML))
    driver = (ROOT / "tests/fake_cuda.c").read_text()
    (folder / "libcuda.so.1").write_bytes(sandboxed("cc -shared -fPIC a.c -o out", a_c=driver))
    return lambda *sms, driver="580.65.06": {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_GPUS": "".join(f"{sm} " for sm in sms),
        "FAKE_DRIVER": driver,
    }


@pytest.fixture
def browse(toolchain, tmp_path):
    """What a real browser without a network makes of a page."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or unavailable("chromium")
    offline = [toolchain.root / "opt/kbuild/bin/bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    return lambda page: subprocess.check_output([*offline, browser, *options, page.as_uri()], text=True, timeout=120)
