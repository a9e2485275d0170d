"""A package that is written for TileLang's JIT is built with each version of TileLang, installed, and used."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import kbuild as api
from kbuild.errors import UsageError
from kbuild.inputs.index import uv_offline
from kbuild.model.events import ignore
from kbuild.model.tilelang import VERSIONS
from kbuild.planning.jobs import plan_jobs, runner_for
from kbuild.planning.load import load_project
from kbuild.planning.selection import select_cells
from kbuild.shipped import DEFAULT_LOCK
from kbuild.workspace.tools import ToolchainPool
from support import PROJECTS, ROOT, append, build, compiled, kbuild, manifest_of, replace

pytestmark = [pytest.mark.toolchain, pytest.mark.torch, pytest.mark.network]
PROGRAMS = PROJECTS / "tilepack/programs"


@dataclass(frozen=True)
class Installed:
    project: Path
    cell: dict
    python: Path  # It has the wheel, and the locked torch and TileLang.
    toolchain: Path

    def with_nvcc(self, folder):
        path = f"{self.toolchain}/bin:{os.defpath}"
        return {"CUDA_HOME": str(self.toolchain), "PATH": path, "TILELANG_CACHE_DIR": str(folder / "tilelang")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Builds and installs the package once for each version that is asked for."""
    done = {}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ToolchainPool(ignore))

        def install(version="0.1.15"):
            if version not in done:
                done[version] = build_and_install(tmp_path_factory.mktemp("tilepack"), version, pool)
            return done[version]

        yield install


def build_and_install(folder, version, pool):
    project = shutil.copytree(PROJECTS / "tilepack", folder / "tilepack")
    shutil.copy(DEFAULT_LOCK, project)
    replace(project / "kbuild.toml", "0.1.15", version)
    cell = build(project)
    loaded = load_project(project)
    (job,) = plan_jobs(loaded, select_cells("90"), runner_for(loaded), ignore, locked=True)
    tools = pool.tools_for(job)
    env = folder / "env"
    assert uv_offline("venv", "--no-project", f"--python={tools.runner.prefix()}/bin/python", str(env)).ok
    (next(env.glob("lib/*/site-packages")) / "locked.pth").write_text("\n".join(map(str, tools.sites.values())))
    assert uv_offline("pip", "install", "--no-deps", f"--python={env}/bin/python", cell["path"]).ok
    return Installed(project, cell, env / "bin/python", tools.runner.prefix())


@pytest.fixture
def copy(installed, tmp_path):
    return shutil.copytree(installed().project, tmp_path / "copy", ignore=shutil.ignore_patterns(".kbuild", "dist"))


