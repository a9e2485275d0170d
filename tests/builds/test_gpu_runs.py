"""What a run on a GPU proves: that CUDA works, which kernels ran, and how fast they are beside an older wheel's."""

import json
import re
import tempfile
from pathlib import Path

import jsonschema
import pytest

import kbuild as api
from kbuild.host.gpus import host_gpus
from releases import add_package, bare_python, receipt, relabel, replace_tests, use_index, without_torch
from support import ROOT, kbuild

NAMES = ("direct", "child", "forked", "pooled", "unused")
KERNELS = "".join(f'extern "C" __global__ void {name}() {{}}\n' for name in NAMES)
PREAMBLE = """
import ctypes, multiprocessing, os, subprocess, sys, pytest
pytestmark = pytest.mark.smoke
def launch(name): ctypes.CDLL("libcuda.so.1").cuLaunchKernel(name.encode())
"""
LAUNCHES_ONE = "def test_it(): launch('direct')"


@pytest.fixture(scope="module")
def cell(demo, sandboxed, tmp_path_factory):
    return without_torch(demo, sandboxed, tmp_path_factory.mktemp("cell"), KERNELS)


@pytest.fixture
def bundle(cell, tmp_path):
    def make(source, version="0.1.0", files=None, **settings):
        wheel = relabel(cell, tempfile.mkdtemp(dir=tmp_path), version, files=files, tested=False)
        replace_tests(wheel, PREAMBLE + source, **settings)
        return wheel

    return make


@pytest.fixture
def run(tmp_path, sandboxed, fake_gpus, monkeypatch):
    """Runs kbuild on an H100, under an interpreter that has CUPTI unless that is turned off."""
    use_index(monkeypatch, tmp_path / "index")
    python, site = bare_python(tmp_path / "env")
    library = sandboxed("cc -shared -fPIC -DCUPTI a.c -ldl -o out", a_c=(ROOT / "tests/fake_cuda.c").read_text())

    def run_kbuild(command, *args, cupti=True, code=0, **variables):
        if cupti:
            add_package(site, "cupti", files={"nvidia/cu13/lib/libcupti.so.13": library})
        env = fake_gpus(90) | {"CUDA_HOME": tmp_path} | variables
        return kbuild(command, "--python", python, *args, env=env, code=code)

    return run_kbuild


def receipts_of(wheel):
    return [json.loads(path.read_text()) for path in sorted(wheel.parent.glob("*.receipt.json"))]


def test_kernels_are_followed_into_other_processes_under_any_tmpdir(bundle, run, tmp_path):
    source = """
def test_a_forked_process():
    process = multiprocessing.get_context("fork").Process(target=launch, args=["forked"])
    process.start()
    process.join()
def test_a_pool_that_kills_its_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(launch, ["pooled"])
def test_here_and_in_a_child():
    launch("direct"), launch("another_packages_kernel")
    code = "import ctypes; ctypes.CDLL('libcuda.so.1').cuLaunchKernel(b'child')"
    only_the_driver = {"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]}
    subprocess.run([sys.executable, "-I", "-c", code], env=only_the_driver, check=True)
"""
    wheel = bundle(source)
    scratch = tmp_path / "job #1 [gpu] $HOME 100%"
    scratch.mkdir()
    said = run("test", wheel, TMPDIR=scratch).stdout
    assert "4 of 5 kernels ran" in said
    assert "1 did not run in demo/_C.so: unused" in said
    (receipt,) = receipts_of(wheel)
    jsonschema.validate(receipt, json.loads((ROOT / "manifests/receipt.schema.json").read_text()))
    assert (receipt["qualifies"], receipt["coverage"]["missed"]) == (True, {"demo/_C.so": ["unused"]})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"FAKE_CUDA": "broken"}, "the driver lists Fake 90, but CUDA does not work: cuInit gave CUDA_ERROR_SYSTEM"),
        ({}, "the smoke suite passed, but none of the wheel's 5 kernels ran"),
        ({"FAKE_CUDA": "idle", "cupti": False}, "never used the GPU. Launches could not be observed: CUPTI was not"),
    ],
)
def test_a_pass_with_no_work_on_the_gpu_gives_no_receipt(bundle, run, options, said):
    wheel = bundle("def test_gpu(): pytest.skip('no CUDA')\ndef test_other(): launch('another_packages_kernel')")
    assert said in run("test", wheel, code=3, **options).stderr
    assert receipts_of(wheel) == []


