"""What a release wrote must open in every later one. Samples are never edited: a new version gets new ones."""

import json
import runpy
import shutil

import jsonschema
import msgspec
import pytest

import kbuild
from kbuild.formats import documents
from kbuild.formats.toml import TomlFile
from kbuild.host.fleet import read_fleet
from kbuild.model.benchmark import BenchmarkResult
from kbuild.model.findings import CODES
from kbuild.model.manifest import MANIFEST_VERSION, Manifest
from kbuild.model.receipt import Receipt
from kbuild.model.recipe import Recipe
from kbuild.model.stamp import Stamp
from kbuild.planning.load import load_project
from kbuild.recipe.lockfile import read_lock, write_lock
from support import ROOT

SAMPLES = ROOT / "tests/samples"


def within(old, new):
    """Later versions may add keys, and must keep every value."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize(
    ("name", "kind"), [("manifest", Manifest), ("receipt", Receipt), ("stamp", Stamp), ("benchmark", BenchmarkResult)]
)
def test_json_samples_open_whole(name, kind):
    path = SAMPLES / f"{name}-1.json"
    notices = []
    assert within(
        json.loads(path.read_text()), json.loads(documents.encode(documents.read(path, kind, 1, notices.append)))
    )
    assert notices == []
    jsonschema.validate(json.loads(path.read_text()), json.loads((ROOT / f"manifests/{name}.schema.json").read_text()))


@pytest.mark.parametrize("name", ["recipe-1.toml", "recipe-1-pep517.toml", "recipe-1-tilelang.toml"])
def test_recipe_samples_open_whole(project, name):
    shutil.copy(SAMPLES / name, project / "kbuild.toml")
    recipe = load_project(project).recipe
    assert within(msgspec.toml.decode((SAMPLES / name).read_bytes()), json.loads(documents.encode(recipe)))


def test_other_toml_samples_open_whole(project):
    assert read_fleet(SAMPLES / "fleet-1.toml").machines["h100"].torch == "2.11.0+cu130"
    write_lock(project / "copy.lock", read_lock(SAMPLES / "lock-1.lock"))
    assert within(
        *(msgspec.toml.decode(path.read_bytes()) for path in (SAMPLES / "lock-1.lock", project / "copy.lock"))
    )


@pytest.mark.parametrize(
    ("running", "needed", "warns"), [("0.1.0", "0.2", True), ("0.2.0.dev3", "0.2.0", False), ("0.10.0", "0.9.1", False)]
)
def test_a_manifest_for_a_later_kbuild(monkeypatch, running, needed, warns):
    monkeypatch.setattr(documents, "__version__", running)
    manifest = json.loads((SAMPLES / "manifest-1.json").read_text()) | {"min_kbuild_version": needed, "new_key": 1}
    notices = []

    def read():
        return documents.decode(json.dumps(manifest).encode(), Manifest, MANIFEST_VERSION, "file", notices.append)

    assert read().cell.sm == "90"
    assert [notice.warning for notice in notices] == [True] * warns
    manifest["wheel"] = "of another shape"
    with pytest.raises(kbuild.CannotCheckError if warns else kbuild.FailedError):
        read()


@pytest.mark.parametrize(
    ("text", "where", "message"),
    [
        ("[build.env]\ncuda = 'x'\n[matrix]\n\ncuda = 'x'", ":5: matrix.cuda[0]", "bad value"),
        ("[matrix]\nsm = [\n90,\n]\ncuda = [\n13.0,\n'x',\n]", ":5: matrix.cuda[1]", "bad value"),
        ("# jobs = 1\nbuild.jobs = true", ":2: build.jobs", "bad value"),
        ("[[waivers]]\ncode = 'rpath-leak'\nreason = 'x'\n[build]\n[[waivers]]", ":5: waivers[1].code", "missing"),
        ("[families.sm_90]\narchs = 90\n[families.90]\narchs = 90", ":3: families.90", "given twice"),
        ("[tilelang.kernels.a]\nfactory = 'a:b'\nargs.x = inf", ":3: tilelang.kernels.a.args.x", "bad value"),
        ('[build.env]\nA = "\\u0000"', ":2: build.env.A", "bad value"),
        ("build = 1", ":1: build", "bad value"),
    ],
)
def test_a_toml_error_names_its_line(tmp_path, text, where, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(kbuild.UsageError, match=message) as caught:
        TomlFile(tmp_path / "r.toml", "recipe").decode(Recipe, 1)
    assert caught.value.where == f"{tmp_path / 'r.toml'}{where}"


def test_numbers_and_text_stand_in_for_each_other(tmp_path):
    text = "build.jobs = '4'\nbuild.env.A = 1.50\n[tilelang.kernels.a]\nfactory = 'a:b'\nargs.x = [1.5, '2']"
    (tmp_path / "r.toml").write_text(text)
    recipe = TomlFile(tmp_path / "r.toml", "recipe").decode(Recipe, 1)
    assert (recipe.build.jobs, recipe.build.env) == (4, {"A": "1.50"})
    assert recipe.tilelang.kernels["a"].args == {"x": [1.5, "2"]}


def test_schemas_and_reference_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        # How a schema is laid out varies with msgspec's version, so only its keys are compared.
        if path.suffix == ".json":
            old, new = (
                {name: list(kind.get("properties", ())) for name, kind in json.loads(data)["$defs"].items()}
                for data in (path.read_text(), text)
            )
            assert old == new, "run `make generated`"
        else:
            assert path.read_text() == text, "run `make generated`"


def test_every_code_is_explained():
    page = (ROOT / "docs/findings.md").read_text()
    assert [code for code in CODES if f"| `{code}` |" not in page] == []


def test_this_repositorys_release_opens_and_its_receipt_is_of_the_sm90_wheel():
    def read(pattern, kind):
        return [documents.read(path, kind, 1, pytest.fail) for path in ROOT.glob(f"manifests/*.whl{pattern}")]

    manifests = {manifest.cell.sm: manifest for manifest in read(".manifest.json", Manifest)}
    (receipt,) = read(".*.receipt.json", Receipt)
    assert {sm: found.source.dirty for sm, found in manifests.items()} == {"80": False, "90": False, "100": False}
    assert (receipt.wheel, receipt.tests_sha256) == (manifests["90"].wheel, manifests["90"].tests.sha256)
    assert (receipt.qualifies, receipt.gpu.capability) == (True, "9.0")
    coverage = receipt.coverage
    assert 0 < coverage.ran == coverage.total - sum(map(len, coverage.missed.values()))
    (timed,) = read(".*.benchmark.json", BenchmarkResult)
    assert (timed.new, timed.tests_sha256, timed.with_verdict("slower")) == (receipt.wheel, receipt.tests_sha256, [])
