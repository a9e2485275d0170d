"""Tests of `kbuild test` and of the import guard."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jsonschema
import msgspec
import pytest

import kbuild as api
from kbuild.host.python import find_interpreter
from kbuild.model.manifest import Manifest
from kbuild.testing import fit
from releases import add_old_torch, add_package, bare_python, receipt, relabel, replace_tests, use_index, without_torch
from support import ROOT, append, build, kbuild, make_wheel, processes_with, read_zip

PREAMBLE = "import os, signal, subprocess, sys, time, pytest\npytestmark = [pytest.mark.cpu, pytest.mark.smoke]\n"
PASSING = "def test_it(): assert True"


@pytest.fixture(scope="module")
def torchless(demo, sandboxed, tmp_path_factory):
    """Most tests use this wheel, because importing torch takes several times as long as the rest of a run."""
    return without_torch(demo, sandboxed, tmp_path_factory.mktemp("torchless"))


@pytest.fixture
def bundle(tmp_path):
    def make(cell, source, *, requires=(), tests=None):
        wheel = relabel(cell, tempfile.mkdtemp(dir=tmp_path), requires=requires, tested=False)
        replace_tests(wheel, PREAMBLE + source, **(tests or {}))
        return wheel

    return make


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the cpu suite, by default under an interpreter with no packages, and checks that nothing is left behind."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    use_index(monkeypatch, tmp_path / "index")

    def run_suite(wheel, python=None, **options):
        try:
            return api.test(wheel, suite="cpu", python=python or run_suite.python, **options).receipt
        except api.CannotCheckError:
            assert not list(wheel.parent.glob("*.receipt.json"))
            raise
        finally:
            assert not list(scratch.iterdir())

    run_suite.python, run_suite.site = bare_python(tmp_path / "env")
    return run_suite


def test_on_another_machine_with_the_locked_torch(demo, tmp_path, torch_python):
    dist = Path(shutil.copytree(Path(demo["path"]).parent, tmp_path / "dist"))
    kbuild("test", dist / demo["wheel"], "--suite", "cpu", "--python", sys.executable)
    receipt = json.loads((dist / f"{demo['wheel']}.cpu.receipt.json").read_text())
    jsonschema.validate(receipt, json.loads((ROOT / "manifests/receipt.schema.json").read_text()))
    assert (receipt["wheel"]["sha256"], receipt["counts"]["passed"]) == (demo["sha256"], 2)
    assert (receipt["verdict"], receipt["qualifies"], receipt["gpu"]) == ("pass", False, None)
    assert (receipt["torch"], receipt["torch_source"]) == ("2.11.0+cu130", "locked")


def test_only_the_wheel_and_what_it_declares_can_be_imported(demo, bundle, run, torch_python, tmp_path, monkeypatch):
    python = torch_python()
    for folder in (next(python.parents[1].glob("lib/*/site-packages")), tmp_path / "path"):
        append(folder / "demo/__init__.py", "raise SystemExit('an older copy')")
        append(folder / "undeclared.py", "")
    source = """
def test_it():
    assert os.listdir() == [] and sys.flags.isolated
    with pytest.raises(ImportError):
        import undeclared
