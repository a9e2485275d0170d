"""A release builds, tests, signs and publishes a wheel. Today's kbuild must be able to use all that it left."""

import base64
import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from comparing import check_keys, check_values

from kbuild.store.shared import Blob, SharedCache
from support import append, commit_all, git, kbuild, new_cache, read_zip, replace, sha256

pytestmark = [pytest.mark.toolchain, pytest.mark.torch]

SMOKE_TEST = "import pytest, demo\n@pytest.mark.smoke\ndef test_it():\n    assert demo.scale_add\n"


@dataclass(frozen=True)
class Team:
    """The folder of a team that used a release, and what that release printed with `--json`."""

    folder: Path
    wheel: str
    reports: dict


@pytest.fixture(scope="module")
def python(torch_python):
    return torch_python()


@pytest.fixture(scope="module")
def team(released, tmp_path_factory, fake_gpus, python):
    folder = tmp_path_factory.mktemp("team")
    env = fake_gpus(90) | {"KBUILD_CACHE_DIR": new_cache(tmp_path_factory.mktemp("old") / "cache")}
    reports = {}

    def run(command, *args):
        reports[command] = released.kbuild(command, *args, "--json", cwd=folder, env=env).json

    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", "team.pem"], cwd=folder, check=True)
    subprocess.run(["openssl", "pkey", "-in", "team.pem", "-pubout", "-out", "team.pub"], cwd=folder, check=True)
    shutil.copy(released.source / "recipes/fleet.toml", folder)
    run("init", "demo")
    # The template's own test needs a real GPU.
    (folder / "demo/tests/test_scale_add.py").write_text(SMOKE_TEST)
    commit_all(folder / "demo")
    run("build", "--recipe=demo", "--sm=90", "--locked", "--shared-cache=shared")
    wheel = f"dist/{reports['build']['cells'][0]['wheel']}"
    run("test", wheel, "--python", python)
    run("sign", wheel, "--key=team.pem")
    run("publish", wheel, "--store=store")
    return Team(folder, wheel, reports)


@pytest.fixture
def folder(team, tmp_path):
    """A copy of the team's folder, which a test may change."""
    return shutil.copytree(team.folder, tmp_path / "team")


def read_json(path):
    return json.loads(Path(path).read_text())


def statement_in(folder):
    (signature,) = folder.glob("*.intoto.jsonl")
    return json.loads(base64.b64decode(read_json(signature)["payload"]))


def stamp_of(wheel):
    (stamp,) = [data for name, data in read_zip(wheel).items() if name.endswith(".dist-info/kbuild.json")]
    return json.loads(stamp)


def hashes_in(folder):
    return {path.relative_to(folder).as_posix(): sha256(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "plan --recipe=demo --json",
        "plan --recipe=demo --format=github",
        "plan --recipe=demo --format=github-tests",
        "plan --recipe=demo --format=gitlab",
        "lock --recipe=demo --json",
        "inspect WHEEL --json",
        "diff WHEEL WHEEL --json",
        "verify WHEEL --strict --sm=90 --trust=team.pub --json",
        "store list --store=store --json",
        "store check --store=store --json",
    ],
)
def test_a_command_gives_the_same_answer(released, team, line):
    args = line.replace("WHEEL", team.wheel).split()
    parse = yaml.safe_load if "--format=gitlab" in args else json.loads
    old = released.kbuild(*args, cwd=team.folder)
    new = kbuild(*args, cwd=team.folder)
    check_values(parse(old.stdout), parse(new.stdout))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("verify WHEEL --fleet=fleet.toml --sm=80", 1),
        ("select demo --store=store --fleet=fleet.toml", 1),
        ("verify missing.whl", 2),
        ("test WHEEL", 3),
    ],
)
def test_a_failure_has_the_same_exit_code_and_keys(released, team, fake_gpus, line, code):
    """The values are not compared, because these reports hold messages, which may be reworded."""
    args = [*line.replace("WHEEL", team.wheel).split(), "--json"]
    options = {"cwd": team.folder, "env": fake_gpus(), "code": code}
    check_keys(released.kbuild(*args, **options).json, kbuild(*args, **options).json)