def run_program(wheel, name, folder, **variables):
    env = {"HOME": str(folder), "PATH": "", **variables}
    done = subprocess.run([wheel.python, PROGRAMS / name], env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("version", VERSIONS)
def test_the_packages_own_factories_launch_the_compiled_kernels(installed, version, sandboxed, tmp_path):
    wheel = installed(version)
    manifest = manifest_of(wheel.cell)
    assert manifest["gpu"]["sass"] == ["90a"]
    assert f"tilelang=={version}" in manifest["package"]["requires"]
    assert f"tilelang-{version}-" in (wheel.project / "kbuild.lock").read_text()

    driver = tmp_path / "driver.so"
    driver.write_bytes(sandboxed("cc -shared -fPIC a.c -o out", a_c=(ROOT / "tests/fake_launch.c").read_text()))
    variables = {"LD_PRELOAD": str(driver), "KBUILD_TILELANG_JIT": "forbid", "CUDA_HOME": str(tmp_path / "none")}
    launch, seen = map(json.loads, run_program(wheel, "forbidden.py", tmp_path, **variables).stdout.splitlines())
    assert launch["kernel"] in kbuild("inspect", wheel.cell["path"], "--kernels", "--json").stdout
    assert launch["kernel"] in seen["source"]
    assert (launch["grid"], launch["block"], launch["number"]) == (8, 128, 1000)
    assert launch["pointers"] == seen["pointers"]
    assert seen["same kernel"]
    assert "float16" in seen["wrong dtype"]
    assert re.search(r"doubled_[0-9a-f]{12}.*device.type", seen["eager"])
    assert "132" in seen["eager source"]
    reasons = {
        "other argument": "factor=0.25), offset=None, threads=128), because it was not among",
        "other shape": "tensors of other shapes",
        "other sm count": "built for 132 multiprocessors, and this GPU has 114",
        "other architecture": "not built for this GPU's architecture",
    }
    for case, reason in reasons.items():
        assert seen[case].startswith("JitForbiddenError")
        assert reason in seen[case]


def test_a_missing_kernel_warns_once_and_a_recording_adds_it(installed, copy, tmp_path):
    wheel = installed()
    variables = wheel.with_nvcc(tmp_path)
    warned = run_program(wheel, "with_jit.py", tmp_path, PYTHONWARNINGS="always", **variables).stderr
    (warning,) = [line for line in warned.splitlines() if "JitWarning" in line]
    assert warning.startswith(f"{PROGRAMS}/with_jit.py:9")
    assert "Scaling(dtype=torch.bfloat16, factor=1.0), offset=1.5" in warning

    before = (copy / "specialisations.py").read_text()
    command = ["--", wheel.python, PROGRAMS / "with_jit.py"]
    report = kbuild("record", "--json", *command, cwd=copy, env=variables).json
    assert report["calls"] == 2
    assert "scale_kernel(scaling=Scaling(dtype=torch.bfloat16, factor=1.0), offset=1.5, threads=128)" in report["added"]
    assert (copy / "specialisations.py").read_text().startswith(before)

    # One of the recorded calls was in the list already, in other words. Only the other is lowered and compiled.
    cell = build(copy, "--locked")
    assert [Path(name).suffix for name in compiled(cell)] == [".c", ".cu"]
    (log,) = copy.glob(".kbuild/*/build.log")
    assert log.read_text().count("kbuild: done") == 1
    assert len([name for name in zipfile.ZipFile(cell["path"]).namelist() if name.endswith(".fatbin")]) == 3


def test_another_folder_and_no_cache_give_the_same_bytes(installed, copy):
    assert build(copy, "--locked", "--no-cache")["sha256"] == installed().cell["sha256"]


def test_a_module_that_this_tilelang_lacks_is_named_with_the_version_that_has_it(copy):
    append(copy / "src/tilepack/__init__.py", "import tilelang.utils.target")
    error = build(copy, "--locked", code=1)["error"]
    assert "tilelang 0.1.15 has no module tilelang.utils.target" in error["message"]
    assert error["fix"] == 'set tilelang.version = "0.1.11", which has it'
    assert f'{copy}/src/tilepack/__init__.py", line' in error["output"]


def test_a_wrong_call_at_the_end_of_the_list_fails_before_anything_is_lowered(copy):
    append(copy / "specialisations.py", "scale_kernel(Scaling(torch.int32))\nscale_kernel(None)")
    error = build(copy, "--locked", code=1)["error"]
    assert "tilepack.scale_kernel(scaling=None, offset=None, threads=128) cannot be lowered" in error["message"]
    assert "'NoneType' object has no attribute 'dtype'" in error["output"]
    (log,) = copy.glob(".kbuild/*/build.log")
    assert "kbuild: done" not in log.read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("kbuild.toml", "0.1.15", "0.1.12", "(?s)cannot build with tilelang 0.1.12.*0.1.11, 0.1.15, 0.1.16"),
        ("kbuild.toml", '"pep517"', '"pep517"\nrequires = ["tilelang==0.1.16"]', 'set tilelang.version = "0.1.16"'),
        ("pyproject.toml", ">=0.1.9", "<0.1.12", 'set tilelang.version = "0.1.11"'),
        ("pyproject.toml", ">=0.1.9", "<0.1.9", "kbuild builds only with"),
        ("kbuild.toml", '"specialisations.py"', '"other.py"', "(?s)does not see other.py.*kbuild record"),
        ("kbuild.toml", '"specialisations.py"', '"../list.py"', "not a Python file within the project"),
        ("kbuild.toml", '"pep517"', '"pep517"\ngpu_code = "jit"', "compiles no kernels"),
        ("kbuild.toml", '"pep517"', '"cmake"', "no effect with the cmake backend"),
    ],
)
def test_a_wrong_recipe(tmp_path, file, old, new, said):
    project = shutil.copytree(PROJECTS / "tilepack", tmp_path / "tilepack")
    replace(project / file, old, new)
    with pytest.raises(UsageError, match=said):
        api.build(project, sm=90)