"""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"))
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    result = run(bundle(demo, source), python)
    assert (result.verdict, result.torch_source) == ("pass", "borrowed")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("assert False", "test_it failed"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed in test_it.py::test_it: Segmentation fault"),
        ("pytest.exit('', returncode=0)", "after 1 of 2 tests"),
        ("os._exit(0)", "with exit code 0, before the suite did"),
        ("sys.modules['demo'].__file__ = __file__", "not from the wheel"),
        ("import demo; open(demo.__file__, 'a').write('#')", "no longer the wheel's file"),
    ],
)
def test_failures(torchless, bundle, run, body, said):
    result = run(bundle(torchless, f"def test_fine(): assert True\ndef test_it(): {body}"))
    assert (result.verdict, result.qualifies) == ("fail", False)
    assert said in " ".join(result.problems)


def test_a_hang_is_killed_with_its_children(torchless, bundle):
    wheel = bundle(torchless, "def test_it(): subprocess.run(['sleep', '987654'])")
    report = kbuild("test", wheel, "--suite=cpu", "--timeout=6", "--json", code=1).json
    assert "hung in test_it.py::test_it" in report["receipt"]["problems"][0]
    assert not processes_with("sleep\x00987654")


@pytest.mark.parametrize("source", ["", "def test_it(): pytest.skip()", f"pytest.importorskip('absent')\n{PASSING}"])
def test_a_suite_in_which_no_test_passed_gives_no_receipt(torchless, bundle, run, source):
    with pytest.raises(api.CannotCheckError, match="no test of the cpu suite ran"):
        run(bundle(torchless, source, tests={"optional": ["absent"]}))


def test_an_unmet_requirement(demo, bundle, run, torch_python):
    first, second = run(bundle(demo, PASSING, requires=["sympy<1", "absent"]), torch_python()).problems
    assert "demo requires sympy<1, and 1." in first
    assert "demo requires absent, and it is not installed" in second


def test_a_wheel_without_torch_borrows_what_is_there_and_downloads_the_rest(torchless, bundle, run, tmp_path):
    add_old_torch(run.site)
    add_package(run.site, "present", files={"nvidia/present.py": b""})
    add_package(run.site, "outdated", "1.0", {"outdated/__init__.py": b"VERSION = 1"})
    for name, files in {"outdated": {"outdated/__init__.py": b"VERSION = 2"}, "absent": {"nvidia/new.py": b""}}.items():
        make_wheel(tmp_path / "index", files, name=name, version="2.0", tag="py3-none-any", requires=["present"])
    source = """
def test_it():
    import demo, importlib.util, nvidia.new, nvidia.present, outdated
    assert (demo.answer(), outdated.VERSION, importlib.util.find_spec("torch")) == (42, 2, None)
"""
    before = sorted(run.site.rglob("*.py"))
    result = run(bundle(torchless, source, requires=["present", "outdated>=2"], tests={"requires": ["absent"]}))
    assert (result.verdict, result.problems, result.torch) == ("pass", (), "")
    assert sorted(run.site.rglob("*.py")) == before
    with pytest.raises(api.CannotCheckError, match="nowhere cannot be installed"):
        run(bundle(torchless, PASSING, requires=["nowhere"]))


def test_optional_packages_are_linked_if_present_and_never_downloaded(torchless, bundle, run, tmp_path):
    add_old_torch(run.site)
    add_package(run.site, "arrays", requires=["base", "arrays-plugin[with-cuda]; extra == 'cuda'"])
    add_package(run.site, "arrays_plugin", requires=["runtime; extra == 'with-cuda'", "lost; extra == 'with-cuda'"])
    for name in ("base", "runtime", "old", "undeclared"):
        add_package(run.site, name)
    for name in ("lost", "absent"):
        make_wheel(tmp_path / "index", name=name, tag="py3-none-any")
    source = """
def test_it():
    from importlib.util import find_spec
    names = "torch arrays arrays_plugin base runtime lost absent old undeclared".split()
    assert list(filter(find_spec, names)) == ["torch", "arrays", "arrays_plugin", "base", "runtime"]
