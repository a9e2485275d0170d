"""Projects with a build of their own, which kbuild must not need to change."""

import json
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

from kbuild.inputs.rootfs import installed_toolchain
from kbuild.model.events import ignore
from kbuild.recipe.lockfile import read_lock
from kbuild.runners.host import find_nvcc
from support import (
    PROJECTS,
    append,
    build,
    compiled,
    kbuild,
    manifest_of,
    read_zip,
    replace,
    serving,
    sha256,
    unavailable,
)

pytestmark = [pytest.mark.toolchain, pytest.mark.torch, pytest.mark.network]


def adopt(name, folder):
    shutil.copytree(PROJECTS / name, folder)
    kbuild("init", folder, "--torch=2.11.0")
    return folder


def files_of(folder):
    return {str(path.relative_to(folder)): sha256(path) for path in folder.rglob("*") if path.is_file()}


def member(cell, suffix):
    (data,) = (data for name, data in read_zip(cell["path"]).items() if name.endswith(suffix))
    return data.decode()


@pytest.fixture(scope="module")
def hardcoded(tmp_path_factory):
    project = adopt("hardcoded", tmp_path_factory.mktemp("adopted") / "hard coded")
    result = kbuild("build", "--sm", "80", "--sm", "90", "--json", cwd=project)
    return project, {cell["sm"]: cell for cell in result.json["cells"]}, result.stderr


@pytest.fixture
def copy(hardcoded, tmp_path):
    return shutil.copytree(hardcoded[0], tmp_path / "copy", ignore=shutil.ignore_patterns(".kbuild", "dist"))


@pytest.fixture(scope="module")
def python(hardcoded):
    """The locked Python 3.12, for the wheels that need exactly it."""
    with installed_toolchain(read_lock(hardcoded[0] / "kbuild.lock").toolchains[0], ignore) as toolchain:
        yield toolchain.root / "opt/kbuild/bin/python"


@pytest.fixture
def plain(hardcoded, tmp_path):
    """Makes a project that does not import torch, which saves the time of that."""

    def make(setup, recipe=""):
        project = tmp_path / "plain"
        append(project / "setup.py", setup)
        shutil.copy(hardcoded[0] / "kbuild.lock", project)
        append(project / "kbuild.toml", f'[build]\nbackend = "pep517"\nabi = "classic"\n{recipe}')
        return project

    return make


def by_hand(*commands):
    """A setup.py that runs these, and ships the libraries in its package."""
    return (
        "import os, subprocess, setuptools\nos.makedirs('plain', exist_ok=True)\n"
        "open('plain/__init__.py', 'a').close()\n"
        + "".join(f"subprocess.run({command!r}, shell=True, check=True)\n" for command in commands)
        + "setuptools.setup(name='plain', version='1', packages=['plain'], package_data={'': ['*.so*']})"
    )


KERNEL = "__global__ void fill(int* x) { *x = 1; }"
NVCC = "/usr/local/cuda/bin/nvcc -Xcompiler -fPIC"


def test_the_sms_asked_for_replace_the_projects_own(hardcoded):
    _, cells, said = hardcoded
    assert manifest_of(cells["80"])["gpu"] == {"sass": ["80", "89"], "ptx": []}
    assert manifest_of(cells["90"])["gpu"] == {"sass": ["90a"], "ptx": []}
    assert "built on compute capability 8.0" in member(cells["80"], "METADATA")
    assert "built on compute capability 9.0" in member(cells["90"], "METADATA")
    assert "-march=native" in said


def test_the_wheel_is_finished(hardcoded):
    project, cells, _ = hardcoded
    cell = cells["90"]
    assert cell["wheel"] == "hard_coded-1.2.0+cu130.torch2.11.0.sm90-cp312-cp312-manylinux_2_28_x86_64.whl"
    assert kbuild("plan", "--sm", "90", "--json", cwd=project).json["cells"][0]["wheel"] == cell["wheel"]
    lines = member(cell, "METADATA").splitlines()
    assert "Version: 1.2.0+cu130.torch2.11.0.sm90" in lines
    assert [line for line in lines if line.startswith("Requires-Dist")] == ["Requires-Dist: torch==2.11.0"]
    assert member(cell, "__init__.py").startswith("from . import _kbuild_guard\n")
    (library,) = manifest_of(cell)["libraries"]
    assert library["search_paths"] == ["$ORIGIN/../torch/lib"]
    assert b"tmpxft" not in read_zip(cell["path"])[library["member"]]
    kbuild("verify", "--strict", cell["path"])


