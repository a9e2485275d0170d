"""The caches' keys cover the code that can change a wheel, and no other."""

import shutil

import grimp
import pytest

from kbuild.workspace import fingerprint
from kbuild.workspace.fingerprint import PACKAGE, can_change_a_wheel
from support import append

# The build code calls these, but nothing that they return goes into a wheel, other than through the key's other parts.
HARMLESS = (
    "kbuild.errors",
    "kbuild.model.events",
    "kbuild.model.findings",
    "kbuild.model.receipt",
    "kbuild.model.recipe",
    "kbuild.checks.",
    "kbuild.host.",
    "kbuild.store.shared",
    "kbuild.formats.toml",
    "kbuild.recipe.find",
    "kbuild.backends.causes",
    "kbuild.recipe.resolve",
    "kbuild.compiling.report",
    "kbuild.backends.pep517.causes",
    "kbuild.cluster.",
    "kbuild.compiling.remote",
    "kbuild.compiling.timeline",
    "kbuild.model.kernels",
    "kbuild.wheel.kernels",
    "kbuild.workspace.steps.advice",
)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("cli/options.py", set()),
        ("model/recipe.py", set()),
        ("commands/build.py", set()),
        ("store/catalogs.py", set()),
        ("checks/gpu_code.py", {"checks"}),
        ("shipped/Kbuild.cmake", {"digest"}),
        ("shipped/guard.py", {"digest"}),
        ("wheel/writer.py", {"digest"}),
        ("frameworks/a_new_one.py", {"digest"}),
    ],
)
def test_what_an_edit_changes(tmp_path, monkeypatch, file, changes):
    copy = shutil.copytree(PACKAGE, tmp_path / "kbuild", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fingerprint, "PACKAGE", copy)
    before = fingerprint.this_kbuild.__wrapped__()
    append(copy / file, "# edited")
    after = fingerprint.this_kbuild.__wrapped__()
    assert {name for name in ("digest", "checks") if getattr(before, name) != getattr(after, name)} == changes


def test_the_build_code_uses_nothing_that_the_key_leaves_out():
    def counts(module):
        return can_change_a_wheel(module.removeprefix("kbuild.").replace(".", "/") + ".py")

    graph = grimp.build_graph("kbuild", cache_dir=None)
    modules = [module for module in graph.modules if not graph.find_children(module) and counts(module)]
    used = {(module, other) for module in modules for other in graph.find_modules_directly_imported_by(module)}
    assert len(modules) > 50
    assert sorted(pair for pair in used if not counts(pair[1]) and not pair[1].startswith(HARMLESS)) == []


def test_every_file_that_is_left_out_exists():
    names = (*fingerprint._CANNOT_CHANGE_A_WHEEL, *fingerprint._CHECKS, *fingerprint._CHECKS_THAT_BUNDLE)
    assert [name for name in names if not list(PACKAGE.glob(name.rstrip("/") + "*"))] == []
