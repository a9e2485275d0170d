"""Small projects with the shapes that real libraries have. None uses torch, which would only make them slower."""

import io
import tarfile

import pytest
from mirrors import publish

import kbuild as api
from kbuild.inputs.rootfs import installed_toolchain
from kbuild.model.events import ignore
from kbuild.planning.load import load_project
from kbuild.recipe.lockfile import read_lock
from support import append, build, commit_all, git, kbuild, read_zip, replace

pytestmark = [pytest.mark.toolchain, pytest.mark.network]

KERNEL = "__global__ void fill(int* x) { *x = 1; }"
NVCC = "nvcc -Xcompiler -fPIC -shared"


def write_project(folder, before="", command=f"{NVCC} a.cu -o plain/a.so", arguments="version='1'"):
    append(folder / "a.cu", KERNEL)
    append(folder / "plain/__init__.py", "")
    append(
        folder / "setup.py",
        f"import os, subprocess, setuptools\n{before}\nif 'bdist_wheel' in os.sys.argv:\n"
        f"    subprocess.run({command!r}, shell=True, check=True)\n"
        f"setuptools.setup(name='plain', packages=['plain'], package_data={{'': ['*.so', '*.txt']}}, {arguments})",
    )
    return folder


def with_settings(project, lines):
    replace(project / "kbuild.toml", "[build]\n", f"[build]\n{lines}\n")


def test_a_project_below_its_sources_with_a_switch_for_each_family(tmp_path):
    command = f"{NVCC} a.cu -o plain/a.so && echo $TARGET $(whoami) $(cat ../../VERSION) > plain/seen.txt"
    write_project(tmp_path / "bindings/torch", "open('../../VERSION')", command)
    append(tmp_path / "VERSION", "7")
    api.init(tmp_path)
    append(tmp_path / "kbuild.toml", '[families.90]\nenv.TARGET = "SM90"\n[families.80]\nenv.TARGET = "SM80"')
    api.lock(tmp_path)
    commit_all(tmp_path)
    cell = build(tmp_path, "--locked")
    assert read_zip(cell["path"])["plain/seen.txt"] == b"SM90 kbuild 7\n"
    assert api.reproduce(cell["path"], recipe=tmp_path).identical
    assert "set TARGET differently" in kbuild("build", "--sm=all", cwd=tmp_path, code=2).stderr
    replace(tmp_path / "kbuild.toml", 'root = "."', "")
    replace(tmp_path / "bindings/torch/setup.py", "'../../VERSION'", "os.path.abspath('../../VERSION')")
    assert build(tmp_path, code=1)["error"]["fix"] == 'set project.root = "."'


def test_a_version_from_git(tmp_path):
    write_project(tmp_path, arguments="include_package_data=True")
    append(tmp_path / "plain/listed_by_git.json", "{}")
    table = '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\nbuild-backend = "setuptools.build_meta"'
    append(tmp_path / "pyproject.toml", f'{table}\n[tool.setuptools_scm]\nversion_file = "plain/_version.py"')
    api.init(tmp_path)
    api.lock(tmp_path)
    commit_all(tmp_path)
    git(tmp_path, "tag", "v4.5.6")
    cell = build(tmp_path, "--locked")
    files = read_zip(cell["path"])
    assert cell["wheel"].startswith("plain-4.5.6+cu130.sm90-")
    assert (b"'4.5.6'" in files["plain/_version.py"], "plain/listed_by_git.json" in files) == (True, True)
    append(tmp_path / "a.cu", "// Edited.")
    commit = commit_all(tmp_path)
    assert load_project(tmp_path).version == f"4.5.7.dev1+g{commit[:9]}"
    append(tmp_path / "a.cu", "// Not committed.")
    assert load_project(tmp_path).version == f"4.5.7.dev1+g{commit[:9]}.dirty"
    assert api.reproduce(cell["path"], recipe=tmp_path).identical


