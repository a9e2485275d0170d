"""TileLang kernels. One wheel is really built, and the other tests work on the kernels that this build lowered."""

import contextlib
import shutil

import pytest
from msgspec import structs

import kbuild as api
from kbuild.backends.tilelang import lowering
from kbuild.backends.tilelang.generate import generate
from kbuild.backends.tilelang.operators import group_operators
from kbuild.errors import FailedError, UsageError
from kbuild.host.gpus import host_gpus
from kbuild.model.events import ignore
from kbuild.model.tilelang import plan_tasks
from kbuild.planning.jobs import plan_jobs, runner_for
from kbuild.planning.load import load_project
from kbuild.planning.selection import select_cells
from kbuild.workspace.budget import machine_budget
from kbuild.workspace.tools import ToolchainPool
from kbuild.workspace.workspace import Session, open_workspace
from support import PROJECTS, append, build, kbuild, manifest_of, replace

pytestmark = [pytest.mark.toolchain, pytest.mark.torch]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The template for every family, together with the kernels and tests of projects/tiles for Hopper."""
    project = tmp_path_factory.mktemp("tilelang") / "tiles"
    api.init(project, template="tilelang")
    recipe = project / "kbuild.toml"
    replace(recipe, '"kernels/"]', '"kernels/", "by_hand.*"]')
    # nvcc takes seconds for each set and architecture, so some sets are built for only one.
    replace(recipe, "{ args = { vector = 8 }", "{ sm = [90], args = { vector = 8 }")
    replace(recipe, "families = [80]", "sm = [80]")
    template = recipe.read_text()
    shutil.copytree(PROJECTS / "tiles", project, dirs_exist_ok=True)
    (project / "python/tiles/__init__.py").replace(project / "tiles/__init__.py")
    replace(recipe, "{ args", "{ families = [90], args")
    for name in ("accumulate", "halves"):
        replace(recipe, f':{name}"', f':{name}"\nsets = [{{ sm = [90] }}]')
    recipe.write_text(template + recipe.read_text())
    return project, build(project, "--locked", sm="all")


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "copy", ignore=shutil.ignore_patterns(".kbuild", "dist"))


@contextlib.contextmanager
def workspace_of(folder, *, use_cache=True):
    """The workspace of the wheel for every family, which may use only one process."""
    project = load_project(folder)
    (job,) = plan_jobs(project, select_cells("all"), runner_for(project), ignore, locked=True)
    session = Session(budget=machine_budget(1), notify=ignore, use_cache=use_cache)
    with ToolchainPool(ignore) as pool, open_workspace(job, pool.tools_for(job), session) as workspace:
        yield workspace


def lower_all(workspace):
    return lowering.lower(workspace, list(plan_tasks(workspace.job.recipe, workspace.job.cell)))


@pytest.fixture
def lowered(copy):
    """The build's results from the cache, by kernel, set and architecture."""
    with workspace_of(copy) as workspace:
        return {(task.kernel, task.index, task.arch): (task, result) for task, result in lower_all(workspace)}


@pytest.fixture
def relowered(lowered, monkeypatch):
    """The list grows by the name of each kernel for which TileLang runs."""
    names = []
    run = lowering._run

    def record(workspace, tasks, keep):
        names.extend(task.kernel for task in tasks)
        return run(workspace, tasks, keep)

    monkeypatch.setattr(lowering, "_run", record)
    return names


def generated(project):
    (folder,) = project.glob(".kbuild/*sm80.sm90*/tools/tilelang")
    return {path.name: path.read_text() for path in folder.iterdir() if path.suffix in (".cu", ".cpp", ".cmake")}


def test_the_wheel_serves_every_family_and_needs_only_torch(built):
    manifest = manifest_of(built[1])
    assert manifest["gpu"]["sass"] == ["80", "89", "90a", "100f", "120f"]
    assert manifest["package"]["requires"] == ["torch>=2.10"]
    (library,) = manifest["libraries"]
    assert library["member"] == "tiles/_C.so"
    assert not [name for name in library["needed"] if name.startswith(("libcuda.", "libtvm", "libtile"))]


def test_operators_stand_beside_cuda_and_work_under_torch_compile(built, torch_python):
    report = kbuild("test", built[1]["path"], "--suite=cpu", "--python", torch_python(), "--json").json
    assert report["receipt"]["counts"]["passed"] == 6


@pytest.mark.gpu
def test_operators_on_a_gpu(built, torch_python):
    if (9, 0) not in [gpu.capability for gpu in host_gpus().visible]:
        pytest.skip("needs a Hopper GPU")
    kbuild("test", built[1]["path"], "--suite=full", "--sm=90", "--python", torch_python())


@pytest.mark.parametrize(
    ("unit", "early"), [("accumulate_0", ["false"]), ("apply_0", ["false"]), ("halves_0", ["false", "true"])]
)
def test_only_a_kernel_that_waits_may_start_early(built, unit, early):
    lines = generated(built[0])[f"kbuild_{unit}_sm90a.cu"].splitlines()
    assert [line.split(", ")[-3] for line in lines if "Launch how" in line] == early


def test_an_edit_that_no_factory_read_changes_no_source(built, copy, relowered):
    append(copy / "tiles/__init__.py", "EDITED = True")
    with workspace_of(copy) as workspace:
        append(workspace.folder / "tools/tilelang/kbuild_removed_0_sm90a.cu", "")
        generate(workspace)
    assert relowered == []
    assert generated(copy) == generated(built[0])