def test_the_project_is_left_as_it_was(hardcoded):
    now = {name: value for name, value in files_of(hardcoded[0]).items() if not name.startswith((".kbuild", "dist"))}
    before = files_of(PROJECTS / "hardcoded")
    assert now.keys() - before.keys() == {"kbuild.toml", "kbuild.lock"}
    assert before.items() <= now.items()


def test_families_share_their_host_files(hardcoded):
    both = compiled(hardcoded[1]["80"]) + compiled(hardcoded[1]["90"])
    assert sorted(both) == ["csrc/ops.cpp", "csrc/triple.cu", "csrc/triple.cu"]


def test_the_same_bytes_with_no_cache_at_another_path(hardcoded, copy):
    report = kbuild("reproduce", hardcoded[1]["90"]["path"], "--jobs", "1", "--json", cwd=copy).json
    assert report["identical"]
    assert compiled(report["build"]) == ["csrc/ops.cpp", "csrc/triple.cu"]


def test_an_edit_compiles_only_what_depends_on_it(copy):
    assert build(copy, "--locked")["status"] == "cached"
    append(copy / "hardcoded/__init__.py", "EDITED = True")
    cell = build(copy)
    assert (compiled(cell), len(cell["files"])) == ([], 2)
    assert "EDITED" in member(cell, "__init__.py")
    replace(copy / "csrc/triple.cu", "3 *", "4 *")
    assert compiled(build(copy)) == ["csrc/triple.cu"]


def test_a_source_that_is_left_out_of_the_link_is_refused(copy):
    append(copy / "csrc/other.cu", KERNEL)  # The wheel still has GPU code, so only the symbol shows the fault.
    (copy / "csrc/triple.cu").unlink()
    (found,) = build(copy, code=1)["findings"]
    assert (found["code"], "triple" in found["items"][0]) == ("undefined-symbol", True)
    assert not list(copy.glob("dist/*.whl"))


def test_it_passes_its_own_tests(hardcoded, python, tmp_path):
    dist = shutil.copytree(hardcoded[0] / "dist", tmp_path / "dist")
    report = kbuild("test", dist / hardcoded[1]["90"]["wheel"], "--suite=cpu", "--python", python, "--json").json
    assert report["receipt"]["counts"]["passed"] == 1


def test_scikit_build_core_with_find_package_torch(tmp_path, python):
    project = adopt("squares", tmp_path / "squares")
    cell = build(project, sm=100)
    assert manifest_of(cell)["gpu"] == {"sass": ["100f", "120f"], "ptx": []}
    assert kbuild("test", cell["path"], "--suite=cpu", "--python", python, "--json").json["receipt"]["counts"]["passed"]
    append(project / "src/squares/__init__.py", "EDITED = True")
    assert compiled(build(project, sm=100)) == []


def test_no_gpu_code_is_a_failure_that_names_the_switch(plain):
    project = plain(by_hand("cc -shared a.c -o plain/a.so") + "\nos.getenv('PLAIN_WITH_CUDA')")
    append(project / "a.c", "int a;")
    error = build(project, code=1)["error"]
    assert "built with no GPU code" in error["message"]
    assert "PLAIN_WITH_CUDA" in error["fix"]
    assert not list(project.glob("dist/*.whl"))


def test_a_switch_reaches_the_build_and_counts_as_an_input(plain):
    project = plain(by_hand(f"{NVCC} -DVALUE=$VALUE -c a.cu -o a.o", "c++ -shared a.o -lcudart -o plain/a.so"))
    append(project / "a.cu", "__global__ void fill(int* x) { *x = VALUE; }")
    one, two = (build(project, "--env", f"VALUE={value}") for value in (1, 2))
    assert one["sha256"] != two["sha256"]
    assert manifest_of(two)["recipe"]["build"]["env"] == {"VALUE": "2"}


def test_a_download_fails_with_the_keys_that_mend_it(plain, tmp_path):
    with serving(tmp_path) as (url, asked):
        error = build(plain(f"import urllib.request\nurllib.request.urlopen('{url}')"), code=1)["error"]
    assert not asked
    assert "tries to download" in error["message"]
    assert all(key in error["fix"] for key in ("build.requires", "build.headers", "build.env"))


