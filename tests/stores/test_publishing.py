"""What `publish` refuses, index servers, credentials, provenance and the page."""

import base64
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import kbuild as api
from kbuild.store.choose import storage_for
from releases import receipt
from support import ROOT, append, commit_all, git, kbuild, read_zip, replace, sha256


def refused(folder, wheels, kind=api.FailedError, **options):
    """Return the text of the error, and check that nothing was written."""
    with pytest.raises(kind) as caught:
        api.publish(wheels, store=folder, **options)
    assert not folder.exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("sm", "gpus", "untested"),
    [(90, [], "sm_90a"), (80, ["8.6"], "sm_89"), ("all", ["9.0", "12.1"], "sm_80, sm_89, sm_100f")],
)
def test_untested_code_holds_back_every_wheel_until_it_is_waived(folder, release, sm, gpus, untested):
    wheel = release(sm, tested=False)
    for gpu in gpus:
        receipt(wheel, gpu)
    assert refused(folder, [release(version="2"), wheel]).endswith(f"\n{wheel.name}: {untested}")
    api.publish(wheel, store=folder, untested="no such card")
    assert f"untested {untested}: no such card" in kbuild("store", "list", "--store", folder).stdout


def test_receipts_that_prove_nothing(folder, release):
    wheel = release(tested=False)
    receipt(wheel, "9.0", suite="cpu", qualifies=False, gpu=None)
    receipt(wheel, "9.0", suite="bounded", tests_sha256="0" * 64)
    shutil.copy(receipt(release(files={"demo/x": b""}), "9.0"), wheel.parent)
    said = kbuild("publish", wheel, "--store", folder, code=1).stderr
    assert re.search("(?s)is for other bytes.*made with other tests.*no passing receipt", said)
    assert "1 to 1000 characters" in refused(folder, wheel, api.UsageError, untested=" ")
    receipt(wheel, "9.0")
    receipt(wheel, "9.0", suite="full", verdict="fail", qualifies=False)
    assert "failed its full suite" in refused(folder, wheel, untested="anyway")


def test_the_bytes_and_the_manifest_are_checked(folder, release):
    wheel = release()
    assert "--max-size is 1.0 kB" in refused(folder, wheel, max_size="1kB")
    replace(Path(f"{wheel}.manifest.json"), '"families": ["90"]', '"families": ["80"]')
    assert "describe different builds" in refused(folder, wheel)
    shutil.copy(release(files={"demo/x": b""}), wheel)
    assert "manifest-mismatch" in refused(folder, wheel)
    Path(f"{wheel}.manifest.json").unlink()
    assert "manifest.json" in refused(folder, wheel, api.UsageError)


def test_a_dirty_tree_is_refused_until_it_is_committed(folder, project, cells):
    def build():
        return Path(api.build(project, sm=90, out=project / "dist").cells[0].path)

    git(project, "init", "-q")
    assert "has no commit" in refused(folder, build(), untested="yes")
    commit_all(project)
    append(project / "python/demo/__init__.py", "EDITED = True")
    wheel = build()
    receipt(wheel, "9.0")
    assert "changes that commit" in refused(folder, wheel)
    commit_all(project)
    assert api.publish(build(), store=folder).wheels[0].action == "published"


def test_the_default_store_and_folders_that_are_not_one(release, folder):
    wheel = release()
    assert "no kbuild store" in kbuild("store", "list", code=2).stderr
    kbuild("publish", wheel)
    assert api.store_list().store == f"{os.environ['XDG_DATA_HOME']}/kbuild/store"
    append(folder / "index.html", "mine")
    kbuild("publish", wheel, "--store", folder, code=2)
    assert [path.name for path in folder.iterdir()] == ["index.html"]
    assert "--repository-url" in kbuild("publish", wheel, "--store", "http://127.0.0.1:9/", code=2).stderr


@pytest.mark.parametrize(
    ("store", "env", "said"),
    [
        ([], {"KBUILD_STORE": ""}, "KBUILD_STORE is set and empty"),
        ([], {"KBUILD_CHANNEL": ""}, "KBUILD_CHANNEL is set and empty"),
        (["--store=s3:/wheels"], {}, "lacks a slash"),
        (["--store=s3://wheels"], {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "AWS_ENDPOINT_URL is not a URL"),
        (["--store=s3://wheels"], {"AWS_SESSION_TOKEN": "a\nb"}, "line break"),
    ],
)
def test_settings_that_went_wrong(release, store, env, said):
    loopback = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}
    assert said in kbuild("publish", release(), *store, env=loopback | env, code=2).stderr


LOGIN = {"TWINE_USERNAME": "releaser", "TWINE_PASSWORD": "open-sesame"}