def test_init_reports_the_same_keys(team, tmp_path):
    check_keys(team.reports["init"], kbuild("init", "demo", "--json", cwd=tmp_path).json)


def test_an_old_receipt_lets_its_wheel_be_published(team, folder):
    check_keys(team.reports["publish"], kbuild("publish", "dist", "--store=other", "--json", cwd=folder).json)
    # The catalog's entry lists the receipt and the signature among the wheel's files.
    (old,) = read_json(folder / "store/stable/demo/catalog.json")["wheels"]
    (new,) = read_json(folder / "other/stable/demo/catalog.json")["wheels"]
    check_keys(old, new)
    assert list(new["files"]) == list(old["files"])

    (receipt,) = folder.glob("dist/*.receipt.json")
    receipt.unlink()
    assert "--untested" in kbuild("publish", "dist", "--store=third", cwd=folder, code=1).stderr


def test_publishing_an_old_wheel_again_changes_none_of_its_files(folder):
    before = hashes_in(folder / "store/stable/demo")
    kbuild("publish", "dist", "--store=store", cwd=folder)
    assert hashes_in(folder / "store/stable/demo") == before


def test_an_old_wheel_is_tested_and_signed_again(team, folder, python, fake_gpus):
    tested = kbuild("test", team.wheel, "--python", python, "--json", cwd=folder, env=fake_gpus(90)).json
    check_keys(team.reports["test"], tested)
    assert tested["receipt"]["qualifies"] is True
    signed = kbuild("sign", team.wheel, "--key=team.pem", "--json", cwd=folder).json
    check_keys(team.reports["sign"], signed)
    (test_result,) = signed["test_results"]
    assert hashes_in(folder / "dist").keys() == {*hashes_in(team.folder / "dist"), Path(test_result).name}
    check_values(statement_in(team.folder / "dist"), statement_in(folder / "dist"))


def test_the_signed_store_is_installed_from_only_with_its_key(team, torch_python, fake_gpus, keys):
    install = ["install", "demo", "--store=store", "--python", torch_python()]
    options = {"cwd": team.folder, "env": fake_gpus(90)}
    _, other_key = keys("other")
    assert "trusted key" in kbuild(*install, "--trust", other_key, code=1, **options).stderr
    report = kbuild(*install, "--trust=team.pub", "--json", **options).json
    assert report["installed"]["file"] == Path(team.wheel).name
    assert report["signature_checked"] is True
    assert report["imported"] == ["demo"]


def test_an_old_release_is_promoted_and_yanked(released, team, folder):
    shutil.copytree(folder / "store", folder / "twin")
    for args in (
        ["promote", "demo", "0.1.0", "--from=stable", "--to=approved"],
        ["yank", "demo", "0.1.0", "--channel=approved", "--reason=wrong results"],
    ):
        old = released.kbuild("store", *args, "--store=twin", "--json", cwd=folder).json
        check_keys(old, kbuild("store", *args, "--store=store", "--json", cwd=folder).json)
    # Each store was changed by one version, and both must now pass today's check.
    for store in ("store", "twin"):
        kbuild("store", "check", "--store", store, cwd=folder)


def test_an_old_yank_outlives_an_older_catalog_and_the_indexes_gain_upload_times(released, folder):
    catalog = folder / "store/stable/demo/catalog.json"
    older = catalog.read_bytes()
    released.kbuild("store", "yank", "demo", "0.1.0", "--reason=wrong results", "--store=store", cwd=folder)
    catalog.write_bytes(older)
    assert "yanked (wrong results)" in kbuild("store", "check", "--rebuild", "--store=store", cwd=folder).stderr
    (index,) = folder.glob("store/stable/_simple/**/demo/index.html")
    assert 'Z" data-yanked="wrong results"' in index.read_text()


def test_the_release_reads_a_store_from_which_today_deleted(released, folder):
    kbuild("publish", "dist", "--store=store", "--channel=testing", "--key=team.pem", cwd=folder)
    kbuild("store", "delete", "demo", "0.1.0", "--store=store", cwd=folder)
    listed = released.kbuild("store", "list", "--store=store", "--json", cwd=folder).json["wheels"]
    assert [wheel["channel"] for wheel in listed] == ["testing"]