def test_a_missing_requirement_is_named_and_the_key_mends_it(plain):
    project = plain("import yaml\n" + by_hand(f"{NVCC} -shared -cudart shared a.cu -o plain/a.so"))
    append(project / "a.cu", KERNEL)
    error = build(project, code=1)["error"]
    assert "yaml" in error["message"]
    assert 'build.requires: requires = ["pyyaml"]' in error["fix"]
    append(project / "kbuild.toml", 'requires = ["pyyaml"]')
    assert "does not cover" in kbuild("build", "--locked", cwd=project, code=2).stderr
    (locked,) = (
        each
        for each in manifest_of(build(project))["toolchain"]["lock"]["requirements"]["packages"]
        if each["name"] == "pyyaml"
    )
    assert len(locked["wheels"][0]["sha256"]) == 64
    assert "://" not in (project / "kbuild.lock").read_text()


def test_outside_libraries_are_bundled_and_cudas_are_not(plain, python, tmp_path):
    project = plain(
        by_hand(
            f"{NVCC} -c a.cu -o a.o",
            "mkdir -p side && cc -shared -fPIC side.c -o side/libside.so",
            "cc -shared -fPIC near.c -o plain/libnear.so",
            "c++ -shared -fPIC a.o b.cpp -Lside -Lplain -lside -lnear -lbz2 -lcublas -lcudart"
            " -Wl,-rpath,$PWD/side:$PWD/plain -o plain/a.so",
        )
    )
    append(project / "a.cu", KERNEL)
    append(project / "side.c", "int side() { return 40; }")
    append(project / "near.c", "int near() { return 2; }")
    append(
        project / "b.cpp",
        '#include <bzlib.h>\n#include <cublas_v2.h>\nextern "C" { int side(); int near();\n'
        "int answer() { return BZ2_bzlibVersion() ? side() + near() : cublasCreate(nullptr); } }",
    )
    cell = build(project)
    bundled = sorted(name.split("/")[1].split("-")[0] for name in read_zip(cell["path"]) if ".libs/" in name)
    assert bundled == ["libbz2", "libside"]
    assert build(project, "--no-cache")["sha256"] == cell["sha256"]
    append(
        project / "tests/test_it.py",
        "import ctypes, plain, pytest\n@pytest.mark.cpu\n"
        "def test_it(): assert ctypes.CDLL(plain.__path__[0] + '/a.so').answer() == 42",
    )
    kbuild("test", build(project)["path"], "--suite=cpu", "--python", python)

    append(project / "kbuild.toml", '[wheel]\nexternal = ["libbz2.so*"]')
    (found,) = build(project, code=1)["findings"]
    assert (found["code"], found["items"]) == ("undeclared-library", ["libbz2.so.1.0"])


def test_a_source_for_hopper_alone(plain):
    commands = [f"{NVCC} -arch=sm_90a -c {name}.cu -o {name}.o" for name in ("a", "hopper")]
    project = plain(by_hand(*commands, "c++ -shared a.o hopper.o -lcudart -o plain/a.so"))
    append(project / "a.cu", KERNEL)
    append(project / "hopper.cu", '__global__ void wait() { asm volatile("wgmma.fence.sync.aligned;"); }')
    assert '"hopper.cu" = ["90a"]' in build(project, sm=80, code=1)["error"]["fix"]
    append(project / "kbuild.toml", 'source_sm = { "hopper.cu" = ["90a"] }')
    assert manifest_of(build(project, sm=80))["gpu"]["sass"] == ["80", "89"]
    cell = build(project, sm="all")
    assert kbuild("verify", "--strict", "--json", cell["path"]).json["wheels"][0]["declared_gaps"] == {
        "hopper.cu": ["90a"]
    }


def test_what_else_a_build_may_ask_of_its_machine(plain):
    script = (
        "import glob, os, subprocess; os.chdir('/kbuild/src');"
        "print(subprocess.getoutput('nvidia-smi --query-gpu=compute_cap --format=csv,noheader').split(),"
        "glob.glob('*.txt'), os.environ['TORCH_CUDA_ARCH_LIST'])"
    )
    project = plain("")
    for name in "qbzkae":
        append(project / f"{name}.txt", "")
    said = kbuild("shell", "--sm", "80", "--", "python", "-c", script, cwd=project).stdout
    assert said == f"{['8.0', '8.9']} {[f'{name}.txt' for name in 'abekqz']} 8.0;8.9\n"