def test_index_servers_get_one_variant_each(pypiserver, release, tmp_path, monkeypatch):
    ampere = pypiserver("ampere")
    hopper = pypiserver("hopper")
    wheels = [release(80), release(90)]
    urls = [f"sm80={ampere}", f"sm90={hopper}"]
    flags = [f"--repository-url={url}" for url in urls]

    def refusal(wheels, url=urls, kind=api.FailedError):
        return refused(tmp_path / "no store", wheels, kind, repository_url=url)

    assert "cannot see the GPU" in refusal(wheels, hopper)
    api.publish(wheels, repository_url=urls, dry_run=True)
    said = kbuild("publish", *wheels, *flags, env=LOGIN | {"TWINE_PASSWORD": "wrong one"}, code=1).text
    assert ("TWINE_PASSWORD" in said, "wrong one" in said) == (True, False)
    assert not [*(tmp_path / "hopper").iterdir(), *(tmp_path / "ampere").iterdir()]

    for action in ("published", "unchanged"):
        report = kbuild("publish", *wheels, *flags, "--json", env=LOGIN).json
        assert [wheel["action"] for wheel in report["wheels"]] == [action] * 2
    assert [sha256(path) for path in (tmp_path / "hopper").iterdir()] == [sha256(wheels[1])]
    assert "two variants" in refusal(release(100), hopper)
    assert "other bytes" in refusal(release(files={"demo/x": b""}))
    assert "no passing receipt" in refusal(release(version="2", tested=False))

    append(tmp_path / ".pypirc", f"[ours]\nrepository = {hopper}\nusername = releaser\npassword = open-sesame")
    kbuild("publish", release(version="2"), *flags, env={"HOME": tmp_path})
    # The store's token is not for this server, and must not take the place of the server's own login.
    append(Path(os.environ["NETRC"]), "machine 127.0.0.1 login releaser password open-sesame")
    monkeypatch.setenv("KBUILD_STORE_TOKEN", "t0ken")
    assert api.publish(release(version="3"), repository_url=urls).wheels[0].action == "published"
    assert "cannot tell" in refusal(release(version="3.0"))
    assert "did not take" in refusal(wheels[1], hopper + "{sm}")
    wrong_index = {"repository_url": hopper, "index_url": hopper + "wrong"}
    assert "cannot be checked" in refused(tmp_path / "no store", wheels[1], api.UsageError, **wrong_index)