def test_a_receipt_says_when_launches_were_not_observed(bundle, run):
    receipt = run("test", bundle(LAUNCHES_ONE, observe_kernels=False), "--json").json["receipt"]
    assert (receipt["qualifies"], receipt["coverage"]["total"]) == (True, None)
    assert "observe_kernels = false" in receipt["coverage"]["not_observed"]


def test_a_pass_on_another_torch_says_that_the_failure_stands(bundle, run):
    wheel = bundle(LAUNCHES_ONE)
    receipt(wheel, "9.0", verdict="fail", qualifies=False, torch="2.10.0")
    assert re.search("still held back, because it failed its smoke suite on .*torch 2.10.0", run("test", wheel).stderr)
    assert sorted(kept["verdict"] for kept in receipts_of(wheel)) == ["fail", "pass"]


def test_a_run_below_the_recipes_share_does_not_qualify(bundle, run, tmp_path):
    wheel = bundle(LAUNCHES_ONE, kernel_coverage=21)
    assert "demands that 21% of the kernels run, and 1 of 5 kernels ran" in run("test", wheel, code=3).stderr
    assert [(receipt["verdict"], receipt["qualifies"]) for receipt in receipts_of(wheel)] == [("pass", False)]
    with pytest.raises(api.FailedError, match="no passing receipt"):
        api.publish(wheel, store=tmp_path / "store")


# This clock moves only by what the wheel says that a call costs, so the test does not depend on this machine's speed.
BENCHMARKS = """
import demo, itertools
from pathlib import Path
ticks = itertools.count()
def clock(): return next(ticks) * float(Path(demo.__path__[0], "cost").read_text())
@pytest.mark.benchmark(timer=clock)
def test_speed(benchmark): benchmark.pedantic(demo.answer, rounds=3)
def test_new_operator(benchmark):
    from demo import added
    benchmark.pedantic(demo.answer, rounds=3)
"""


def test_a_wheel_is_timed_against_its_predecessor_in_a_channel(bundle, run, tmp_path):
    old = bundle("", "0.1.0", {"demo/cost": b"0.0010"})
    api.publish(old, store=tmp_path / "store", untested="no GPU")
    settings = {"path": "test_it.py", "turns": 3}
    new = bundle(BENCHMARKS, "0.2.0", {"demo/cost": b"0.0011", "demo/added.py": b""}, benchmarks=settings)
    report = run("benchmark", new, "--against=stable", "--store", tmp_path / "store", "--json", code=1).json
    result = json.loads(Path(report["result_path"]).read_text())
    jsonschema.validate(result, json.loads((ROOT / "manifests/benchmark.schema.json").read_text()))
    (timing,) = result["timings"]
    assert (timing["name"], timing["verdict"], timing["slowdown"]) == ("test_it.py::test_speed", "slower", 10)
    assert (result["old"]["file"], result["not_compared"]) == (old.name, ["test_it.py::test_new_operator"])

    broken = bundle(BENCHMARKS, "0.3.0", {"demo/cost": b"0.0010"}, benchmarks=settings)
    assert (
        "failed its benchmarks: test_it.py::test_new_operator"
        in run("benchmark", broken, "--against", new, "--for-release", code=1).stderr
    )
    for store, said in (("store", "stable offers no earlier demo"), ("none", "there is no kbuild store")):
        first = ["benchmark", old, "--against=stable", "--store", tmp_path / store]
        assert said in run(*first, code=3).stderr
        assert said in run(*first, "--for-release").stderr


