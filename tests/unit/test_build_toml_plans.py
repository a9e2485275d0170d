"""What kbuild reads from Hugging Face's build.toml, and what it decides before it compiles."""

import shutil

import pytest
from packaging.metadata import Metadata

import kbuild as api
from kbuild.backends.choose import backend_of
from kbuild.backends.kernels.capabilities import fitting_archs, targets_of
from kbuild.backends.kernels.metadata import dist_info_files
from kbuild.backends.kernels.units import plan_units, source_archs
from kbuild.errors import UsageError
from kbuild.model.build_toml import Binding, BuildToml, CudaKernel, General
from kbuild.planning.load import load_project
from kbuild.recipe.build_toml import read_build_toml
from releases import use_index
from support import PROJECTS, append, jobs_of, kbuild, make_wheel, replace

KERNEL = '[kernel.k]\nbackend = "cuda"\ndepends = ["torch"]\nsrc = ["k.cu"]\n'


@pytest.fixture(autouse=True)
def index(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "index"
    use_index(monkeypatch, folder)
    return folder


@pytest.fixture
def hub(tmp_path):
    return shutil.copytree(PROJECTS / "hub", tmp_path / "hub")


def small(folder, general="", torch="", kernel=""):
    append(folder / "build.toml", f'[general]\nname = "my-op"\n{general}\n[torch]\n{torch}\n{KERNEL}{kernel}')
    append(folder / "k.cu", "")
    append(folder / "torch-ext/my_op/__init__.py", "")
    return folder


def cuda_kernel(capabilities):
    return CudaKernel(backend="cuda", src=("k.cu",), cuda_capabilities=tuple(capabilities.split()))


def check(folder, sm="90"):
    for job in jobs_of(folder, sm):
        backend_of(job.recipe).check(job)


def test_init_says_what_it_found(hub):
    said = kbuild("init", hub).stdout
    assert "its code for cpu, metal is left out" in said
    assert "cutlass_3_8 is CUTLASS v3.8.0" in said
    recipe = load_project(hub).recipe
    assert (recipe.build.backend, recipe.build.abi, recipe.tests.requires) == ("kernels", "stable", ("kernels",))
    assert [cell.sm for cell in api.plan(hub).cells] == ["80", "90", "100"]


@pytest.mark.parametrize(("line", "headers"), [("#include", ("libcurand-dev",)), ("// #include", ())])
def test_init_adds_curand_if_a_kernel_includes_it(tmp_path, line, headers):
    append(small(tmp_path) / "k.cu", f"{line} <curand_kernel.h>")
    api.init(tmp_path)
    assert load_project(tmp_path).recipe.build.headers == headers


def test_init_finds_one_kernel_further_down_and_refuses_to_choose(tmp_path):
    small(tmp_path / "one/ops")
    api.init(tmp_path / "one")
    assert load_project(tmp_path / "one").folder == tmp_path / "one/ops"
    small(tmp_path / "two/a")
    small(tmp_path / "two/b")
    with pytest.raises(UsageError, match="several projects: a, b"):
        api.init(tmp_path / "two")


def test_another_tools_build_toml_does_not_hide_a_setup_py(tmp_path):
    append(tmp_path / "build.toml", "[tasks]")
    append(tmp_path / "setup.py", "setup(name='ops', version='1')")
    assert api.init(tmp_path).kind == "setuptools"


@pytest.mark.parametrize(
    ("general", "torch", "wheel"),
    [
        ('universal = false\ncuda-minver = "12.4"', "", "my_op-1+cu130.torch2.11.0.sm90-cp312"),
        ('backends = ["cuda"]', "", "my_op-1+cu130.torch2.11.0.sm90-cp312"),
        ('version = 0\nbackends = ["cuda"]', 'stable-abi = "2.9"', "my_op-0+cu130.torch2.9stable.sm90-py3"),
        ("version = 2\nedition = 5", "stable-abi.cuda = 2.10", "my_op-2+cu130.torch2.10stable.sm90-py3"),
        ("version = 2\nedition = 5", 'stable-abi.rocm = "2.10"', "my_op-2+cu130.torch2.11.0.sm90-cp312"),
        ('cuda.maxver = "12.9"', 'stable-abi = "2.10"', "my_op-1+cu129.torch2.10stable.sm90-py3"),
        ("", 'stable-abi = "2.12"', "my_op-1+cu130.torch2.12stable.sm90-py3"),
        ("", 'maxver = "2.9"', "my_op-1+cu130.torch2.9.0.sm90-cp312"),
    ],
)
def test_each_edition_and_bound_gives_its_wheel(tmp_path, general, torch, wheel):
    api.init(small(tmp_path, general, torch))
    assert api.plan(tmp_path, sm=90).cells[0].wheel.startswith(f"{wheel}-")


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, ("2.14.0", "13.2")),
        ({"torch": 'maxver = "2.13"'}, ("2.13.1", "13.0")),
        ({"kernel": 'cuda-flags = ["-std=c++17"]'}, ("2.13.1", "13.0")),
        ({"general": 'cuda.maxver = "12.9"'}, ("2.10.0", "12.8")),
    ],
)
def test_init_takes_the_newest_torch_that_fits(tmp_path, index, settings, chosen):
    for torch, cuda in {"2.10.0": "12.8", "2.13.1": "13.0", "2.14.0": "13.2"}.items():
        make_wheel(index, name="torch", version=torch, requires=[f"nvidia-cuda-runtime=={cuda}.1"])
        make_wheel(index, name="nvidia_cuda_runtime", version=f"{cuda}.1")
    api.init(small(tmp_path, **settings))
    matrix = load_project(tmp_path).recipe.matrix
    assert (*matrix.torch, *matrix.cuda) == chosen