def test_wrong_s3_credentials_reach_no_message(s3, release):
    env = {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    said = kbuild("publish", release(), "--store", s3, "--debug", env=env, code=1).text
    assert "credentials" in said
    assert not any(word in said for word in ("not-the-secret", os.environ["AWS_ACCESS_KEY_ID"]))


def test_s3_settings_come_from_a_profile(s3, s3_server, release, monkeypatch, tmp_path):
    key = os.environ["AWS_ACCESS_KEY_ID"]
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    (tmp_path / "answer").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}))
    config = Path(os.environ["AWS_CONFIG_FILE"])
    for name in ("default", "profile team", "profile wrong", "profile keyless"):
        append(config, f"[{name}]\nendpoint_url = {s3_server}\nregion = eu-west-1")
    append(config, f"[profile program]\nendpoint_url = {s3_server}\ncredential_process = cat {tmp_path / 'answer'}")
    for name, value in {"default": secret, "team": secret, "wrong": "not-the-secret"}.items():
        lines = f"[{name}]\naws_access_key_id = {key}\naws_secret_access_key = {value}"
        append(Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]), lines)

    def list_as(profile):
        monkeypatch.setenv("AWS_PROFILE", profile)
        return len(api.store_list(store=s3).wheels)

    (published,) = api.publish(release(), store=s3, public_url="https://wheels.example").wheels
    assert published.index_url.startswith("https://wheels.example/stable/_simple/")
    assert [list_as("wrong"), list_as("absent")] == [1, 1]  # The variables win over a profile.
    for name in ("AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    assert storage_for(s3)._store.config["region"] == "eu-west-1"
    assert [len(api.store_list(store=s3).wheels), list_as("team"), list_as("program")] == [1, 1, 1]
    with pytest.raises(api.FailedError, match="check the credentials") as caught:
        list_as("wrong")
    assert not any(word in str(caught.value) for word in ("not-the-secret", key))
    for profile, said in {"keyless": "keyless holds no access key", "absent": "absent. could not be found"}.items():
        with pytest.raises(api.UsageError, match=said):
            list_as(profile)
    append(config, "hunter2")
    with pytest.raises(api.UsageError, match="the AWS profile cannot be used") as caught:
        list_as("team")
    assert "hunter2" not in str(caught.value)


def test_requests_and_answers_that_get_lost_are_retried(s3, faulty_s3, release, chosen):
    faults = iter([None, "before", None, "after", None, None, None] * 1000)
    faulty_s3.fault = lambda *_: next(faults)
    api.publish(release(), store=s3)
    faulty_s3.fault = lambda *_: None
    assert (chosen(s3), api.store_check(store=s3).problems) == ("1.0 sm90", ())


def test_a_server_that_ignores_conditions_is_refused(s3, release, monkeypatch):
    from kbuild.store.objects import Objects

    put = Objects._put
    monkeypatch.setattr(Objects, "_put", lambda self, key, content, **_: put(self, key, content))
    with pytest.raises(api.CannotCheckError, match="ignores conditional writes"):
        api.publish(release(), store=s3)


@pytest.mark.parametrize("kind", [("EC", "-pkeyopt", "ec_paramgen_curve:P-256"), ("ED25519",), ("RSA",)])
def test_cosign_verifies_our_attestation(programs, toolchain, folder, release, keys, kind):
    private, public = keys(kind=kind)
    api.publish(release(), store=folder, key=private)
    (wheel,) = folder.rglob("*.whl")
    (attestation,) = folder.rglob("*.intoto.jsonl")
    assert api.verify(wheel, trust=public).wheels[0].verdict == "pass"

    def cosign(blob, key):
        offline = [toolchain.root / "opt/kbuild/bin/bwrap", "--dev-bind", "/", "/", "--unshare-net"]
        options = ["--type=slsaprovenance1", "--insecure-ignore-tlog", "--new-bundle-format=false"]
        argv = [
            programs / "cosign",
            "verify-blob-attestation",
            *options,
            "--key",
            key,
            "--signature",
            attestation,
            blob,
        ]
        return subprocess.run([*offline, *argv], capture_output=True, text=True)

    assert "Verified OK" in cosign(wheel, public).stderr
    assert cosign(release(80), public).returncode
    assert cosign(wheel, keys("other", kind)[1]).returncode


def test_verify_refuses_what_is_unsigned_or_altered(release, keys):
    private, public = keys()
    wheel = release()

    def objection(trusted=public):
        (report,) = api.verify(wheel, trust=trusted).wheels
        assert report.verdict == "fail"
        return next(finding.message for finding in report.findings if finding.code == "signature-invalid")

    assert objection() == "it is not signed"
    (attestation,) = map(Path, api.sign(wheel, key=private).attestations)
    kbuild("verify", wheel, "--trust", keys("other")[1], "--trust", public)
    assert "trusted key" in objection(keys("other")[1])
    envelope = json.loads(attestation.read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    assert any(
        "cuda-nvcc-tools" in item["name"] for item in statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    )

    shutil.copytree(release(files={"demo/evil.py": b""}).parent, wheel.parent, dirs_exist_ok=True)
    assert objection() == "it is not the file that was signed"
    statement["subject"][0]["digest"]["sha256"] = sha256(wheel)
    attestation.write_text(
        json.dumps(envelope | {"payload": base64.b64encode(json.dumps(statement).encode()).decode()})
    )
    assert "trusted key" in objection()
    assert "set and empty" in kbuild("verify", wheel, env={"KBUILD_TRUST": ""}, code=2).stderr


def test_keys_that_cannot_be_used_are_never_quoted(release, keys, tmp_path):
    private, public = keys()
    wheel = release()
    locked = tmp_path / "locked.pem"
    subprocess.run(["openssl", "pkey", "-in", private, "-aes256", "-passout", "pass:hush", "-out", locked], check=True)
    assert "KBUILD_SIGNING_PASSWORD" in kbuild("sign", wheel, "--key", locked, code=2).stderr
    kbuild("sign", wheel, "--key", locked, env={"KBUILD_SIGNING_PASSWORD": "hush"})
    assert "private key in PEM" in kbuild("sign", wheel, "--key", public, code=2).stderr
    assert "no public key" in kbuild("verify", wheel, "--trust", private, code=2).stderr
    said = kbuild("sign", wheel, env={"KBUILD_SIGNING_KEY": private.read_text()}, code=2).text
    assert private.read_text().splitlines()[1] not in said


def test_the_sbom_is_valid_cyclonedx(cells):
    (text,) = (data.decode() for name, data in read_zip(cells["90"]["path"]).items() if ".dist-info/sboms/" in name)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    (other,) = (data for name, data in read_zip(cells["80"]["path"]).items() if ".dist-info/sboms/" in name)
    assert json.loads(text)["serialNumber"] != json.loads(other)["serialNumber"]
    scopes = {part["name"]: part["scope"] for part in json.loads(text)["components"]}
    assert (scopes["torch"], scopes["libstdcxx-devel_linux-64"], scopes["cmake"]) == (
        "required",
        "required",
        "excluded",
    )


def test_in_a_real_browser_reasons_stay_text(folder, release, browse):
    reason = "</bdi><script>document.title='run'</script><img src=x onerror=alert(1)> &amp; 显卡"
    wheel = release(80, tested=False)
    api.publish([wheel, release(90)], store=folder, untested=reason)
    api.store_yank("demo", "1.0", sm=90, reason=reason, store=folder)
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(browse(folder / "index.html"))
    assert not {"script", "img"} & set(tags)
    assert texts.count(reason) == 3
    assert {f"sha256:{sha256(wheel)}", f"kbuild install demo==1.0 --store '{folder}'", "Hopper"} <= set(texts)


def test_the_sample_store_opens_whole(tmp_path, chosen, release):
    store = shutil.copytree(ROOT / "tests/samples/store-1", tmp_path / "store")
    before = json.loads((store / "stable/demo/catalog.json").read_text())["wheels"]
    assert chosen(store) == "1.0 sm90"
    api.publish(release(version="3"), store=store)
    assert json.loads((store / "stable/demo/catalog.json").read_text())["wheels"][:-1] == before
