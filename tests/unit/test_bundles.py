"""The rule for which receipts count, which `publish` and `release` share."""

import json
import shutil

import msgspec
import pytest
from msgspec.structs import replace

from kbuild.bundles.bundle import Bundle
from kbuild.bundles.evidence import read_evidence
from kbuild.model.events import ignore
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import Counts, Coverage, GpuCode, Receipt
from support import ROOT

MANIFEST = msgspec.json.decode((ROOT / "tests/samples/manifest-1.json").read_bytes(), type=Manifest)
HOPPER = GpuCode(["90a"], [])
OTHER = "0" * 64


@pytest.fixture
def bundle(tmp_path):
    return Bundle(tmp_path / MANIFEST.wheel.file, MANIFEST)


def add_receipt(bundle, capability="9.0", **changes):
    """Start from a receipt that an earlier kbuild wrote on an H100, and address it to this bundle."""
    document = json.loads((ROOT / "tests/samples/receipt-1.json").read_text())
    document |= {"wheel": msgspec.to_builtins(MANIFEST.wheel), "tests_sha256": MANIFEST.tests.sha256, "suite": "smoke"}
    document["gpu"]["capability"] = capability
    document |= changes
    path = bundle.path.with_name(f"{bundle.path.name}.{document['suite']}.{capability}.receipt.json")
    path.write_text(json.dumps(document))
    return path


def test_a_pass_is_kept_byte_for_byte_under_its_usual_name(bundle):
    path = add_receipt(bundle)
    evidence = read_evidence(bundle, HOPPER, "smoke", ignore)
    assert (list(evidence.passes), evidence.failures) == (["90a"], [])
    assert evidence.files == {f"{MANIFEST.wheel.file}.smoke.sm90.receipt.json": path.read_bytes()}


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"wheel": {"file": MANIFEST.wheel.file, "sha256": OTHER, "size": 1}}, "is for other bytes"),
        ({"wheel": {"file": "other.whl", "sha256": MANIFEST.wheel.sha256, "size": 1}}, "is for other bytes"),
        ({"tests_sha256": OTHER}, "was made with other tests"),
        ({"suite_args": ["-k", "easy"]}, "was made with other arguments for the smoke suite"),
        ({"counts": {"skipped": 3}}, None),
        ({"qualifies": False}, None),
        ({"gpu": None}, None),
        ({"suite": "cpu"}, None),
        ({"suite": "invented"}, None),
        ({"capability": "8.0"}, None),
    ],
)
def test_passes_that_do_not_count(bundle, changes, warning):
    path = add_receipt(bundle, **changes)
    notices = []
    evidence = read_evidence(bundle, HOPPER, "smoke", notices.append)
    assert (evidence.passes, evidence.files, evidence.failures) == ({}, {}, [])
    expected = [f"{path.name} {warning}, so it does not count"] if warning else []
    assert [notice.text for notice in notices] == expected


@pytest.mark.parametrize(
    ("suite", "counts_for"),
    [("smoke", ["smoke"]), ("bounded", ["smoke", "bounded"]), ("full", ["smoke", "bounded", "full"])],
)
def test_a_suite_stands_for_the_smaller_ones(bundle, suite, counts_for):
    add_receipt(bundle, suite=suite)
    minimums = ("smoke", "bounded", "full")
    assert [name for name in minimums if read_evidence(bundle, HOPPER, name, ignore).passes] == counts_for


@pytest.mark.parametrize(
    ("sass", "ptx", "capability", "tested"),
    [
        (["80", "89"], [], "9.0", []),
        (["80", "89"], [], "8.0", ["80"]),
        (["80", "89"], [], "8.6", ["80"]),
        (["80", "89"], [], "8.9", ["89"]),
        (["100f", "120f"], [], "10.3", ["100f"]),
        (["80", "89", "90a", "100f", "120f"], [], "12.1", ["120f"]),
        (["80"], ["90"], "10.0", ["90"]),
    ],
)
def test_a_pass_counts_only_for_the_code_that_its_gpu_loads(bundle, sass, ptx, capability, tested):
    add_receipt(bundle, capability)
    assert list(read_evidence(bundle, GpuCode(sass, ptx), "smoke", ignore).passes) == tested


