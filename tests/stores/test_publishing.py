"""What `publish` refuses, index servers, credentials, provenance and the page."""

import base64
import http.server
import json
import os
import shutil
import subprocess
import threading
from html.parser import HTMLParser
from pathlib import Path

import pytest
import requests
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import kbuild as api
from releases import receipt
from support import ROOT, append, build, commit_all, git, kbuild, read_zip, replace, sha256


def refused(folder, *args, code=1):
    said = kbuild("publish", *args, "--store", folder, code=code).stderr
    assert not folder.exists()
    return said


@pytest.mark.parametrize(
    ("sm", "gpus", "untested"),
    [
        (90, [], "sm_90a"),
        (80, ["9.0"], "sm_80, sm_89"),
        (80, ["8.0"], "sm_89"),
        (80, ["8.9"], "sm_80"),
        (80, ["8.6"], "sm_89"),
        (100, ["10.3"], "sm_120f"),
        ("all", ["9.0", "12.1"], "sm_80, sm_89, sm_100f"),
    ],
)
def test_a_pass_counts_only_for_the_code_that_its_gpu_loads(folder, release, sm, gpus, untested):
    wheel = release(sm, tested=False)
    for gpu in gpus:
        receipt(wheel, gpu)
    assert f"{wheel.name}: {untested}\n" in refused(folder, release(version="2"), wheel)
    kbuild("publish", wheel, "--store", folder, "--untested", "no such card")
    assert f"untested {untested}: no such card" in kbuild("store", "list", "--store", folder).stdout


def test_receipts_that_prove_nothing(folder, release):
    wheel = release(tested=False)
    receipt(wheel, "9.0", suite="cpu", qualifies=False, gpu=None)
    shutil.copy(receipt(release(files={"demo/x": b""}), "9.0"), wheel.parent)
    assert "is for other bytes" in refused(folder, wheel)
    assert "1 to 1000 characters" in refused(folder, wheel, "--untested", " ", code=2)
    receipt(wheel, "9.0")
    receipt(wheel, "9.0", suite="full", verdict="fail", qualifies=False)
    assert "failed its full suite" in refused(folder, wheel, "--untested", "anyway")


def test_the_bytes_and_the_manifest_are_checked(folder, release):
    wheel = release()
    assert "--max-size is 1.0 kB" in refused(folder, wheel, "--max-size=1kB")
    replace(Path(f"{wheel}.manifest.json"), '"families": ["90"]', '"families": ["80"]')
    assert "what its manifest does" in refused(folder, wheel)
    shutil.copy(release(files={"demo/x": b""}), wheel)
    assert "manifest-mismatch" in refused(folder, wheel)
    Path(f"{wheel}.manifest.json").unlink()
    assert "manifest.json" in refused(folder, wheel, code=2)


def test_a_dirty_tree_is_refused_until_it_is_committed(folder, project, toolchain):
    git(project, "init", "-q")
    assert "has no commit" in refused(folder, build(project)["path"], "--untested=yes")
    commit_all(project)
    append(project / "python/demo/__init__.py", "EDITED = True")
    wheel = Path(build(project)["path"])
    receipt(wheel, "9.0")
    assert "changes that commit" in refused(folder, wheel)
    commit_all(project)
    kbuild("publish", build(project)["path"], "--store", folder)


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


