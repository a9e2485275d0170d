"""What kbuild reads from an existing project, and what it makes of a compiler's arguments."""

import platform

import pytest

import kbuild as api
from kbuild.exporting.imports import made_relative
from kbuild.planning.load import load_project
from kbuild.shipped.pep517.compiler import command
from releases import use_index
from support import append, commit_all, git, kbuild, make_wheel


@pytest.fixture(autouse=True)
def index(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "index"
    use_index(monkeypatch, folder)
    return folder


def name_planned(folder):
    return api.plan(folder, sm=90).cells[0].wheel.partition("+")[0]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"setup.py": "import setuptools\nV = '2.0'\nsetuptools.setup(name='My-Ops', version=V)"}, "my_ops-2.0"),
        ({"setup.py": "V = '1'\nV += 'x'\nsetup(name='ops', version=V)"}, "ops-*"),
        ({"setup.py": "setup(**things)", "PKG-INFO": "Name: ops\nVersion: 3.1\n\nVersion: 9"}, "ops-3.1"),
        ({"setup.py": "setup()", "setup.cfg": "[metadata]\nname = ops\nversion = attr: ops.V"}, "ops-*"),
        ({"setup.py": "print 'not Python 3'"}, "*-*"),
        ({"pyproject.toml": "[project]\nname = 'ops'\ndynamic = ['version']"}, "ops-*"),
    ],
)
def test_plan_names_what_it_can_know_without_running_the_project(tmp_path, files, name):
    for file, text in files.items():
        append(tmp_path / file, text)
    api.init(tmp_path)
    assert name_planned(tmp_path) == name


def test_init_says_what_it_assumed(tmp_path):
    append(
        tmp_path / "setup.py",
        "import os, numpy, helper, stranger\n"
        "if os.getenv('OPS_FORCE_BUILD', 'FALSE') == 'TRUE': os.environ['OPS_FAST']",
    )
    append(tmp_path / "helper.py", "")
    append(tmp_path / "test/test_ops.py", "import einops, torch, rare")
    append(
        tmp_path / "pyproject.toml",
        "[build-system]\nrequires = ['setuptools_scm', 'torch<2.8']\n"
        "[project]\nname = 'ops'\nrequires-python = '<3.12'",
    )
    commit_all(tmp_path)
    git(tmp_path, "tag", "v4.5.6")
    said = kbuild("init", cwd=tmp_path).stdout
    assert all(word in said for word in ("setuptools", "torch<2.8", "OPS_FAST", "rare", "git's tags"))
    project = load_project(tmp_path)
    recipe = project.recipe
    assert (recipe.build.env, project.version) == ({"OPS_FORCE_BUILD": "TRUE"}, "4.5.6")
    assert (recipe.build.requires, recipe.matrix.python) == (("numpy",), ("3.11",))
    assert (recipe.tests.path, recipe.tests.requires, recipe.tests.suites["smoke"].args) == ("test", ("einops",), ())
    assert not any("torch" in line for line in project.build_requires)
    assert "already has a recipe" in kbuild("init", cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("recipe", "said"),
    [
        ("", 'build.backend = "pep517"'),
        ('[build]\nbackend = "pep517"\nrequires = ["a b"]', "is not a requirement"),
        ('[build]\nbackend = "pep517"\nsource_sm = { "none/*.cu" = 90 }', "no source matches"),
        ('[build]\nbackend = "pep517"\n[project]\npackages = "ops"', "has no effect"),
        ('[build]\nbackend = "pep517"\n[matrix]\ntorch = "2.12.0"', "requires torch<2.12"),
    ],
)
def test_a_wrong_recipe_is_refused_before_any_download(tmp_path, recipe, said):
    append(tmp_path / "setup.py", "setup(install_requires=['torch<2.12'])")
    append(tmp_path / "kbuild.toml", recipe)
    assert said in kbuild("build", cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "kbuild.lock").exists()


@pytest.fixture
def wrapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {
        **dict.fromkeys(("src", "build", "tools"), str(tmp_path)),
        "targets": {"sass": ["90a"], "ptx": []},
        "source_targets": {},
        **{key: [] for key in ("includes", "libraries")},
        "hermetic": False,
        "profile": "release",
        "torch_target": None,
        "run": None,
        "build_id": "00",
    }
    return lambda name, line, **more: command(name, name, line.split(), settings | more)


@pytest.mark.parametrize(
    "flags",
    [
        "-gencode arch=compute_70,code=sm_70",
        "--generate-code=arch=compute_70,code=[compute_70,sm_70]",
        "-arch=compute_70 -code sm_70",
        "--gpu-architecture sm_70 -t 70",
        "-arch=native --threads=70 -t70",
        "--options-file flags.rsp",
    ],
)
def test_every_spelling_of_an_architecture_is_replaced(wrapped, tmp_path, monkeypatch, flags):
    append(tmp_path / "flags.rsp", "-arch=sm_70")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-gencode arch=compute_70,code=sm_70")
    argv = wrapped("nvcc", f"-O3 {flags} -Xlinker -t -c a.cu -o a.o")
    assert argv[3:9] == [
        "-O3",
        "-Xlinker",
        "-t",
        "-o",
        "a.o",
        "-gencode=arch=compute_90a,code=sm_90a",
    ]
    assert not any("_70" in word for word in argv)