"""
    events = []
    optional = ["torch", "arrays[cuda]", "absent", "old>=2"]
    result = run(bundle(torchless, source, tests={"optional": optional}), notify=events.append)
    assert (result.verdict, result.problems, result.torch) == ("pass", (), "2.8.0+cu128")
    assert [event for event in events if getattr(event, "warning", False)] == []


@pytest.mark.parametrize(
    ("tag", "version", "free_threaded", "said"),
    [
        ("cp312-abi3", "3.12.1", False, None),
        ("cp312-abi3", "3.11.9", False, ">=3.12, and .* is 3.11.9"),
        ("cp312-abi3", "3.14.0", True, "is 3.14.0t"),
        ("py3-none", "3.14.0", True, None),
        ("py3-none", "3.9.2", False, ">=3.10, and .* is 3.9.2"),
    ],
)
def test_which_pythons_fit_a_wheel_without_torch(torchless, monkeypatch, tag, version, free_threaded, said):
    manifest = msgspec.json.decode(Path(torchless["manifest"]).read_text().replace("py3-none", tag), type=Manifest)
    python = msgspec.structs.replace(find_interpreter(sys.executable), version=version, free_threaded=free_threaded)
    monkeypatch.setattr(fit, "find_interpreter", lambda _: python)
    if said:
        with pytest.raises(api.CannotCheckError, match=said):
            fit.choose_python(manifest, (), False)
    else:
        assert fit.choose_python(manifest, (), False) == (python, None)


def test_gpus(torchless, bundle, fake_gpus):
    wheel = bundle(torchless, "def test_it(): assert os.environ['CUDA_VISIBLE_DEVICES'] == 'GPU-1abc'")
    for gpus, said in (
        (fake_gpus(), "no GPU"),
        (fake_gpus(80), "Fake 80 (sm_80)"),
        (fake_gpus(90, driver="535.1"), "driver 580"),
    ):
        assert said in kbuild("test", wheel, "--json", env=gpus, code=3).json["error"]["message"]
    assert not list(wheel.parent.glob("*.receipt.json"))
    result = kbuild("test", wheel, "--json", env=fake_gpus(80, 90)).json["receipt"]
    assert result["qualifies"]
    assert result["gpu"] == {"name": "Fake 90", "capability": "9.0", "driver": "580.65.06"}


@pytest.mark.parametrize("suffix", ["", ".tests.tar.gz"])
def test_files_that_the_manifest_did_not_hash(torchless, bundle, run, suffix):
    wheel = bundle(torchless, PASSING)
    append(Path(f"{wheel}{suffix}"), "x")
    with pytest.raises(api.FailedError, match="not the file that the manifest describes"):
        run(wheel)
    Path(f"{wheel}.manifest.json").unlink()
    with pytest.raises(api.UsageError, match="copy the wheel together"):
        run(wheel)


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
    env = fake_gpus(*sms)
    if visible is not None:
        env |= {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    output = guard(env, torch="2.14.0a0+git1", cuda="13.2")
    assert (output == "") == (said == "")
    assert [word for word in said.split(".*") if word not in output] == []


# This driver numbers the Hopper first, as CUDA does and NVML does not. It notes which process initialised it.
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
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"
    guard(env)
    assert not (tmp_path / "initialised").exists()
    assert guard(env | {"CUDA_VISIBLE_DEVICES": "0"}) == ""
    assert int((tmp_path / "initialised").read_text()) != os.getpid()
    assert "ImportError" in guard(env | {"CUDA_VISIBLE_DEVICES": "1"})


def test_downloads_for_the_tests_leave_the_shared_torch_alone(demo, bundle, torch_python, run, tmp_path):
    make_wheel(tmp_path / "index", {"nvidia/extra.py": b""}, name="extra", tag="py3-none-any", requires=["sympy"])
    make_wheel(tmp_path / "index", name="older", tag="py3-none-any", requires=["sympy<1"])
    make_wheel(tmp_path / "index", name="sympy", version="0.1", tag="py3-none-any")
    python = torch_python()
    shared = Path(next(python.parents[1].glob("lib/*/site-packages/torch.pth")).read_text())
    source = "def test_it(): import nvidia.extra, sympy; assert sympy.__version__ > '1'"
    result = run(bundle(demo, source, tests={"requires": ["extra"]}), python, fresh_torch=True)
    assert (result.verdict, result.torch_source) == ("pass", "locked")
    assert not (shared / "nvidia/extra.py").exists()

    with pytest.raises(api.CannotCheckError, match="older cannot be installed"):
        run(bundle(demo, source, tests={"requires": ["older"]}), python, fresh_torch=True)
    assert (shared / "sympy/core").exists()


def test_a_build_removes_the_receipts_of_the_wheel_that_it_replaces(demo, project):
    receipt(Path(build(project)["path"]), "9.0")
    build(project)
    assert len(list(project.glob("dist/*.receipt.json"))) == 1
    append(project / "python/demo/__init__.py", "# edited")
    build(project)
    assert not list(project.glob("dist/*.receipt.json"))
