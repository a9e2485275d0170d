"""Builds of a project that Hugging Face's build.toml describes. What is decided before compiling has unit tests."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from kbuild.host.gpus import host_gpus
from kbuild.model.build_toml import CUTLASS_REPOSITORY
from support import PROJECTS, append, commit_all, compiled, git, kbuild, manifest_of, read_zip, replace

pytestmark = pytest.mark.toolchain
VALUES = "[1, 3, 20, 80, 9038]"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOAD = """
import pathlib, sys, kernels
for folder in sys.argv[1:]:
    print(kernels.get_local_kernel(pathlib.Path(folder)).values())
"""


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """The variables under which git finds a tiny repository at CUTLASS's address."""
    folder = tmp_path_factory.mktemp("cutlass")
    append(folder / "repo/include/cutlass/version.h", "#define CUTLASS_MINOR 8")
    release = "#include <cutlass/version.h>\n#define CUTLASS_RELEASE (30 + CUTLASS_MINOR)"
    append(folder / "repo/tools/util/include/cutlass/util/release.h", release)
    commit_all(folder / "repo")
    git(folder / "repo", "tag", "v3.8.0")
    append(folder / "gitconfig", f'[url "file://{folder}/repo"]\ninsteadOf = {CUTLASS_REPOSITORY}')
    return {"GIT_CONFIG_GLOBAL": folder / "gitconfig"}


@pytest.fixture(scope="module")
def built(tmp_path_factory, mirror):
    """The project's folder, the report of its cell, and what the build said. Tests must not change its files."""
    project = shutil.copytree(PROJECTS / "hub", tmp_path_factory.mktemp("hub") / "my kernel")
    # Hugging Face's builder leaves such files behind.
    append(project / "torch-ext/registration.h", "#error")
    append(project / "torch-ext/fill_ops/_ops.py", "raise ImportError")
    append(project / "CMakeLists.txt", "message(FATAL_ERROR)")
    append(project / "setup.py", "raise SystemExit")
    kbuild("init", project)
    commit_all(project)
    result = kbuild("build", "--sm", "90", "--json", cwd=project, env=mirror)
    return project, result.json["cells"][0], result.stderr


def copy_of(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "copy", ignore=shutil.ignore_patterns(".kbuild", "dist"))


def build(project):
    return kbuild("build", "--sm", "90", "--locked", "--json", cwd=project).json["cells"][0]