def test_an_exported_classic_wheel_names_its_python(hardcoded, tmp_path):
    (exported,) = kbuild("export", hardcoded[1]["80"]["path"], "--out", tmp_path, "--json").json["variants"]
    assert (exported["variant"], exported["archs"]) == ("torch211-cxx11-cu130-x86_64-linux", ["8.0", "8.9"])
    assert json.loads(Path(exported["path"], "metadata.json").read_text())["name"] == "hard-coded"
    assert "built for Python 3.12" in Path(exported["path"], "__init__.py").read_text()


def test_the_host_runner_needs_no_patchelf(copy, torch_python):
    if not find_nvcc() or not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("needs this machine's own nvcc and Python headers")
    cell = build(copy, "--runner=host", "--python", torch_python())
    assert cell["wheel"].endswith("-linux_x86_64.whl")
    (library,) = manifest_of(cell)["libraries"]
    assert (library["sass"], library["search_paths"]) == (["90a"], ["$ORIGIN/../torch/lib"])


@pytest.mark.engines
def test_docker_gives_the_same_bytes(hardcoded, copy):
    cell = build(copy, "--runner=docker", "--no-cache", code=None)
    if cell["error"] and cell["error"]["kind"] == "cannot-check":
        unavailable("a Docker daemon")
    assert cell["sha256"] == hardcoded[1]["90"]["sha256"]


def test_the_precompiled_header_changes_no_byte(plain):
    """With a small header of torch's name, which takes a second where the real one takes a minute."""
    flags = "-pthread -B /opt/kbuild/compiler_compat -fPIC -O2 -isystem /tmp/include"
    header = "echo '#include <regex>' > /tmp/include/torch/extension.h"
    commands = [f"mkdir -p /tmp/include/torch && {header}", f"c++ {flags} -H -c b.cpp -o b.o"]
    project = plain(by_hand(*commands, f"{NVCC} -shared -cudart shared a.cu b.o -o plain/a.so"))
    append(project / "a.cu", KERNEL)
    append(project / "b.cpp", "// A licence.\n#include <torch/extension.h>\nstd::string text() { return {}; }")
    used = []
    for _ in range(3):
        append(project / "b.cpp", "// Edited.")
        cell = build(project)
        used.append("extension.h.gch" in Path(cell["log"]).read_text())
    assert used == [False, False, True]
    assert build(project, "--no-cache")["sha256"] == cell["sha256"]
    assert "extension.h.gch" not in Path(cell["log"]).read_text()


def test_cmake_and_make_by_hand_for_the_native_gpu(plain):
    project = plain(by_hand("cmake -B made && make -C made -j2 && cp made/liba.so plain"))
    append(project / "a.cu", KERNEL)
    append(
        project / "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.25)\nset(CMAKE_CUDA_ARCHITECTURES native)\nproject(a CUDA)\n"
        'add_library(a SHARED a.cu)\nmessage(STATUS "found ${CMAKE_CUDA_ARCHITECTURES_NATIVE}")',
    )
    cell = build(project, sm=80)
    assert manifest_of(cell)["gpu"]["sass"] == ["80", "89"]
    assert "found 80-real;89-real" in Path(cell["log"]).read_text()
    append(project / "a.cu", "mistake")
    assert build(project, sm=80, code=1)["error"]["message"] == "a.cu did not compile"


@pytest.mark.parametrize(
    ("setup", "said"),
    [
        ("import torch\nraise SystemError(torch.cuda.get_device_properties(0).multi_processor_count)", "Error: 132"),
        (by_hand("git rev-parse HEAD"), "asks git"),
    ],
)
def test_a_failure_is_blamed_on_its_own_cause(plain, setup, said):
    error = build(plain(setup), code=1)["error"]
    assert said in error["message"] + error["output"]
    assert "numpy" not in error["message"]


def test_the_sandboxs_python_does_not_compile_its_standard_library_at_each_start(copy):
    said = kbuild("shell", "--sm=90", "--", "python", "-ISv", "-c", "import json", cwd=copy).stderr
    assert re.search(r"code object from '/opt/kbuild/\S+/json/__pycache__/\S+\.pyc'", said)