def test_a_torch_that_the_project_excludes_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UsageError, match=r"allows torch 2\.12 or later"):
        api.init(small(tmp_path, torch='minver = "2.12"'), torch="2.11.0")
    assert not (tmp_path / "kbuild.toml").exists()


@pytest.mark.parametrize(
    ("capabilities", "archs", "expected"),
    [
        ("", "80 89", "80:80 89:89"),
        ("7.0 8.0 8.6 8.9 9.0 11.8", "80 89", "80:80 89:89"),
        ("8.0 9.0", "80 89", "80:80 80:89"),
        ("8.6", "80 89", "86:89"),
        ("9.0", "90a", "90:90a"),
        ("9.0 9.0a", "90a", "90a:90a"),
        ("10.0a", "100f", ""),
        ("10.0f 12.0", "100a 103a 120f", "100f:100a 100f:103a 120:120f"),
        ("7.5+PTX 8.0+PTX", "90a", "80:90a"),
        ("8.0+PTX", "100f 120a", "100:100f 80:120a"),
        ("8.0", "90a", ""),
    ],
)
def test_which_capabilities_a_wheel_gets(capabilities, archs, expected):
    targets = targets_of(cuda_kernel(capabilities), archs.split(), (), "13.0")
    assert " ".join(f"{target.virtual}:{target.real}" for target in targets) == expected


@pytest.mark.parametrize(
    ("kernels", "archs", "expected"),
    [
        (["", "9.0a"], "80 89", "80 89"),
        (["8.0", "8.6"], "80 89", "80 86 89"),
        (["8.6"], "80 89", "86 89"),
        (["10.0"], "100f 120f", "100f"),
        (["10.0 12.0", "10.0a"], "100f 120f", "100a 103a 120f"),
        (["9.0", "9.0a"], "90", "90a"),
        (["9.0a"], "80 89", ""),
    ],
)
def test_which_architectures_fit_the_kernels(kernels, archs, expected):
    tables = {str(index): cuda_kernel(capabilities) for index, capabilities in enumerate(kernels)}
    build = BuildToml(general=General(name="op"), torch=Binding(), kernel=tables)
    assert fitting_archs(build, archs.split(), "13.0") == tuple(expected.split())
    assert fitting_archs(build, expected.split(), "13.0") == tuple(expected.split())


def test_each_source_gets_its_own_kernels_settings(hub):
    shared = (
        'src = ["./csrc/ampere.cu"]\ncuda-capabilities = ["8.9"]\ncuda-flags = ["-DADA"]\ndepends = ["cutlass_4_0"]'
    )
    append(hub / "build.toml", f'[kernel.ada]\nbackend = "cuda"\n{shared}')
    api.init(hub)
    (job,) = jobs_of(hub, "80")
    planned = plan_units(read_build_toml(hub).build, job.cell)
    assert {unit.source: (unit.flags, unit.includes, unit.cutlass) for unit in planned} == {
        "torch-ext/binding.cpp": (("-DBINDING_VALUE=1",), (), "cutlass_4_0"),
        "csrc/fill.cu": (('-DTEXT="a b"',), (), "cutlass_4_0"),
        "csrc/host.cpp": (("-DHOST_VALUE=20",), (), "cutlass_4_0"),
        "hopper/hopper.cu": ((), ("hopper/include",), "cutlass_3_8"),
        "csrc/ampere.cu": (("-DADA",), (), "cutlass_4_0"),
    }
    assert source_archs(planned, job.cell) == {"hopper/hopper.cu": ()}
    (ampere,) = [unit for unit in planned if unit.source == "csrc/ampere.cu"]
    assert [(target.virtual, target.real) for target in ampere.targets] == [("80", "80"), ("89", "89")]


def test_a_wheel_is_named_only_for_gpus_that_a_kernel_runs_on(tmp_path):
    api.init(small(tmp_path, kernel='cuda-capabilities = ["8.9", "10.0a"]'))
    assert [(cell.sm, cell.archs) for cell in api.plan(tmp_path).cells] == [("80", ("89",)), ("100", ("100a",))]
    check(tmp_path, "all")
    (tmp_path / "kbuild.toml").write_text('build.backend = "kernels"')
    for sm, fix in {"90": "remove 90 from matrix.sm", "100": 'set families.100.archs = ["100a"]'}.items():
        with pytest.raises(UsageError) as refused:
            check(tmp_path, sm)
        assert refused.value.fix == fix


