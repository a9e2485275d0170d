"""`kbuild test`, and the import guard."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from support import ROOT, append, build, kbuild, make_wheel, processes_with, read_zip, replace

PREAMBLE = "import os, signal, subprocess, sys, time, pytest\npytestmark = [pytest.mark.cpu, pytest.mark.smoke]\n"


@pytest.fixture
def tested(demo, project, torch_python, tmp_path):
    """Tests the init project with another test file. The wheel itself comes from the cache."""
    python = torch_python()
    (tmp_path / "tmp").mkdir()

    def run(source, *args, env=None, suite="cpu", code=0):
        (project / "tests/test_scale_add.py").write_text(PREAMBLE + source)
        wheel = build(project)["path"]
        env = {"TMPDIR": tmp_path / "tmp", **(env or {})}
        result = kbuild(
            "test", wheel, "--suite", suite, "--python", python, "--json", *args, env=env, cwd=project, code=code
        )
        assert not list((tmp_path / "tmp").iterdir())
        if code == 3:
            assert not list(project.glob(f"dist/*.{suite}*.receipt.json"))
        return result.json.get("receipt") or result.json["error"]

    run.python = python
    return run


def test_on_another_machine_with_the_locked_torch(demo, tmp_path, torch_python):
    dist = Path(shutil.copytree(Path(demo["path"]).parent, tmp_path / "dist"))
    kbuild("test", dist / demo["wheel"], "--suite", "cpu", "--python", sys.executable)
    receipt = json.loads((dist / f"{demo['wheel']}.cpu.receipt.json").read_text())
    jsonschema.validate(receipt, json.loads((ROOT / "manifests/receipt.schema.json").read_text()))
    assert (receipt["wheel"]["sha256"], receipt["counts"]["passed"]) == (demo["sha256"], 2)
    assert (receipt["verdict"], receipt["qualifies"], receipt["gpu"]) == ("pass", False, None)
    assert (receipt["torch"], receipt["torch_source"]) == ("2.11.0+cu130", "locked")


def test_only_the_wheel_and_what_it_declares_can_be_imported(tested, project, tmp_path):
    site = next(tested.python.parents[1].glob("lib/*/site-packages"))
    for folder in (site, tmp_path / "path"):
        append(folder / "demo/__init__.py", "raise SystemExit('an older copy')")
        append(folder / "undeclared.py", "")
    source = """
def test_it():
    assert os.listdir() == [] and sys.flags.isolated
    with pytest.raises(ImportError):
        import undeclared
"""
    env = {"PYTHONPATH": f"{tmp_path}/path:{project}/python", "PYTEST_ADDOPTS": "--collect-only"}
    assert tested(source, env=env)["torch_source"] == "borrowed"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("assert False", "test_it failed"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed in test_scale_add.py::test_it: Segmentation fault"),
        ("pytest.exit('', returncode=0)", "after 1 of 2 tests"),
        ("os._exit(0)", "with exit code 0, before the suite did"),
        ("sys.modules['demo'].__file__ = __file__", "not from the wheel"),
        ("import demo; open(demo.__file__, 'a').write('#')", "no longer the wheel's file"),
    ],
)
def test_failures(tested, body, said):
    receipt = tested(f"def test_fine(): assert True\ndef test_it(): {body}", code=1)
    assert (receipt["verdict"], receipt["qualifies"]) == ("fail", False)
    assert said in " ".join(receipt["problems"])


def test_a_hang_is_killed_with_its_children(tested):
    receipt = tested("def test_it(): subprocess.run(['sleep', '987654'])", "--timeout", 15, code=1)
    assert "hung in test_scale_add.py::test_it" in receipt["problems"][0]
    assert not processes_with("sleep\x00987654")


@pytest.mark.parametrize("source", ["", "def test_it(): pytest.skip()"])
def test_no_test_ran(tested, source):
    assert "no test of the cpu suite ran" in tested(source, code=3)["message"]


def test_an_unmet_requirement(tested, project):
    append(project / "pyproject.toml", 'dependencies = ["sympy<1", "absent"]')
    first, second = tested("def test_it(): assert True", code=1)["problems"]
    assert "demo requires sympy<1, and 1." in first
    assert "demo requires absent, and it is not installed" in second


def test_gpus(tested, fake_gpus):
    source = "def test_it(): assert os.environ['CUDA_VISIBLE_DEVICES'] == 'GPU-1abc'"
    for gpus, said in (
        (fake_gpus(), "no GPU"),
        (fake_gpus(80), "Fake 80 (sm_80)"),
        (fake_gpus(90, driver="535.1"), "driver 580"),
    ):
        assert said in tested(source, suite="smoke", env=gpus, code=3)["message"]
    receipt = tested(source, suite="smoke", env=fake_gpus(80, 90))
    assert (receipt["qualifies"], receipt["gpu"]) == (
        True,
        {"name": "Fake 90", "capability": "9.0", "driver": "580.65.06"},
    )


@pytest.mark.parametrize("suffix", ["", ".tests.tar.gz"])
def test_files_that_the_manifest_did_not_hash(demo, tmp_path, suffix):
    wheel = Path(shutil.copytree(Path(demo["path"]).parent, tmp_path / "dist"), demo["wheel"])
    append(Path(f"{wheel}{suffix}"), "x")
    assert "not the file that the manifest describes" in kbuild("test", wheel, "--suite", "cpu", code=1).stderr
    Path(f"{wheel}.manifest.json").unlink()
    assert "copy the wheel together" in kbuild("test", wheel, code=2).stderr


@pytest.fixture
def guard(demo, tmp_path):
    """Imports the wheel's guard beside a torch that only describes itself."""
    (tmp_path / "guard.py").write_bytes(read_zip(demo["path"])["demo/_kbuild_guard.py"])

    def run(env, torch="2.11.0+cu130", cuda="13.0", cxx11=True):
        described = (
            f"__version__ = {torch!r}\nclass version: cuda = {cuda!r}\ncompiled_with_cxx11_abi = lambda: {cxx11}"
        )
        (tmp_path / "torch.py").write_text(described)
        done = subprocess.run(
            [sys.executable, "-B", "-S", "guard.py"], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert (done.returncode != 0) == ("ImportError: demo-" in done.stderr), done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ({"torch": "2.9.1+cu130"}, ["built for: torch>=2.10", "found:     torch 2.9.1+cu130", "labelled torch2.9.1"]),
        ({"torch": "2.11.0+cu128", "cuda": "12.8"}, ["built for: CUDA 13.0", "CUDA 12.8", "labelled cu128"]),
        ({"torch": "2.13.0+cpu", "cuda": None}, ["no CUDA", "install torch>=2.10 for CUDA 13.0"]),
        ({"cxx11": False}, ["_GLIBCXX_USE_CXX11_ABI=1", "_GLIBCXX_USE_CXX11_ABI=0"]),
    ],
)
def test_guard_against_another_torch(guard, fake_gpus, torch, words):
    said = guard(fake_gpus(90), **torch)
    assert [word for word in ["ImportError", *words] if word not in said] == []
    assert guard(fake_gpus(90) | {"KBUILD_SKIP_GUARD": "1"}, **torch) == ""