@pytest.mark.parametrize(
    ("changes", "held_back"),
    [
        ({}, ["89"]),
        ({"suite": "full"}, ["89"]),
        ({"tests_sha256": OTHER}, ["89"]),
        ({"suite": "cpu", "gpu": None}, ["80", "89"]),
        ({"wheel": {"file": MANIFEST.wheel.file, "sha256": OTHER, "size": 1}}, []),
    ],
)
def test_a_failure_of_these_bytes_stands_beside_any_pass(bundle, changes, held_back):
    code = GpuCode(["80", "89"], [])
    add_receipt(bundle, "8.9", suite="bounded")
    add_receipt(bundle, "8.9", verdict="fail", qualifies=False, **changes)
    evidence = read_evidence(bundle, code, "bounded", ignore)
    assert [arch for arch in code.archs if evidence.failures_of(arch)] == held_back
    assert len(evidence.failures) == bool(held_back)


SAMPLE = msgspec.json.decode((ROOT / "tests/samples/receipt-1.json").read_bytes(), type=Receipt)


def run(verdict, minute, **changes):
    counts = Counts(passed=2) if verdict == "pass" else Counts(passed=1, failed=1)
    receipt = replace(SAMPLE, wheel=MANIFEST.wheel, tests_sha256=MANIFEST.tests.sha256, suite="smoke", counts=counts)
    finished_at = f"2027-01-01T00:{minute:02}:00+00:00"
    return replace(receipt, verdict=verdict, qualifies=verdict == "pass", finished_at=finished_at, **changes)


def standing(bundle):
    return len(read_evidence(bundle, HOPPER, "smoke", ignore).failures)


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    ("changes", "stands"),
    [
        ({}, False),
        ({"tests_sha256": OTHER, "counts": Counts(passed=1)}, False),
        ({"counts": Counts(passed=1, skipped=1)}, True),
        ({"torch": "2.10.0+cu130"}, True),
        ({"python": "3.10.1"}, True),
        ({"suite": "bounded"}, True),
        ({"gpu": replace(SAMPLE.gpu, name="NVIDIA H20")}, True),
        ({"gpu": replace(SAMPLE.gpu, driver="595.1")}, True),
    ],
)
def test_a_failure_stands_until_the_same_suite_passes_in_the_same_conditions(
    bundle, tmp_path_factory, changes, stands, elsewhere
):
    """A pass from elsewhere is copied over the bundle's files, as CI does with the receipts of its jobs."""
    bundle.add_receipt(run("fail", 1))
    other = Bundle(tmp_path_factory.mktemp("other") / bundle.path.name, MANIFEST) if elsewhere else bundle
    path = other.add_receipt(run("pass", 2, **changes))
    if elsewhere:
        shutil.copy(path, bundle.path.parent)
    assert standing(bundle) == stands
    assert len(read_evidence(bundle, HOPPER, "smoke", ignore).passed) == 1


def test_an_earlier_pass_clears_nothing(bundle):
    bundle.add_receipt(run("fail", 2))
    add_receipt(bundle, **msgspec.to_builtins(run("pass", 1)))
    assert standing(bundle) == 1


def test_the_usual_name_has_the_latest_run_and_no_other_run_is_lost(bundle):
    usual = bundle.path.with_name(run("fail", 1).file_name)
    usual.write_bytes(msgspec.json.encode(run("fail", 1, torch="2.10.0")))  # kbuild 0.1.0 kept a failure only here.
    for minute, torch in enumerate(["2.11.0", "2.12.0", "2.12.0"], 2):
        assert bundle.add_receipt(run("pass", minute, torch=torch)) == usual
    evidence = read_evidence(bundle, HOPPER, "smoke", ignore)
    assert [kept.receipt.torch for kept in (*evidence.passed, *evidence.failures)] == ["2.12.0", "2.11.0", "2.10.0"]
    assert (evidence.files[usual.name], len(evidence.files)) == (usual.read_bytes(), 2)


@pytest.mark.parametrize(
    ("coverage", "counts"),
    [
        (Coverage(ran=4, total=5), True),
        (Coverage(ran=79, total=100), False),
        (Coverage(ran=9), False),
        (Coverage(not_observed="no CUPTI"), False),
        (None, False),
    ],
)
def test_a_share_of_kernels_is_demanded_of_earlier_receipts_too(bundle, coverage, counts):
    bundle.add_receipt(run("pass", 1, coverage=coverage))
    recipe = replace(MANIFEST.recipe, tests=replace(MANIFEST.recipe.tests, kernel_coverage=80))
    demanding = Bundle(bundle.path, replace(MANIFEST, recipe=recipe))
    assert bool(read_evidence(demanding, HOPPER, "smoke", ignore).passes) == counts
    assert read_evidence(bundle, HOPPER, "smoke", ignore).passes