def test_index_servers_get_one_variant_each(pypiserver, release, tmp_path):
    ampere, hopper = pypiserver("ampere"), pypiserver("hopper")
    wheels, urls = [release(80), release(90)], [f"--repository-url=sm80={ampere}", f"--repository-url=sm90={hopper}"]
    said = kbuild("publish", *wheels, "--repository-url", hopper, env=LOGIN, code=1).stderr
    assert "cannot see the GPU" in said
    kbuild("publish", *wheels, *urls, "--dry-run", env=LOGIN)
    said = kbuild("publish", *wheels, *urls, env=LOGIN | {"TWINE_PASSWORD": "wrong one"}, code=1).text
    assert ("TWINE_PASSWORD" in said, "wrong one" in said) == (True, False)
    assert not [*(tmp_path / "hopper").iterdir(), *(tmp_path / "ampere").iterdir()]

    for action in ("published", "unchanged"):
        report = kbuild("publish", *wheels, *urls, "--json", env=LOGIN).json
        assert [each["action"] for each in report["wheels"]] == [action] * 2
    assert [sha256(path) for path in (tmp_path / "hopper").iterdir()] == [sha256(wheels[1])]
    assert "two variants" in kbuild("publish", release(100), "--repository-url", hopper, env=LOGIN, code=1).stderr
    assert "other bytes" in kbuild("publish", release(files={"demo/x": b""}), *urls, env=LOGIN, code=1).stderr
    assert "no passing receipt" in kbuild("publish", release(version="2", tested=False), *urls, code=1).stderr

    append(tmp_path / ".pypirc", f"[ours]\nrepository = {hopper}\nusername = releaser\npassword = open-sesame")
    kbuild("publish", release(version="2"), *urls, env={"HOME": tmp_path})
    # The store's token is not for this server, and must not take the place of its own login.
    append(Path(os.environ["NETRC"]), "machine 127.0.0.1 login releaser password open-sesame")
    kbuild("publish", release(version="3"), *urls, env={"KBUILD_STORE_TOKEN": "t0ken"})
    assert "cannot tell" in kbuild("publish", release(version="3.0"), *urls, code=1).stderr
    assert "cannot be checked" in kbuild("publish", wheels[1], f"--repository-url={hopper}{{sm}}", code=2).stderr


def test_s3_credentials_come_from_a_profile_and_reach_no_message(s3, release, monkeypatch):
    wheel, secret = release(), os.environ["AWS_SECRET_ACCESS_KEY"]
    said = kbuild(
        "publish", wheel, "--store", s3, "--debug", env={"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, code=1
    ).text
    assert "credentials" in said
    assert not any(word in said for word in ("not-the-secret", os.environ["AWS_ACCESS_KEY_ID"]))
    profile = f"[team]\naws_access_key_id = {os.environ['AWS_ACCESS_KEY_ID']}\naws_secret_access_key = {secret}"
    append(Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]), profile)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    report = kbuild(
        "publish", wheel, "--store", s3, "--public-url=https://wheels.example", "--json", env={"AWS_PROFILE": "team"}
    )
    assert report.json["wheels"][0]["index_url"].startswith("https://wheels.example/stable/_simple/")
    assert "holds no access key" in kbuild("store", "list", "--store", s3, env={"AWS_PROFILE": "sso"}, code=2).stderr


@pytest.fixture
def faulty_s3(s3, s3_server, monkeypatch):
    """Puts a proxy before the server. `fault` may change a request's headers, or name when it is to fail."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), dict(self.headers)
            when = proxy.fault(self.command, headers)
            answer = when != "before" and requests.request(
                self.command, s3_server + self.path, data=body, headers=headers
            )
            self.send_response(503 if when else answer.status_code)
            for name, value in ({"Content-Length": 0} if when else answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if when else answer.content)

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
        proxy.shutdown()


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
    kbuild("publish", release(), "--store", folder, "--key", private)
    (wheel,), (attestation,) = folder.rglob("*.whl"), folder.rglob("*.intoto.jsonl")
    kbuild("verify", wheel, "--trust", public)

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
    (private, public), wheel = keys(), release()

    def objection(trusted=public):
        findings = kbuild("verify", wheel, "--trust", trusted, "--json", code=1).json["wheels"][0]["findings"]
        return next(each["message"] for each in findings if each["code"] == "signature-invalid")

    assert objection() == "it is not signed"
    (attestation,) = map(Path, api.sign(wheel, key=private).attestations)
    kbuild("verify", wheel, "--trust", keys("other")[1], "--trust", public)
    assert "trusted key" in objection(keys("other")[1])
    envelope = json.loads(attestation.read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    assert any(
        "cuda-nvcc-tools" in each["name"] for each in statement["predicate"]["buildDefinition"]["resolvedDependencies"]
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
    (private, public), wheel, locked = keys(), release(), tmp_path / "locked.pem"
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
    scopes = {each["name"]: each["scope"] for each in json.loads(text)["components"]}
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
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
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
