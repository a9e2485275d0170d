"""What a build produces."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import jsonschema
import pytest

from kbuild.binary.library import read_library_file
from kbuild.host.gpus import host_gpus
from kbuild.inputs.torch_headers import stable_files
from kbuild.model.events import ignore
from kbuild.recipe.lockfile import read_lock
from kbuild.shipped import DEFAULT_LOCK
from support import PROJECTS, ROOT, append, build, commit_all, kbuild, manifest_of, read_zip, replace, sha256

pytestmark = pytest.mark.toolchain
KERNEL = "__global__ void {0}_kernel() {{}} void {0}() {{ {0}_kernel<<<1, 1>>>(); }}"


def test_the_init_project(demo):
    wheel, manifest = Path(demo["path"]), manifest_of(demo)
    assert wheel.name == "demo-0.1.0+cu130.torch2.10stable.sm90-py3-none-manylinux_2_28_x86_64.whl"
    files = read_zip(wheel)
    metadata = next(data for name, data in files.items() if name.endswith("METADATA")).decode()
    assert "Version: 0.1.0+cu130.torch2.10stable.sm90\n" in metadata
    assert "Requires-Dist: torch>=2.10\n" in metadata
    assert {member["path"] for member in manifest["members"]} == set(files)
    assert manifest["wheel"] == {"file": wheel.name, "sha256": sha256(wheel), "size": wheel.stat().st_size}
    assert manifest["torch"].items() >= {"version": "2.11.0+cu130", "cuda": "13.0", "cxx11_abi": True}.items()
    assert (manifest["runner"]["name"], manifest["checks"]["symbol-version"]) == ("bwrap", "pass")
    assert str(wheel.parents[1]) not in json.dumps(manifest)
    jsonschema.validate(manifest, json.loads((ROOT / "manifests/manifest.schema.json").read_text()))
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=wheel.parent, text=True)
    assert checked.count(": OK") == 3
    kbuild("verify", "--strict", wheel)


MATRIX_INSTRUCTIONS = {
    "80": {"HMMA", "IMMA"},
    "89": {"HMMA", "IMMA", "QMMA"},
    "90a": {"HGMMA", "IGMMA", "QGMMA"},
    "100f": {"HMMA", "IMMA", "UTCQMMA", "UTCOMMA"},
    "120f": {"HMMA", "IMMA", "QMMA", "OMMA"},
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "cuda", "sm", "archs"),
    [("kernels", "13.0", "all", ["80", "89", "90a", "100f", "120f"]), ("matrix", "12.8", "90", ["90a"])],
)
def test_the_kernel_library_as_readelf_and_cuobjdump_see_it(tmp_path, sandboxed, recipe, cuda, sm, archs):
    cell = build(ROOT, "--recipe", f"recipes/{recipe}.toml", "--cuda", cuda, "--locked", "--out", tmp_path, sm=sm)
    manifest, library = manifest_of(cell), read_zip(cell["path"])["kbuild_kernels/_C.so"]
    code = sandboxed("cuobjdump -all -sass a.so | grep -oE 'arch = sm_\\w+|[A-Z]+MMA[^;]*'", a_so=library)
    found = {}
    for part in code.split("arch = sm_")[1:]:
        found.setdefault(part.split()[0], set()).update(re.findall(r"(?m)^[A-Z]+MMA", part))
    assert set(manifest["gpu"]["sass"]) == set(archs)
    assert found == {arch: MATRIX_INSTRUCTIONS[arch] for arch in archs}
    # Where ptxas gives up on running Hopper's products side by side, it waits after each and not each group.
    assert not re.search(r"GMMA.*gsb0\n[A-Z]+MMA.*gsb0", code)
    listing = sandboxed("readelf -dSVW a.so", a_so=library)
    assert manifest["libraries"][0]["needed"] == re.findall(r"NEEDED.*\[(.*)\]", listing)
    glibc = max(re.findall(r"Name: GLIBC_([\d.]+)", listing), key=lambda text: list(map(int, text.split("."))))
    assert manifest["platform"]["glibc"] == glibc
    assert f"libcudart.so.{cuda[:2]}" in listing
    assert not re.search(r"RPATH|RUNPATH|\.symtab|\.debug|libcuda\.so", listing)
    assert manifest["toolchain"]["tools"]["nvcc"].startswith(cuda)
    kbuild("verify", "--strict", cell["path"])


@pytest.mark.parametrize(("family", "arch"), [("ampereonhopper", "80"), ("adaonhopper", "89")])
def test_the_test_builds_hold_older_code_for_hopper(tmp_path, sandboxed, family, arch):
    """The recipe treats every source alike, so one matrix product and the files that it calls stand for them all."""
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    csrc = shutil.copytree(ROOT / "csrc", tmp_path / "csrc", ignore=shutil.ignore_patterns(".kbuild"))
    for source in (*csrc.rglob("*.cu"), *csrc.rglob("*.cpp")):
        if source.name not in ("mma_int8.cu", "tile_rows.cu", "shared_memory_limit.cpp"):
            append(
                csrc / "CMakeLists.txt",
                f"set_source_files_properties({source.relative_to(csrc)} PROPERTIES LANGUAGE CXX)",
            )
            source.write_text("")
    cell = build(tmp_path, "--recipe", "recipes/on-hopper.toml", "--locked", sm=family)
    assert manifest_of(cell)["gpu"]["sass"] == [arch, "90"]
    library = read_zip(cell["path"])["kbuild_kernels/_C.so"]
    code = sandboxed("cuobjdump -arch sm_90 -sass a.so | grep -oE '[A-Z]+MMA|ACQBULK' | sort -u", a_so=library)
    assert "IMMA" in code
    assert not re.search("GMMA|ACQBULK", code)


@pytest.mark.long
def test_the_kernel_librarys_cpu_suite(tmp_path, torch_python):
    cell = build(ROOT, "--locked", "--out", tmp_path, sm="all")  # An earlier test has put it in the cache.
    kbuild("test", cell["path"], "--suite", "cpu", "--python", torch_python())


@pytest.mark.gpu
def test_the_kernel_librarys_gpu_suite(tmp_path):
    if not host_gpus().visible:
        pytest.skip("needs an NVIDIA GPU")
    cell = build(ROOT, "--locked", "--out", tmp_path, sm="auto")
    assert kbuild("test", cell["path"], "--suite", "bounded", "--json").json["receipt"]["qualifies"]


def test_sources_for_some_gpus(project):
    for name in ("hopper/wgmma", "ada", "blackwell"):
        append(project / f"kernels/{name}.cu", KERNEL.format(name.rpartition("/")[2]))
    append(project / "kernels/hopper/wgmma.cu", '__global__ void fence() { asm("wgmma.fence.sync.aligned;"); }')
    append(project / "kernels/binding.cpp", "#if !defined(HAVE_ADA) || defined(HAVE_120)\n#error\n#endif")
    append(
        project / "CMakeLists.txt",
        "kbuild_sources(_C FAMILIES 90 SOURCES kernels/hopper/**/*.cu)\n"
        "kbuild_sources(_C SM 89 sm_90 DEFINE HAVE_ADA SOURCES kernels/ada.cu)\n"
        "kbuild_sources(_C SM 120 DEFINE HAVE_120 SOURCES kernels/blackwell.cu)",
    )
    replace(project / "kbuild.toml", "[80, 90, 100]", "[80, 90]")
    wheel = build(project, sm="all")["path"]
    (library,) = kbuild("inspect", wheel, "--json").json["wheels"][0]["libraries"]
    assert {fatbin["source"]: [image["arch"] for image in fatbin["images"]] for fatbin in library["fatbins"]} == {
        "kernels/ada.cu": ["89", "90a"],
        "kernels/hopper/wgmma.cu": ["90a"],
        "kernels/scale_add.cu": ["80", "89", "90a"],
    }
    report = kbuild("verify", "--strict", wheel, "--fleet", ROOT / "recipes/fleet.toml", "--json", code=1)
    assert report.json["wheels"][0]["fleet"] == {"a100": "native", "h100": "native", "b200": "fails"}
    assert "kernels/ada.cu is compiled for sm_89, sm_90a only" in report.stderr


NEWEST_LIBSTDCXX = "target_link_options(_C PRIVATE -Wl,--no-as-needed /opt/kbuild/lib/libstdc++.so.6)"
STRAY = "add_library(stray SHARED kernels/scale_add.cu)\ninstall(TARGETS stray DESTINATION demo)\n"


FAULTS = {
    "symbol-version": (NEWEST_LIBSTDCXX, "basic_ostringstream"),
    "missing-file": ("set_target_properties(_C PROPERTIES OUTPUT_NAME other)", "demo/_C.so"),
    "undeclared-library": ("target_link_options(_C PRIVATE -Wl,--no-as-needed -lzstd -L/opt/kbuild/lib)", "libzstd"),
    "partial-sm": (
        STRAY + "set_target_properties(stray PROPERTIES CUDA_ARCHITECTURES 80-real)",
        "kernels/scale_add.cu lacks sm_90",
    ),
    "size-cap": ("", "1.0 kB"),
}


def test_the_gate_names_every_fault_and_leaves_nothing(project):
    for text, _ in FAULTS.values():
        append(project / "CMakeLists.txt", text)
    replace(project / "kbuild.toml", "10 MB", "1 kB")
    result = kbuild("build", "--sm", 90, "--json", cwd=project, code=1)
    findings = result.json["cells"][0]["findings"]
    assert {finding["code"] for finding in findings} == set(FAULTS)
    for code, (_, said) in FAULTS.items():
        assert said in str([finding for finding in findings if finding["code"] == code])
        assert f"[{code}]" in result.stderr
        assert said in result.stderr
    assert not list(project.rglob("*.whl*"))


def test_other_sms_than_were_asked_for(project):
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(x CUDA)\nset(CMAKE_CUDA_ARCHITECTURES 90-real)\n"
        'add_library(_C MODULE kernels/scale_add.cu)\nset_target_properties(_C PROPERTIES PREFIX "")\n'
        "install(TARGETS _C DESTINATION demo)"
    )
    (found,) = build(project, code=1)["findings"]
    assert (found["code"], found["message"]) == ("missing-sm", "the wheel is meant for sm_90a, and holds sm_90")


def test_a_waiver_travels_in_the_wheel(project):
    append(project / "CMakeLists.txt", "set_target_properties(_C PROPERTIES INSTALL_RPATH /opt/vendor)")
    assert build(project, code=1)["findings"][0]["code"] == "rpath-leak"
    append(project / "kbuild.toml", '[[waivers]]\ncode = "rpath-leak"\nmember = "demo/*"\nreason = "our hosts have it"')
    cell = build(project)
    assert manifest_of(cell)["checks"]["rpath-leak"] == "waived"
    Path(cell["manifest"]).unlink()
    assert "our hosts have it" in kbuild("verify", "--strict", cell["path"]).stdout


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("kernels/scale_add.cu", "int broken = nothing;", 'kernels/scale_add.cu(19): error: identifier "nothing"'),
        ("kernels/binding.cpp", "namespace c10 { void warn(); } void f() { c10::warn(); }", 'build.abi = "classic"'),
        ("kernels/binding.cpp", "#include <cutlass/cutlass.h>", "build.headers"),
        ("CMakeLists.txt", "kbuild_sources(_C FAMILIES 91 SOURCES kernels/*.cu)", "no family '91'"),
        ("CMakeLists.txt", "kbuild_sources(_C SOURCES typo/*.cu)", "No file matches typo/*.cu"),
        ("CMakeLists.txt", "kbuild_sources(_C SOURCES **/kernels/*.cu)", "** can only be the last folder"),
        (
            "CMakeLists.txt",
            'install(CODE "file(CREATE_LINK /etc/passwd \\${CMAKE_INSTALL_PREFIX}/x SYMBOLIC)")',
            "not a file of its own",
        ),
    ],
)
def test_failures_say_why(project, file, text, said):
    append(project / file, text)
    cell = build(project, code=1)
    assert said in " ".join(cell["error"].values())
    assert "/kbuild/src" not in cell["error"]["output"]
    assert "$ /opt/kbuild/bin/cmake -G Ninja" in Path(cell["log"]).read_text()
    assert not (project / "dist").exists()


def test_one_cells_failure_does_not_lose_the_others(project):
    append(project / "kernels/scale_add.cu", "#if __CUDA_ARCH__ == 890\n#error Ada is left out\n#endif")
    cells = kbuild("build", "--json", cwd=project, code=1).json["cells"]
    assert [cell["status"] for cell in cells] == ["failed", "built", "built"]
    assert len((project / "dist/SHA256SUMS").read_text().splitlines()) == 6


def test_users_text_stays_text(project):
    value = "a b;$(touch /tmp/x)`id`${HOME}\"'\\"
    append(project / "kbuild.toml", f"[build.defines]\nGIVEN = {json.dumps(value)}")
    append(project / "CMakeLists.txt", 'file(WRITE ${CMAKE_BINARY_DIR}/seen "${GIVEN}|$ENV{GIVEN}")')
    append(project / "CMakeLists.txt", "install(FILES ${CMAKE_BINARY_DIR}/seen DESTINATION demo)")
    assert read_zip(build(project, "--env", f"GIVEN={value}")["path"])["demo/seen"].decode() == f"{value}|{value}"


def test_metadata_of_the_project(project):
    append(project / "LICENSE", "terms")
    append(project / "pyproject.toml", 'license-files = ["LICENSE"]\ndependencies = ["numpy", "torch<3"]')
    append(project / "pyproject.toml", '[project.scripts]\ndemo = "demo:main"')
    append(project / "demo/__init__.py", "def main(): pass")
    commit = commit_all(project)
    cell = build(project)
    files = {name.partition(".dist-info/")[2]: data for name, data in read_zip(cell["path"]).items()}
    assert (files["licenses/LICENSE"], files["entry_points.txt"]) == (
        b"terms\n",
        b"[console_scripts]\ndemo = demo:main\n",
    )
    manifest = manifest_of(cell)
    assert manifest["package"]["requires"] == ["torch<3,>=2.10", "numpy"]
    assert (manifest["source"]["commit"], manifest["source"]["dirty"]) == (commit, False)
    replace(project / "pyproject.toml", "torch<3", "torch<2.11")
    assert "builds against torch 2.11.0" in kbuild("build", cwd=project, code=2).stderr


def test_debug_symbols_leave_the_wheel_unchanged(demo, project, sandboxed):
    cell = build(project, "--debug-symbols")
    assert cell["sha256"] == demo["sha256"]
    notes = sandboxed("readelf -n a.so", a_so=read_zip(cell["path"])["demo/_C.so"])
    build_id = re.search(r"Build ID: (\w+)", notes)[1]
    with tarfile.open(cell["path"] + ".symbols.tar.gz") as archive:
        symbols = archive.extractfile(f".build-id/{build_id[:2]}/{build_id[2:]}.debug").read()
    listing = sandboxed("readelf -n a.debug; nm -Cl a.debug", a_debug=symbols)
    assert build_id in listing
    assert re.search(r"scale_add\(.*scale_add\.cu:\d+", listing)


def test_the_cpp_runtime_works_beside_torchs(project, torch_python, sandboxed):
    shutil.copy(PROJECTS / "runtime/runtime.cpp", project / "kernels")
    shutil.copy(PROJECTS / "runtime/test_runtime.py", project / "tests")
    cell = build(project)
    kbuild("test", cell["path"], "--suite", "cpu", "--python", torch_python())
    symbols = sandboxed(
        "nm -C --defined-only a.so", a_so=next(project.glob(".kbuild/*/build/cmake/_C.so")).read_bytes()
    )
    assert "std::filesystem::" in symbols
    assert not re.search(r"std::cout|std::locale::(classic|_S_)", symbols)


@pytest.mark.network
def test_a_classic_extension_with_a_lock_of_its_own(tmp_path, torch_python):
    project, python = Path(shutil.copytree(PROJECTS / "classic", tmp_path / "classic")), torch_python()
    version = f"3.{sys.version_info[1]}"
    append(project / "pyproject.toml", f'headers = ["cutlass=4.3"]\n[tool.kbuild.matrix]\npython = "{version}"')
    append(project / "twice.cu", "#include <cutlass/version.h>\nstatic_assert(CUTLASS_MAJOR == 4);")
    cell = build(project, "--install", python)
    tag = f"cp{version.replace('.', '')}"
    assert cell["wheel"] == f"classic_ext-1.2+cu130.torch2.11.0.sm90-{tag}-{tag}-manylinux_2_28_x86_64.whl"
    assert manifest_of(cell)["package"]["requires"] == ["torch==2.11.0"]
    assert "://" not in (project / "kbuild.lock").read_text()
    kbuild("test", cell["path"], "--suite", "cpu", "--python", python)
    subprocess.run([python, "-c", "import classic_ext; classic_ext._kbuild_guard.BUILD['wheel']"], check=True)


def test_the_host_runner_is_never_manylinux(tmp_path, toolchain, torch_python):
    project = tmp_path / "odd, path"
    kbuild("init", project, "--name", "demo")
    (project / "kbuild.lock").unlink()
    if not all(map(shutil.which, ("nvcc", "cmake", "ninja", "c++"))):
        pytest.skip("needs a CUDA toolkit, CMake and Ninja on this machine")
    cell = build(project, "--runner", "host", "--python", torch_python())
    assert cell["wheel"].endswith("-py3-none-linux_x86_64.whl")
    assert (manifest_of(cell)["runner"]["isolation"], manifest_of(cell)["checks"]["symbol-version"]) == (
        "none",
        "not-applicable",
    )
    assert not (project / "kbuild.lock").exists()
    assert "not locked" in kbuild("reproduce", cell["path"], cwd=project, code=3).stderr


@pytest.mark.network
def test_kbuild_installed_from_git_builds_the_init_project(tmp_path, demo):
    source = tmp_path / "source"
    for name in ("builder", "docker", "csrc/backend"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    commit_all(source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "-q", "--no-compile"]
    subprocess.run([*pip, f"git+{source.as_uri()}"], check=True)
    shutil.rmtree(source)
    program = [tmp_path / "env/bin/kbuild"]
    kbuild("init", tmp_path / "demo", program=program)
    assert build(tmp_path / "demo", "--no-cache", program=program)["sha256"] == demo["sha256"]


def test_the_init_project_builds_on_the_classic_abi(project):
    """Its recipe requires `demo/_C.so`, and a classic module's name also holds its Python."""
    append(project / "kbuild.toml", '[build]\nabi = "classic"')
    shutil.copy(DEFAULT_LOCK, project)
    cell = build(project, "--locked")
    assert "demo/_C.cpython-312-x86_64-linux-gnu.so" in read_zip(cell["path"])


def test_the_stubs_hold_only_functions_that_torch_exports(torch_python):
    (site,) = torch_python().parents[1].glob("lib/*/site-packages/torch.pth")
    with stable_files(read_lock(DEFAULT_LOCK).torches[0], ignore) as folder:
        for stub in ("torch_cpu", "torch_cuda"):
            declared = set(re.findall(r"void (\w+)", (folder / f"torch/stubs/{stub}.cpp").read_text()))
            exports = read_library_file(Path(site.read_text(), f"torch/lib/lib{stub}.so")).exports
            assert declared == {name for name in exports if name.startswith(("aoti_torch_", "torch_"))}