@pytest.mark.parametrize(
    ("sms", "visible", "said"),
    [
        ((), None, ""),
        ((90, 90), None, ""),
        ((86,), None, "ImportError.*Fake 86 (sm_86).*labelled sm80"),
        ((75,), None, "ImportError.*a family for this GPU"),
        ((80, 90), None, "RuntimeWarning.*1 of the 2 visible.*--sm all"),
        ((80, 90), "1", ""),
        ((80, 90), "GPU-1", ""),
        ((80, 90), "0", "ImportError"),
        ((80, 90), "1,9,0", ""),
        ((80,), "", ""),
        ((80,), "-1", ""),
    ],
)
def test_guard_against_the_visible_gpus(guard, fake_gpus, sms, visible, said):
    env = fake_gpus(*sms) | (
        {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    )
    output = guard(env, torch="2.14.0a0+git1", cuda="13.2")
    assert (output == "") == (said == "")
    assert [word for word in said.split(".*") if word not in output] == []


# Numbers the Hopper first, as CUDA does and NVML does not. It notes which process initialised it.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit() { FILE* f = fopen("initialised", "w"); fprintf(f, "%d", getppid()); return fclose(f); }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGetName() { return 0; }
int cuDeviceGetUuid() { return 0; }
int cuDeviceComputeCapability(int* a, int* b) { *a = 9 - atoi(getenv("CUDA_VISIBLE_DEVICES")); *b = 0; return 0; }
"""


def test_guard_asks_another_process_for_cudas_order(guard, fake_gpus, sandboxed, tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(sandboxed("cc -shared -fPIC a.c -o out", a_c=DRIVER))
    env = fake_gpus(80, 90)
    env["LD_LIBRARY_PATH"] += f":{tmp_path}"
    guard(env)
    assert not (tmp_path / "initialised").exists()
    assert guard(env | {"CUDA_VISIBLE_DEVICES": "0"}) == ""
    assert int((tmp_path / "initialised").read_text()) != os.getpid()
    assert "ImportError" in guard(env | {"CUDA_VISIBLE_DEVICES": "1"})


def test_downloads_for_the_tests_leave_the_shared_torch_alone(tested, project, tmp_path):
    make_wheel(tmp_path / "index", {"nvidia/extra.py": b""}, name="extra", tag="py3-none-any", requires=["sympy"])
    make_wheel(tmp_path / "index", name="older", tag="py3-none-any", requires=["sympy<1"])
    make_wheel(tmp_path / "index", name="sympy", version="0.1", tag="py3-none-any")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "index"}
    shared = Path(next(tested.python.parents[1].glob("lib/*/site-packages/torch.pth")).read_text())
    append(project / "kbuild.toml", "[tests]\nrequires = ['extra']")
    source = "def test_it(): import nvidia.extra, sympy; assert sympy.__version__ > '1'"
    assert tested(source, "--fresh-torch", env=env)["torch_source"] == "locked"
    assert not (shared / "nvidia/extra.py").exists()

    replace(project / "kbuild.toml", "extra", "older")
    next(project.glob("dist/*.receipt.json")).unlink()
    assert "older cannot be installed" in tested(source, "--fresh-torch", env=env, code=3)["message"]
    assert (shared / "sympy/core").exists()


def test_a_receipt_goes_with_the_bytes_that_it_speaks_for(tested, project):
    tested("def test_it(): assert True")
    build(project)
    assert len(list(project.glob("dist/*.receipt.json"))) == 1
    append(project / "python/demo/__init__.py", "# edited")
    build(project)
    assert not list(project.glob("dist/*.receipt.json"))