@pytest.mark.gpu
def test_real_launches_are_observed(demo, tmp_path):
    if (9, 0) not in (gpu.capability for gpu in host_gpus().visible):
        pytest.skip("needs a Hopper GPU")
    source = """
import demo, pytest, torch
pytestmark = pytest.mark.smoke
def test_it():
    x = torch.ones(8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        demo.scale_add(x, x)
"""
    wheel = relabel(demo, tmp_path, tested=False)
    replace_tests(wheel, source)
    with pytest.raises(api.CannotCheckError, match="none of the wheel's 1 kernels ran"):
        api.test(wheel)
    replace_tests(wheel, f"{source}    graph.replay()\n")
    assert api.test(wheel).receipt.coverage.summary == "1 of 1 kernels ran"
    forking = """
import demo, multiprocessing, pytest, torch
def work(): return demo.scale_add(*torch.ones(2, 8, device="cuda")).sum().item()
@pytest.mark.smoke
def test_it():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(work) == 16
"""
    replace_tests(wheel, forking)
    assert api.test(wheel, timeout=120).receipt.coverage.ran == 1


def test_a_folder_is_tested_wheel_by_wheel(bundle, run, tmp_path):
    good, bad = bundle(LAUNCHES_ONE), bundle("def test_it(): assert False", "0.2.0")
    report = run("test", bad.parent, good, "--json", code=1).json
    assert [test["receipt"]["verdict"] for test in report["tests"]] == ["fail", "pass"]
    assert [receipt["qualifies"] for receipt in receipts_of(good)] == [True]


def test_a_partial_run_leaves_no_receipt(bundle, run):
    wheel = bundle(f"{LAUNCHES_ONE}\ndef test_broken(): assert False")
    assert "1 passed, 0 failed" in run("test", wheel, "--", "-k", "not broken").stdout
    assert receipts_of(wheel) == []


def test_listing_the_tests_is_neither_a_pass_nor_a_failure(bundle, run):
    wheel = bundle(LAUNCHES_ONE)
    said = run("test", wheel, "--", "--collect-only", code=3).stderr
    assert "<Function test_it>" in said
    assert "leave out --collect-only" in said


# The real compute-sanitizer needs a GPU. It wrote this on an H200.
BAD_WRITE = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at <unnamed>::scale_add_kernel(float *, long)+0x240 in /proc/self/cwd/kernels/scale_add.cu:11
=========     by thread (1,0,0) in block (0,0,0)
=========     Access to 0x48ea000204 is out of bounds
========= ERROR SUMMARY: 1 error
"""
SANITIZER = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --log-file=* ]] && printf %s "$REPORT" >"${1#*=}"; shift; done
exec "$@"
"""


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    program = tmp_path / "sanitizer/compute-sanitizer"
    program.parent.mkdir()
    program.write_text(SANITIZER)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")


@pytest.mark.parametrize(
    ("report", "code", "said", "verdicts"),
    [
        (BAD_WRITE, 1, "scale_add_kernel at kernels/scale_add.cu:11", {"fail"}),
        ("========= COMPUTE-SANITIZER", 3, "did not check the whole run", set()),
    ],
)
def test_passing_tests_are_not_enough_under_a_sanitizer(bundle, run, sanitizer, report, code, said, verdicts):
    wheel = bundle(LAUNCHES_ONE)
    assert said in run("test", wheel, "--sanitize", "memcheck", code=code, REPORT=report).stderr
    assert {receipt["verdict"] for receipt in receipts_of(wheel)} == verdicts


def test_a_recipe_can_require_a_sanitizer(bundle, run, sanitizer, tmp_path):
    wheel = bundle(LAUNCHES_ONE, sanitize=["memcheck"])
    run("test", wheel)
    publish = ("publish", wheel, "--store", tmp_path / "store")
    assert "the recipe also requires --sanitize memcheck" in kbuild(*publish, code=1).stderr
    run("test", wheel, "--for-release", REPORT="========= ERROR SUMMARY: 0 errors")
    kbuild(*publish)
