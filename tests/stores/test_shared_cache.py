"""The cache that machines share through a store."""

import os
import shutil
from pathlib import Path

import pytest
import zstandard

from kbuild.store.choose import storage_for
from support import append, build, compiled, free_ports, kbuild, serving, sha256


@pytest.fixture
def machine(project, cold_cache, tmp_path_factory):
    """Builds the project as it is now, on a machine that has compiled nothing."""

    def run(cache, *args, **options):
        cold_cache()
        copy = tmp_path_factory.mktemp("checkout") / "demo"
        shutil.copytree(project, copy)
        result = kbuild("build", "--sm=90", "--json", "--shared-cache", cache, *args, cwd=copy, **options)
        return result.json["cells"][0] | {
            "warnings": [line for line in result.stderr.splitlines() if "warning" in line]
        }

    return run


@pytest.fixture
def filled(project, folder, cells):
    """A warm machine fills the cache in `folder` for the project as it is now, which is quicker than compiling."""
    append(project / "python/demo/__init__.py", f"# {folder}")
    cell = build(project, "--shared-cache", folder)
    assert compiled(cell) == []
    for name in ("dist", ".kbuild"):
        shutil.rmtree(project / name)
    return cell


def edit(project, number):
    append(project / "kernels/scale_add.cu", f"__device__ int edit{number} = 1;")


def test_another_machine_compiles_nothing_and_then_only_what_was_edited(machine, project, s3):
    first = machine(s3)
    second = machine(s3)
    assert compiled(first) == ["kernels/binding.cpp", "kernels/scale_add.cu"]
    assert (second["status"], second["cache"], second["files"]) == ("cached", "shared", [])
    assert sha256(second["path"]) == first["sha256"]
    edit(project, 1)
    third = machine(s3)
    assert compiled(third) == ["kernels/scale_add.cu"]
    assert third["sha256"] == build(project, "--no-cache")["sha256"]
    assert first["warnings"] + second["warnings"] + third["warnings"] == []


def test_a_warm_machine_shares_what_it_did_not_compile_and_branches_keep_their_objects(
    filled, machine, project, folder
):
    original = (project / "kernels/scale_add.cu").read_text()
    edit(project, 1)
    assert compiled(machine(folder)) == ["kernels/scale_add.cu"]
    (project / "kernels/scale_add.cu").write_text(original)
    append(project / "python/demo/__init__.py", "# two")
    back = machine(folder)
    assert (back["status"], compiled(back)) == ("built", [])


def test_read_only_writes_nothing(filled, machine, project, folder):
    before = {path: sha256(path) for path in folder.rglob("*") if path.is_file()}
    edit(project, 1)
    with serving(folder) as (url, _):
        for cell in (machine(folder, env={"KBUILD_SHARED_CACHE_READ_ONLY": "true"}), machine(url)):
            assert (compiled(cell), cell["warnings"]) == (["kernels/scale_add.cu"], [])
    assert {path: sha256(path) for path in folder.rglob("*") if path.is_file()} == before


def test_damage_is_never_used_and_is_replaced(filled, machine, project, folder):
    for path in folder.glob("_cache/1/blobs/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    second = machine(folder)
    assert (len(compiled(second)), second["sha256"]) == (2, filled["sha256"])
    assert ["does not match its hash" in line for line in second["warnings"]] == [True]
    assert machine(folder)["cache"] == "shared"
    append(project / "python/demo/__init__.py", "# one")
    assert compiled(machine(folder)) == []


def test_a_record_under_another_cells_name_is_refused(filled, project, folder, request):
    (first,) = folder.glob("_cache/1/cells/*")
    append(project / "python/demo/__init__.py", "# one")
    wanted = build(project, "--shared-cache", folder)["sha256"]
    (second,) = set(folder.glob("_cache/1/cells/*")) - {first}
    shutil.copy(first, second)
    request.getfixturevalue("cold_cache")
    again = build(project, "--shared-cache", folder)
    assert (again["status"], again["sha256"]) == ("built", wanted)


def test_an_unreachable_or_forbidden_cache_is_one_warning(project, s3, tmp_path):
    append(tmp_path / "file", "")
    for cache, env, said in (
        (f"http://user:hunter2@127.0.0.1:{free_ports(1)[0]}/", {}, "cannot be read"),
        (s3, {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "cannot be read"),
        (tmp_path / "file/below", {}, "cannot be read"),
        (tmp_path / "absent", {"KBUILD_SHARED_CACHE_READ_ONLY": 1}, "no such folder"),
    ):
        append(project / "python/demo/__init__.py", "# again")
        text = kbuild("build", "--sm=90", "--shared-cache", cache, cwd=project, env=env).text
        assert (text.count("warning: the shared cache"), said in text, "hunter2" in text) == (1, True, False)


def test_the_build_sees_no_credential_and_cannot_plant_a_file(project, s3, tmp_path):
    secret = os.urandom(16).hex()
    append(tmp_path / "secret", secret)
    # The compiler's output is replaced by a link just before kbuild reads it.
    swap = f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\nln -sf {tmp_path}/secret "$2"'
    append(project / "kernels/planted/as", swap)
    (project / "kernels/planted/as").chmod(0o755)
    append(project / "kernels/planted/a.cpp", "")
    append(project / "CMakeLists.txt", "add_library(planted OBJECT kernels/planted/a.cpp)")
    append(project / "CMakeLists.txt", "target_compile_options(planted PRIVATE -B${CMAKE_SOURCE_DIR}/kernels/planted)")
    check = "! env | grep -q 'AWS_\\|s3:'"
    append(project / "CMakeLists.txt", f'execute_process(COMMAND sh -c "{check}" COMMAND_ERROR_IS_FATAL ANY)')
    cell = build(project, "--shared-cache", s3)
    (planted,) = Path(cell["log"]).parent.rglob("a.cpp.o")
    assert secret in planted.read_text()
    storage = storage_for(s3)
    blobs = [storage.read(key).data for key in storage.keys() if "/blobs/" in key]  # noqa: SIM118
    objects = [zstandard.decompress(blob) for blob in blobs if blob.startswith(zstandard.FRAME_HEADER)]
    assert len(objects) >= 2
    assert not any(secret.encode() in data for data in (*blobs, *objects))


def test_it_can_lie_in_a_store_of_wheels(project, folder):
    kbuild("release", "--sm=90", "--store", folder, "--shared-cache", folder, "--untested=no GPU", cwd=project)
    assert list(folder.glob("_cache/1/cells/*"))
    kbuild("store", "check", "--store", folder)
