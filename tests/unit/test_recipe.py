import codecs

import pytest

import kbuild
from kbuild.model.forms import parse_size
from kbuild.planning.load import load_project
from support import ROOT, append


def load(project, text):
    (project / "kbuild.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_project(project).recipe


def test_defaults(project):
    recipe = load(project, "")
    assert (recipe.matrix.sm, recipe.matrix.cuda, recipe.matrix.torch) == (("80", "90", "100"), ("13.0",), ("2.11.0",))
    assert (recipe.build.abi, recipe.build.torch_target) == ("stable", "2.10")
    assert recipe.project.packages == ("python/demo",)
    assert recipe.tests.suites["bounded"].args == ("-m", "smoke or bounded")


@pytest.mark.parametrize(
    "sm", ["90", '"90"', "9.0", '"SM_90"', '"Sm90A"', '"h100"', '["H200", 90]', '"NVIDIA H100 PCIe"']
)
def test_spellings_of_a_family(project, sm):
    assert load(project, f"[matrix]\nsm = {sm}").matrix.sm == ("90",)


@pytest.mark.parametrize(
    "encode",
    [lambda t: t.replace("\n", "\r\n").encode(), lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")],
    ids=["crlf", "bom", "utf-16"],
)
def test_as_windows_saves_it(project, encode):
    text = (project / "kbuild.toml").read_text()
    assert load(project, encode(text)) == load(project, text)


def test_versions_without_quotes_keep_their_zeros(project):
    recipe = load(project, "[matrix]\ncuda = 13.0\npython = [3.10]\n[build]\ntorch_target = 2.10")
    assert (recipe.matrix.cuda, recipe.matrix.python, recipe.build.torch_target) == (("13.0",), ("3.10",), "2.10")


@pytest.mark.parametrize(
    ("text", "where", "fix"),
    [
        ("[matrix]\nsm = 90\ncudaa = '13.0'", ":3: matrix.cudaa", "did you mean 'cuda'?"),
        ("[wheel]\nmax-size = '1 MB'", ":2: wheel.max-size", "did you mean 'max_size'?"),
        ("[wheels]", ":1: wheels", "did you mean 'wheel'?"),
        ("cuda = '13.0'", ":1: cuda", "belongs under [matrix]"),
        ("[build]\nabi = 'stabel'", ":2: build.abi", "did you mean 'stable'?"),
        ("[build]\njobs = 0", "build.jobs", "a whole number from 1"),
        ("[build]\nimage = 'manylinux:latest'", "build.image", "pinned by digest"),
        ("[matrix]\ntorch = 2.11", "matrix.torch[0]", "such as 2.11.0"),
        ("[matrix]\ntorch = '2.9.1'", "matrix.torch", "lower build.torch_target"),
        ("[matrix]\nsm = []", "matrix.sm", "at least one"),
        ("[matrix]\nsm = [90, 75]", "matrix.sm[1]", "define it under [families]"),
        ("[matrix]\nsm = 'hoper'", "matrix.sm[0]", "did you mean 'hopper'?"),
        ("[matrix]\nexclude = [{cuda = '12.8'}]", "matrix.exclude[0].cuda", "13.0"),
        ("[wheel]\nguard = 'yes'", "wheel.guard", "true or false"),
        ("[wheel]\nmax_size = 'big'", "wheel.max_size", "50 MB"),
        ("[tests]\nkernel_coverage = 0.8", "tests.kernel_coverage", "write 80"),
        ("[tests]\nkernel_coverage = 80\nobserve_kernels = false", "tests.kernel_coverage", "remove one"),
        ("[tests.benchmarks]\ntolerance = nan", "tests.benchmarks.tolerance", "a percentage from 0 to 100"),
        ('[tests.benchmarks]\npath = "../speed"', "tests.benchmarks.path", 'write path = "benchmarks"'),
        ('[[accepted_regressions]]\nkind = "spill"\nversion = "next"\nreason = "x"', "version", "name one release"),
        ("[tests.suites.smok]", "tests.suites.smok", "did you mean 'smoke'?"),
        ("[tests]\npath = '../x'", "tests.path", "from project.path"),
        ("[[waivers]]\ncode = 'rpath-leak'", "waivers[0].reason", "add reason"),
        ("[[waivers]]\ncode = 'rpath-leak'\nreason = ' '", "waivers[0].reason", "some text"),
        ("[[waivers]]\ncode = 'symbol-version'\nreason = 'x'", ":2: waivers[0].code", "partial-sm"),
        ("[project]\npackages = ['nowhere']", "project.packages", "__init__.py"),
        ("[matrix]\ntorch = 2.11.0", "kbuild.toml", "straight quotes"),
        (b"# caf\xe9", "kbuild.toml:1", "UTF-8"),
    ],
)
def test_errors_name_the_file_the_key_and_the_fix(project, text, where, fix):
    with pytest.raises(kbuild.UsageError) as caught:
        load(project, text)
    assert "kbuild.toml" in caught.value.where
    assert where in caught.value.where
    assert fix in caught.value.fix


def test_a_newer_format_cannot_be_checked(project):
    with pytest.raises(kbuild.CannotCheckError, match="upgrade kbuild"):
        load(project, "schema_version = 2\nnew_key = 1")


def test_recipe_in_pyproject(project):
    (project / "kbuild.toml").unlink()
    append(project / "pyproject.toml", "[tool.kbuild.matrix]\nsm = 80")
    found = load_project(project)
    assert (found.recipe.matrix.sm, found.lock_path) == (("80",), project / "kbuild.lock")


def test_pyproject_points_at_this_repositorys_recipe():
    found = load_project(ROOT)
    assert (found.folder, found.lock_path) == (ROOT / "csrc", ROOT / "recipes" / "kernels.lock")


def test_env_from_the_command_line_beats_the_recipe(project):
    load(project, "[build.env]\nA = 1\nB = 'recipe'")
    assert load_project(project, {"B": "flag"}).recipe.build.env == {"A": "1", "B": "flag"}


def test_sizes():
    assert [parse_size(size) for size in ("12", "50 MB", "1.5GiB", "2k")] == [12, 50_000_000, 3 << 29, 2000]