def test_questions_and_single_cubins_pass_as_they_are(wrapped):
    for line in ("--version", "-arch=sm_80 -cubin a.cu"):
        assert wrapped("nvcc", line) == ["nvcc", *line.split()]


@pytest.mark.parametrize(
    "flags", ["-cubin -arch=native", "-cubin", "-M -arch=sm_70", "-E -gencode=arch=compute_70,code=sm_70"]
)
def test_other_single_passes_are_for_the_cell(wrapped, flags):
    assert wrapped("nvcc", f"{flags} a.cu")[2:] == ["a.cu", "-gencode=arch=compute_90a,code=sm_90a"]


@pytest.mark.parametrize(
    ("own", "kept"), [("1.0+cu118", "1.0+"), ("1.0+g12.torch2.4", "1.0+"), ("1.0+acme2", "1.0+acme2.")]
)
def test_a_projects_own_label_stays_unless_it_is_about_the_build(tmp_path, own, kept):
    append(tmp_path / "setup.py", f"import torch\nsetup(name='ops', version='{own}')")
    api.init(tmp_path)
    assert api.plan(tmp_path, sm=90).cells[0].wheel.startswith(f"ops-{kept}cu130.torch2.11.0.sm90-")


def test_link_time_optimisation_is_kept(wrapped):
    assert "-gencode=arch=compute_90a,code=lto_90a" in wrapped("nvcc", "-dc -dlto -arch=sm_70 a.cu -o a.o")
    assert "-gencode=arch=compute_90a,code=sm_90a" in wrapped("nvcc", "-dlink -dlto -arch=sm_70 a.o -o b.o")


def test_a_stable_abi_claim_reaches_the_compiler(wrapped):
    line, target = "-MMD -c a.cpp -o a.o", "0x020a000000000000"
    argv = wrapped("c++", line, torch_target=target)
    assert f"-DTORCH_TARGET_VERSION={target}" in argv
    with pytest.raises(SystemExit, match="torch_target"):
        wrapped("c++", f"{line} -DTORCH_TARGET_VERSION=0x020b000000000000ULL", torch_target=target)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from ops.a import b as c", "from ..ops.a import b as c"),
        (
            "import ops_cuda as c, os",
            "from ..ops_cuda import __name__ as c; c = __import__('sys').modules[c]; import os",
        ),
        ("é = 'é'; import ops.a as b  # é", "é = 'é'; from ..ops import a as b  # é"),
        ("from ops import (\n  a,\n)\nx = 1", "from ..ops \\\n \\\n import a\nx = 1"),
        ("from .ops import a\nimport opsy\n'import ops'", None),
        ("import ops {{ template }}", None),
    ],
)
def test_imports_of_itself_become_relative(before, after):
    assert made_relative(before.encode(), 1, {"ops", "ops_cuda"}).decode() == (after or before)


@pytest.mark.parametrize(
    ("requires", "python", "given", "chosen"),
    [
        ("torch", ">=3.9", None, ("2.30.1", "13.9", "80 90 100")),
        ("torch<2.30", ">=3.9", None, ("2.29.0", "13.8", "80 90 100")),
        ("torch<2.5; sys_platform == 'win32'", ">=3.9", None, ("2.30.1", "13.9", "80 90 100")),
        ("torch", "<3.11", None, ("2.4.0", "12.1", "80 90")),
        ("torch", ">=3.9", "2.29.0", ("2.29.0", "13.8", "80 90 100")),
        ("torch>=3", ">=3.9", None, ("2.11.0", "13.0", "80 90 100")),
    ],
)
def test_init_takes_the_newest_torch_that_fits_with_its_cuda(tmp_path, index, requires, python, given, chosen):
    for version, cuda, minor in [("2.4.0", "12.1", 10), ("2.29.0", "13.8", 12), ("2.30.1", "13.9", 12)]:
        tag = f"cp3{minor}-cp3{minor}-manylinux_2_28_{platform.machine()}"
        needs = {"requires": [f"nvidia-cuda-runtime=={cuda}.1"], "metadata": f"Requires-Python: >=3.{minor}\n"}
        make_wheel(index, name="torch", version=version, tag=tag, **needs)
        make_wheel(index, name="nvidia_cuda_runtime", version=f"{cuda}.1", tag="py3-none-any")
    table = f'name = "ops"\nversion = "1"\nrequires-python = "{python}"\ndependencies = ["{requires}"]'
    append(tmp_path / "pyproject.toml", f"[project]\n{table}")
    api.init(tmp_path, torch=given)
    matrix = load_project(tmp_path).recipe.matrix
    assert (*matrix.torch, *matrix.cuda, " ".join(matrix.sm)) == chosen


@pytest.mark.parametrize(("given", "said"), [("2.99.0", "the index has no torch==2.99.0"), ("new", "not a version")])
def test_init_writes_nothing_for_a_torch_that_does_not_exist(tmp_path, given, said):
    append(tmp_path / "setup.py", "import torch")
    with pytest.raises(api.UsageError, match=said):
        api.init(tmp_path, torch=given)
    assert not (tmp_path / "kbuild.toml").exists()