def run(python, script, *args, site=""):
    env = OFFLINE | {"PYTHONPATH": f"{sysconfig.get_path('purelib')}:{site}"}
    done = subprocess.run([python, "-c", script, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_wheel_holds_what_build_toml_describes(built):
    project, cell, said = built
    assert cell["wheel"] == "fill_ops-3+cu130.torch2.10stable.sm90-py3-none-manylinux_2_28_x86_64.whl"
    assert "left out the code for cpu, metal" in said
    assert "left out the kernel future, which needs CUDA 19.0" in said
    files = read_zip(cell["path"])
    package = {name.removeprefix("fill_ops/") for name in files if name.startswith("fill_ops/")}
    assert {name for name in package if not name.endswith(".so")} == {
        "__init__.py", "_kbuild_guard.py", "_ops.py", "tuning.json",
    }  # fmt: skip
    manifest = manifest_of(cell)
    assert manifest["gpu"] == {"sass": ["90a"], "ptx": ["80"]}
    (cutlass,) = manifest["toolchain"]["lock"]["sources"]
    assert (cutlass["name"], cutlass["origin"]["rev"]) == ("cutlass_3_8", "v3.8.0")
    assert git(project, "status", "--porcelain", "--untracked-files=no") == "M kbuild.lock"
    kbuild("verify", "--strict", cell["path"])


def test_capabilities_become_the_architectures_that_a_store_knows(built, torch_python, tmp_path):
    project = copy_of(built, tmp_path)
    replace(project / "build.toml", '"7.0", "8.0"', '"8.0+PTX"')
    replace(
        project / "build.toml", "[kernel.fill]", '[kernel.fill]\ncuda-capabilities = ["8.0", "9.0", "10.0f", "12.0"]'
    )
    replace(project / "csrc/ampere.cu", "!= 800", "!= 800 && __CUDA_ARCH__ < 1000")
    commit_all(project)
    (cell,) = kbuild("build", "--sm", "all", "--json", cwd=project).json["cells"]
    assert manifest_of(cell)["gpu"] == {"sass": ["80", "89", "90a", "100f", "120f"], "ptx": []}
    kbuild("publish", cell["path"], "--store", tmp_path / "store", "--untested", "no GPU")
    machine = ["--sm", "90", "--python", torch_python()]
    assert "fill_ops-3" in kbuild("select", "fill-ops", "--store", tmp_path / "store", *machine).stdout


def test_kernels_loads_two_versions_and_the_wheel_in_one_process(built, torch_python, tmp_path):
    project = copy_of(built, tmp_path)
    replace(project / "hopper/include/offset.h", "9000", "7000")
    edited = build(project)
    assert compiled(edited) == ["hopper/hopper.cu", "torch-ext/binding.cpp"]
    kbuild("export", built[1]["path"], "--out", tmp_path / "first")
    kbuild("export", edited["path"], "--out", tmp_path / "second")
    shutil.unpack_archive(edited["path"], tmp_path / "site", "zip")
    script = f"{LOAD}from fill_ops import *\nprint(values(), VALUE_OPERATOR == ops.value.default.name())"
    lines = run(torch_python(), script, tmp_path / "first", tmp_path / "second", site=tmp_path / "site")
    assert lines == [VALUES, "[1, 3, 20, 80, 7038]", "[1, 3, 20, 80, 7038] True"]


def test_a_classic_export_loads_in_any_python(built, torch_python, tmp_path):
    project = copy_of(built, tmp_path)
    replace(project / "build.toml", 'cuda = "2.10", ', "")
    (cell,) = kbuild("build", "--sm", "90", "--json", cwd=project).json["cells"]
    assert "+cu130.torch2.11.0.sm90-cp312-cp312-" in cell["wheel"]
    (exported,) = kbuild("export", cell["path"], "--out", tmp_path / "out", "--json").json["variants"]
    metadata = json.loads(Path(exported["path"], "metadata.json").read_text())
    assert (metadata["name"], metadata["version"], metadata["license"]) == ("fill-ops", 3, "MIT")
    assert metadata["backend"]["archs"] == ["9.0a"]
    assert "built for Python" not in Path(exported["path"], "__init__.py").read_text()
    assert run(torch_python(), LOAD, tmp_path / "out") == [VALUES]


def run_own_tests(built, torch_python, suite):
    python = torch_python()
    append(next(python.parents[1].glob("lib/*/site-packages")) / "kernels.pth", sysconfig.get_path("purelib"))
    wheel = built[1]["path"]
    return kbuild("test", wheel, "--suite", suite, "--python", python, "--json", env=OFFLINE).json


def test_its_own_tests_get_the_wheel_when_they_ask_the_hub(built, torch_python):
    assert run_own_tests(built, torch_python, "cpu")["receipt"]["counts"]["passed"] == 1


@pytest.mark.gpu
def test_its_kernel_runs(built, torch_python):
    if (9, 0) not in [gpu.capability for gpu in host_gpus().visible]:
        pytest.skip("needs a Hopper GPU")
    assert run_own_tests(built, torch_python, "smoke")["receipt"]["counts"]["passed"] == 2


def test_it_can_be_developed(built, torch_python, tmp_path):
    project = copy_of(built, tmp_path)
    python = torch_python()
    kbuild("develop", "--sm", "90", "--python", python, cwd=project)
    append(project / "torch-ext/fill_ops/__init__.py", "EDITED = True")
    assert run(python, "import fill_ops; print(fill_ops.values(), fill_ops.EDITED)") == [f"{VALUES} True"]
    assert str(project / "hopper/hopper.cu") in (project / "compile_commands.json").read_text()