def test_the_wheels_metadata(tmp_path):
    general = 'license = "MIT"\npython-depends = ["tvm-ffi"]\ncuda.python-depends = ["nvidia-cutlass-dsl"]'
    api.init(small(tmp_path, general, 'stable-abi = "2.9"\nminver = "2.10"\nmaxver = "2.12"'))
    append(tmp_path / "LICENSE", "the terms")
    (job,) = jobs_of(tmp_path)
    torch, *others = job.framework.requirements(job.project, job.cell)
    assert list(torch.specifier.filter(["2.9.1", "2.10.0", "2.12.1", "2.13.0"])) == ["2.10.0", "2.12.1"]
    assert list(map(str, others)) == ["apache-tvm-ffi", "nvidia-cutlass-dsl"]
    files = dist_info_files(read_build_toml(tmp_path).build, tmp_path)
    assert (Metadata.from_email(files["METADATA"]).license, files["licenses/LICENSE"]) == ("MIT", b"the terms\n")


def test_the_recipe_can_supply_cutlass(hub):
    api.init(hub)
    append(hub / "kbuild.toml", '[sources.cutlass_3_8]\npath = "../cutlass"')
    append(hub.parent / "cutlass/include/cutlass/cutlass.h", "")
    (job,) = jobs_of(hub)
    assert "_kbuild/cutlass_3_8/include/cutlass/cutlass.h" in job.sources.files
    assert job.recipe.sources["cutlass_3_8"].git is None


@pytest.mark.parametrize(
    ("file", "old", "new", "error"),
    [
        ("build.toml", "edition = 5", "edition = 6", "build.toml:4: general.edition: edition 6 is newer"),
        ("build.toml", "[torch]", "[torch-noarch]", "pure Python"),
        ("build.toml", "[torch]", "[tvm-ffi]", "have a [torch] binding"),
        ("build.toml", 'backend = "cuda"', 'backend = "rocm"', "no CUDA kernel, only code for cpu, metal, rocm"),
        ("build.toml", 'backend = "cpu"', 'backend = "cdua"', "no backend 'cdua'"),
        ("build.toml", '"cpu", "cuda"', '"cpu"', "do not include cuda"),
        ("build.toml", "edition = 5", 'kernel-depends = [{ repo-id = "a/b", version = 1 }]', "loads other kernels"),
        ("build.toml", "edition = 5", 'python-depends = ["numpy"]', "no dependency 'numpy'"),
        ("build.toml", "cutlass_3_8", "cutlass_3_7", "no dependency 'cutlass_3_7'"),
        ("build.toml", '"cutlass_3_8"', '"cutlass_3_8", "cutlass_4_0"', "two versions of CUTLASS"),
        ("build.toml", "cuda-flags", "cuda_flags", "unknown key 'cuda_flags'"),
        ("build.toml", '"9.0a"', '"90"', "bad value for kernel.hopper.cuda-capabilities[0]"),
        ("build.toml", '"7.0", "8.0"', '"7.0"', "nvcc 13.0 can compile for none of 7.0"),
        ("build.toml", "--threads=4", "-arch=sm_70", "-arch=sm_70 would add code"),
        ("build.toml", "--threads=4", "-DA=1;-DB", "bad value for kernel.fill.cuda-flags[1]"),
        ("build.toml", "--threads=4", "$<TARGET_FILE:x>", "bad value for kernel.fill.cuda-flags[1]"),
        ("build.toml", "csrc/fill.cu", "csrc/../../fill.cu", "lies outside the project"),
        ("build.toml", "csrc/fill.cu", "csrc/full.cu", "kernel.fill.src[0]: there is no file csrc/full.cu"),
        ("build.toml", '"fill-ops"', '"other"', "there is no Python package at"),
        ("build.toml", 'minver = "12.8"', 'maxver = "12.8"', "allows cuda 12.8 or earlier, and the recipe has 13.0"),
        ("build.toml", "pyext", 'minver = "2.12"\npyext', "allows torch 2.12 or later, and the recipe has 2.11.0"),
        ("kbuild.toml", '"*.o"', '"*.o", "ampere.cu"', "the build does not see csrc/ampere.cu"),
        ("kbuild.toml", "[build]", '[build]\ntorch_target = "2.9"', "needs the stable ABI of torch 2.10"),
        ("kbuild.toml", '"2.11.0"', "[]", "is a torch extension"),
        ("kbuild.toml", "[project]", '[project]\npackages = ["x"]', "no effect with the kernels backend"),
        ("kbuild.toml", '"kernels"\n', '"cmake"\n', "has no pyproject.toml"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(hub, file, old, new, error):
    api.init(hub)
    replace(hub / file, old, new)
    with pytest.raises(UsageError) as refused:
        check(hub)
    assert error in f"{refused.value.where}: {refused.value.message}"
    assert refused.value.fix