def test_the_backend_adds_a_requirement_that_has_only_a_source_distribution(tmp_path, monkeypatch):
    index = tmp_path / "index"
    publish(index, "kbuild-test-dependency", "1", {"dependency.py": b"ANSWER = 42"})
    files = {
        "PKG-INFO": "Metadata-Version: 1.1\nName: kbuild-test-helper\nVersion: 2",
        "helper.egg-info/requires.txt": "kbuild-test-dependency",
        "setup.py": f"import os, setuptools\nassert not os.path.exists({str(index)!r}), 'not in the sandbox'\n"
        "setuptools.setup(name='kbuild-test-helper', version='2', py_modules=['helper'])",
        "helper.py": "from dependency import ANSWER",
    }
    (index / "kbuild-test-helper").mkdir()
    with tarfile.open(index / "kbuild-test-helper/kbuild_test_helper-2.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(f"kbuild_test_helper-2/{name}")
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    append(index / "kbuild-test-helper/index.html", '<a href="kbuild_test_helper-2.tar.gz">sdist</a>')
    monkeypatch.setenv("UV_INDEX", index.as_uri())

    command = f"{NVCC} a.cu -o plain/a.so && python -c 'import helper; print(helper.ANSWER)' > plain/seen.txt"
    project = write_project(tmp_path / "plain", command=command)
    api.init(project)
    api.lock(project)
    replace(project / "setup.py", "version='1'", "version='1', setup_requires=['kbuild-test-helper']")
    assert "asks for kbuild-test-helper" in build(project, "--locked", code=None)["error"]["message"]
    api.lock(project)
    (entry,) = read_lock(project / "kbuild.lock").requirements
    assert (entry.added, [sdist.version for sdist in entry.sdists]) == (("kbuild-test-helper",), ["2"])
    assert read_zip(build(project, "--locked")["path"])["plain/seen.txt"] == b"42\n"


def test_a_project_that_compiles_at_run_time(tmp_path, fake_gpus):
    project = write_project(tmp_path / "plain", "os.getenv('PLAIN_SKIP_CUDA')", "cc -shared a.c -o plain/a.so")
    append(project / "a.c", "int a;")
    append(project / "tests/test_it.py", "def test_it():\n    import plain")
    api.init(project)
    fix = build(project, code=1)["error"]["fix"]
    assert ('build.gpu_code = "jit"' in fix, "SKIP" in fix) == (True, False)
    with_settings(project, 'gpu_code = "jit"')
    append(project / ".gitignore", "dist")
    commit_all(project)
    (cell,) = kbuild("build", "--json", cwd=project).json["cells"]
    assert cell["wheel"] == "plain-1+cu130-cp312-cp312-manylinux_2_28_x86_64.whl"
    store = tmp_path / "store"
    assert "no passing receipt" in kbuild("publish", cell["path"], "--store", store, code=1).stderr
    toolchain = read_lock(project / "kbuild.lock").toolchains[0]
    with installed_toolchain(toolchain, ignore) as installed:
        python = installed.root / "opt/kbuild/bin/python"
        kbuild("release", "--store", store, "--python", python, cwd=project, env=fake_gpus(120))
        for sm in ("80", "all"):
            (chosen,) = api.select("plain", store=store, sm=sm, python=python).machines.values()
            assert (chosen.file, chosen.untested) == (cell["wheel"], ())
    kbuild("store", "check", "--store", store)


def test_a_missing_cuda_library_is_named_with_its_versions(project):
    append(project / "CMakeLists.txt", "target_link_libraries(_C PRIVATE CUDA::cufft_static)")
    error = build(project, code=1)["error"]
    assert "libcufft-static" in error["message"]
    assert "libcufft-dev and libcufft-static to build.headers" in error["fix"]
    assert "for CUDA 12." in error["fix"]


def test_a_cuda_library_that_only_a_generator_expression_names(project):
    append(project / "CMakeLists.txt", "include_directories($<TARGET_PROPERTY:CUDA::cufft,INCLUDE_DIRECTORIES>)")
    assert "add libcufft-dev to build.headers" in build(project, code=1)["error"]["fix"]


def test_an_error_that_the_project_caught_is_not_blamed(tmp_path):
    caught = "try: subprocess.check_output(['git', 'status'])\nexcept Exception: __import__('traceback').print_exc()"
    write_project(tmp_path, f"{caught}\nraise ValueError('the real cause')")
    api.init(tmp_path)
    error = build(tmp_path, code=1)["error"]
    assert (error["message"], error["fix"]) == ("the project's own build failed", "fix the first error above")
    assert ("the real cause" in error["output"], "git" in error["output"]) == (True, False)


@pytest.mark.parametrize(
    ("files", "said"),
    [(["a/setup.py", "b/setup.py"], "several projects: a, b"), (["src/kernel.cu"], "already holds a project")],
)
def test_init_writes_no_template_into_a_project(tmp_path, files, said):
    for name in files:
        append(tmp_path / name, "")
    with pytest.raises(api.UsageError, match=said):
        api.init(tmp_path)
    assert not (tmp_path / "kbuild.toml").exists()