MISTAKES = """
import os
def no_function(): return 1
def crashes(): os._exit(9)
def lacks_a_module(): import absent
"""


def test_a_mistake_in_the_last_factory_is_shown_at_its_line_before_anything_is_lowered(copy, lowered):
    replace(copy / "kernels/product.py", "THREADS * vector", "THREADS * vectr")
    tasks = [lowered["halves", 0, "90a"][0], lowered["product", 0, "90a"][0]]
    with workspace_of(copy, use_cache=False) as workspace:
        with pytest.raises(FailedError, match=r"product\(vector=8\) cannot be lowered for sm_90a") as raised:
            lowering.lower(workspace, tasks)
        assert not (workspace.build_folder / "lowered/0.json").exists()
    assert f'{copy}/kernels/product.py", line 11' in raised.value.output
    assert "vectr" in raised.value.output


@pytest.mark.parametrize(
    ("name", "part", "said"),
    [
        ("no_function", "message", "the factory returns int"),
        ("crashes", "output", "TileLang crashed"),
        ("lacks_a_module", "fix", "build.requires"),
    ],
)
def test_other_mistakes_in_a_factory(copy, lowered, name, part, said):
    append(copy / "kernels/product.py", MISTAKES)
    task = structs.replace(lowered["product", 0, "90a"][0], factory=f"kernels/product.py:{name}", args={})
    with workspace_of(copy) as workspace, pytest.raises(FailedError) as raised:
        lowering.lower(workspace, [task])
    assert said in getattr(raised.value, part)


def test_too_much_shared_memory_fails_for_that_gpu_alone(copy, lowered):
    recipe = load_project(copy).recipe
    large = lowered["gemm_bias", 0, "90a"][1]
    assert list(group_operators(recipe, [(lowered["gemm_bias", 1, "100f"][0], large)])) == ["gemm_bias"]
    with pytest.raises(FailedError, match=r"depth=32.* needs 148480 bytes of shared memory, and sm_120f has 101376"):
        group_operators(recipe, [(lowered["gemm_bias", 1, "120f"][0], large)])


@pytest.mark.network
@pytest.mark.parametrize("version", ["0.1.11", "0.1.16"])
def test_other_versions_give_the_same_checks_and_launches(copy, lowered, version):
    """0.1.11 leaves each T.assume out of its host code, where kbuild finds them in the later versions."""
    append(copy / "kbuild.toml", f'[tilelang]\nversion = "{version}"')
    api.lock(copy)
    expected = [lowered[name, 0, "90a"] for name in ("product", "halves")]
    with workspace_of(copy) as workspace:
        results = lowering.lower(workspace, [task for task, _ in expected])
    for (_, result), (_, wanted) in zip(results, expected, strict=True):
        assert wanted.assumptions
        for part in ("params", "symbols", "assumptions", "entries", "steps"):
            assert getattr(result, part) == getattr(wanted, part)


def test_sets_that_a_call_cannot_tell_apart_are_refused(copy, lowered):
    replace(copy / "kbuild.toml", 'select = "mode"', "")
    with pytest.raises(UsageError, match=r"(?s)the second would never run.*`select`"):
        group_operators(load_project(copy).recipe, list(lowered.values()))


def test_sets_with_different_parameters_are_refused(copy, lowered):
    other = (lowered["product", 1, "90a"][0], lowered["halves", 0, "90a"][1])
    with pytest.raises(UsageError, match="have different parameters"):
        group_operators(load_project(copy).recipe, [lowered["product", 0, "90a"], other])


def test_kernels_that_no_extension_takes_are_refused(copy):
    replace(copy / "CMakeLists.txt", "TILELANG", "")
    assert "kbuild_add_extension(_C TILELANG" in build(copy, code=1)["error"]["output"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("factories.py:halves", "none.py:halves", "does not see tiles/none.py"),
        ("factories.py:halves", "factories.py", "FILE.py:NAME"),
        ('mode = "plain", ', "", "every set must give mode"),
        ("devices.90", "devices.hoper", "no family 'hoper'"),
        ("offset = 0.5", "offset = nan", "a finite number"),
    ],
)
def test_a_wrong_recipe(tmp_path, old, new, said):
    project = shutil.copytree(PROJECTS / "tiles", tmp_path / "tiles")
    replace(project / "kbuild.toml", old, new)
    with pytest.raises(UsageError, match=said):
        api.build(project)


def test_the_quick_loop_for_a_kernel_of_the_recipe(copy):
    (unit,) = api.compile(copy / "kernels/gemm.py", recipe=copy, sm=90, emit="cubin,source", out=copy / "out").units
    (kernel,) = unit.kernels
    assert kernel.shared_memory == 3 * (128 + 256) * 64 * 2 + 1024
    assert "wgmma" in (copy / "out/gemm_bias.0.sm_90a.cu").read_text()
    assert (copy / "out/gemm_bias.0.sm_90a.cubin").read_bytes()[:4] == b"\x7fELF"
    assert api.compile("gemm_bias", recipe=copy, sm=90).units[0].cached


def test_an_edit_lowers_the_factories_that_read_it_and_one_process_gives_the_same_code(copy, lowered, relowered):
    """This test comes last, because it replaces entries of the cache that the others would have to lower again."""
    replace(copy / "tiles/sizes.py", "128", "64")
    with workspace_of(copy) as workspace:
        results = lower_all(workspace)
    assert relowered == ["accumulate", "apply", "apply", "halves"]
    changed = [task.kernel for task, result in results if (task, result) not in lowered.values()]
    assert changed == ["accumulate", "apply", "apply"]