@pytest.fixture(scope="module")
def rebuilt(team, tmp_path_factory):
    """Today's kbuild builds the team's next version, on a machine that has compiled nothing."""
    folder = shutil.copytree(team.folder, tmp_path_factory.mktemp("upgraded") / "team")
    replace(folder / "demo/pyproject.toml", "0.1.0", "0.2.0")
    commit_all(folder / "demo")
    env = {"KBUILD_CACHE_DIR": new_cache(tmp_path_factory.mktemp("new") / "cache")}
    args = ["--recipe=demo", "--sm=90", "--locked", "--shared-cache=shared", "--json"]
    result = kbuild("build", *args, cwd=folder, env=env)
    assert "warning" not in result.stderr
    return Team(folder, f"dist/{result.json['cells'][0]['wheel']}", {"build": result.json})


def test_the_old_recipe_and_lock_build_unchanged(team, rebuilt):
    assert git(rebuilt.folder / "demo", "status", "--porcelain") == ""
    assert rebuilt.wheel == team.wheel.replace("0.1.0", "0.2.0")
    check_keys(team.reports["build"], rebuilt.reports["build"])
    old = read_json(team.folder / f"{team.wheel}.manifest.json")
    new = read_json(rebuilt.folder / f"{rebuilt.wheel}.manifest.json")
    check_keys(old, new)
    for key in ("recipe", "cell", "torch", "python", "gpu", "platform"):
        check_values(old[key], new[key])
    check_values(old["toolchain"]["lock"], new["toolchain"]["lock"])
    check_keys(stamp_of(team.folder / team.wheel), stamp_of(rebuilt.folder / rebuilt.wheel))
    # This exits with 1 if the new wheel has lost anything that the old one had.
    kbuild("diff", team.wheel, rebuilt.wheel, cwd=rebuilt.folder)


def test_the_old_shared_cache_is_read_and_added_to(team, rebuilt, tmp_path):
    old_cache = team.folder / "shared/_cache/1"
    shared = SharedCache(rebuilt.folder / "shared", True, pytest.fail)
    (cell,) = old_cache.glob("cells/*")
    wheel = json.loads(shared.record(f"cells/{cell.name}"))["wheel"]
    assert shared.fetch(Blob(wheel["sha256"], wheel["size"]), tmp_path / "fetched")
    assert sha256(tmp_path / "fetched") == sha256(team.folder / team.wheel)

    # Today's toolchain is arranged differently, so the new build adds its own results beside the old objects.
    (objects,) = old_cache.glob("objects/*")
    assert list(rebuilt.folder.glob("shared/_cache/1/steps/*"))
    assert json.loads(shared.record(f"objects/{objects.name}")) == json.loads(objects.read_bytes().partition(b"\n")[2])


def test_a_new_wheel_joins_the_old_store(team, rebuilt, folder, torch_python, fake_gpus):
    catalog = folder / "store/stable/demo/catalog.json"
    (old_entry,) = read_json(catalog)["wheels"]
    old_files = hashes_in(folder / "store/stable/demo/0.1.0")
    wheel = rebuilt.folder / rebuilt.wheel
    kbuild("publish", wheel, "--store=store", "--key=team.pem", "--untested=no GPU", cwd=folder)
    check_values(old_entry, read_json(catalog)["wheels"][0])
    assert hashes_in(folder / "store/stable/demo/0.1.0") == old_files
    kbuild("store", "check", "--store=store", cwd=folder)

    append(folder / "hopper.toml", 'schema_version = 1\n[machines.h100]\ngpu = "H100"')
    pinned = kbuild("select", "demo==0.1.0", "--store=store", "--fleet=hopper.toml", "--json", cwd=folder).json
    assert pinned["machines"]["h100"]["file"] == Path(team.wheel).name
    # The import shows that the old template's Python code works with the guard that is generated today.
    install = ["install", "demo", "--store=store", "--trust=team.pub", "--python", torch_python(), "--json"]
    report = kbuild(*install, cwd=folder, env=fake_gpus(90)).json
    assert report["installed"]["file"] == wheel.name
    assert report["imported"] == ["demo"]
