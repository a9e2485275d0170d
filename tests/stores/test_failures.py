"""What a store does with a wheel that has failed a suite, before and after it is published."""

import shlex

import pytest

import kbuild as api
from releases import receipt, replace_tests
from support import kbuild

FAILED = {"suite": "full", "verdict": "fail", "qualifies": False, "problems": ["test_it failed"]}
LATER = "2099-01-01T00:00:00+00:00"


def test_a_waived_failure_is_shown_wherever_the_wheel_is(folder, release):
    wheel = release(tested=False)
    receipt(wheel, "9.0", **FAILED)
    reason = "<b>a bad riser</b>"
    assert (
        reason in kbuild("publish", wheel, "--store", folder, "--channel=testing", f"--waive-failures={reason}").stdout
    )
    api.store_promote("demo", "1.0", source="testing", store=folder)
    assert reason in kbuild("store", "list", "--store", folder).stdout
    assert f"which was waived: {reason}" in kbuild("select", "demo", "--store", folder, *fleet(folder)).stderr
    assert "waived: &lt;b&gt;a bad riser" in (folder / "index.html").read_text()
    assert len(list(folder.glob("stable/**/*.full.sm90.*.receipt.json"))) == 1
    assert api.store_check(store=folder).problems == ()


def fleet(folder, gpu="H100"):
    path = folder.parent / f"{gpu}.toml"
    path.write_text(f'[machines.ours]\ngpu = "{gpu}"')
    return "--fleet", path


def test_a_failure_after_publishing_is_recorded_and_outlives_its_receipt(folder, release):
    wheel = release()
    api.publish(wheel, store=folder, channel="testing")
    with pytest.raises(api.UsageError, match="no receipt of a failure"):
        api.store_record_failure(wheel, store=folder)
    failure = receipt(wheel, "9.0", **FAILED)
    assert (
        "kbuild store record-failure" in kbuild("publish", wheel, "--store", folder, "--channel=testing", code=1).stderr
    )

    said = kbuild("store", "record-failure", wheel, "--store", folder)
    assert "failed its full suite on GPU 9.0" in said.stdout
    assert "failed a test" in (folder / "index.html").read_text()
    failure.unlink()
    with pytest.raises(api.FailedError, match="failed its full suite"):
        api.store_promote("demo", "1.0", source="testing", store=folder)
    receipt(wheel, "9.0", suite="full", finished_at=LATER, torch="2.12.0")
    with pytest.raises(api.FailedError, match="failed its full suite"):
        api.publish(wheel, store=folder, untested="no excuse")

    kbuild(*shlex.split(said.stderr.partition("run: kbuild ")[2]))
    assert "failed its full suite" in api.store_list(store=folder).wheels[0].yanked
    receipt(wheel, "9.0", suite="full", finished_at=LATER)
    api.publish(wheel, store=folder, channel="testing")
    assert api.store_list(store=folder).wheels[0].failures == ()
    assert api.store_check(store=folder).problems == ()


def test_only_a_published_wheel_can_be_recorded(folder, release):
    api.publish(release(), store=folder)
    other = release(version="2")
    receipt(other, "9.0", **FAILED)
    with pytest.raises(api.FailedError, match="does not have these bytes"):
        api.store_record_failure(other, store=folder)


def test_a_pass_does_not_count_once_a_test_is_added(folder, release):
    wheel = release()
    replace_tests(wheel, "def test_new(): assert False")
    with pytest.raises(api.FailedError, match="no passing receipt"):
        api.publish(wheel, store=folder)


def test_a_machine_that_cannot_be_judged_excuses_nothing(folder, release):
    wheel = release(tested=False)
    for gpu in ("H100", "Z9000"):
        with pytest.raises(api.FailedError, match="no passing receipt"):
            api.publish(wheel, store=folder, fleet=fleet(folder, gpu)[1])
    assert api.publish(wheel, store=folder, fleet=fleet(folder, "A100")[1]).wheels[0].untested == ("sm_90a",)
