"""Makes bundles to test and publish, from the `init` project's real wheels, under any name and version."""

import io
import json
import os
import shutil
import tarfile
import venv
from pathlib import Path

import msgspec

from kbuild.model.benchmark import Timing
from kbuild.model.events import ignore
from kbuild.system.files import sha256_file as sha256
from kbuild.wheel.opening import for_each_wheel
from kbuild.wheel.writer import write_wheel
from support import ROOT, make_wheel, read_zip

GPUS = {"80": ["8.0", "8.9"], "90": ["9.0"], "100": ["10.0", "12.0"]}


def receipt(wheel, capability, *, suite="smoke", **changes):
    """Write a passing receipt. No machine has all these GPUs, so this is the one part that is made up."""
    document = json.loads((ROOT / "tests/samples/receipt-1.json").read_text())
    document |= {"wheel": {"file": wheel.name, "sha256": sha256(wheel), "size": wheel.stat().st_size}, "suite": suite}
    document |= {"gpu": {"name": f"GPU {capability}", "capability": capability, "driver": "580.1"}}
    document |= {"tests_sha256": sha256(Path(f"{wheel}.tests.tar.gz")), "verdict": "pass", "qualifies": True, **changes}
    path = wheel.with_name(f"{wheel.name}.{suite}.sm{capability.replace('.', '')}.receipt.json")
    path.write_text(json.dumps(document))
    return path


def benchmark_result(wheel, old, capability, *, slowdown):
    """Write the result of a benchmark that another machine ran."""
    document = json.loads((ROOT / "tests/samples/benchmark-1.json").read_text())
    for key, path in {"new": wheel, "old": old}.items():
        document[key] = {"file": path.name, "sha256": sha256(path), "size": path.stat().st_size}
    document["tests_sha256"] = sha256(Path(f"{wheel}.tests.tar.gz"))
    document["gpu"]["capability"] = capability
    document["timings"] = [Timing.of("test_speed[1]", [1] * 3, [1 + slowdown] * 3, document["tolerance"])]
    Path(f"{wheel}.sm{capability.replace('.', '')}.benchmark.json").write_bytes(msgspec.json.encode(document))


def relabel(built, folder, version="0.1.0", *, name="demo", files=None, requires=(), tested=True):
    """Copy the cell `built`, as if the project had had this name and version, and these extra files."""
    old = "demo-0.1.0+"
    new = f"{name}-{version}+"
    wheel = Path(folder, built["wheel"].replace(old, new))
    contents = {key.replace(old, new): data for key, data in read_zip(built["path"]).items()}
    member = next(key for key in contents if key.endswith("/METADATA"))
    text = contents[member].decode().replace("Name: demo", f"Name: {name}")
    lines = text.replace("Version: 0.1.0+", f"Version: {version}+").rstrip("\n").split("\n")
    lines += [f"Requires-Dist: {line}" for line in requires]
    contents[member] = "".join(f"{line}\n" for line in lines).encode()
    manifest = json.loads(Path(built["manifest"]).read_text().replace(old, new))
    _write_bundle(wheel, contents | (files or {}), manifest, built)
    if tested:
        for family in manifest["cell"]["families"]:
            for capability in GPUS.get(family, ()):
                receipt(wheel, capability)
    return wheel


def without_torch(built, sandboxed, folder, kernels="__global__ void fill(int* x) { *x = 1; }"):
    """Turn the sm_90 cell `built` into a cell of a project without torch, whose library links CUDA statically."""

    def unlabelled(text):
        return text.replace("torch2.10stable.", "").replace("Requires-Dist: torch>=2.10\n", "")

    contents = {unlabelled(key): data for key, data in read_zip(built["path"]).items() if ".dist-info/" in key}
    for key, data in contents.items():
        if key.endswith("/METADATA"):
            contents[key] = unlabelled(data.decode()).encode()
        elif key.endswith("/kbuild.json"):
            stamp = json.loads(data) | dict.fromkeys(("torch", "torch_target", "cxx11_abi"))
            contents[key] = json.dumps(stamp).encode()
    kernel = kernels + '\nextern "C" int answer() { return 42; }'
    script = "nvcc -shared -Xcompiler=-fPIC -gencode=arch=compute_90a,code=sm_90a -cudart=static a.cu -o out"
    contents["demo/_C.so"] = sandboxed(script, a_cu=kernel)
    contents["demo/__init__.py"] = b"import ctypes\nanswer = ctypes.CDLL(__path__[0] + '/_C.so').answer\n"
    manifest = json.loads(unlabelled(Path(built["manifest"]).read_text()))
    manifest["torch"] = None
    manifest["cell"] |= {"torch": None, "torch_target": None}
    manifest["package"]["requires"] = []
    del manifest["toolchain"]["lock"]["torch"]
    wheel = Path(folder, unlabelled(built["wheel"]))
    _write_bundle(wheel, contents, manifest, built)
    return {"wheel": wheel.name, "path": wheel, "manifest": f"{wheel}.manifest.json"}


def replace_tests(wheel, source, **settings):
    """Give a bundle another test file, and other `[tests]` settings, as a build of the same wheel would."""
    archive = Path(f"{wheel}.tests.tar.gz")
    with tarfile.open(archive, "w:gz") as tests:
        member = tarfile.TarInfo("tests/test_it.py")
        member.size = len(source.encode())
        tests.addfile(member, io.BytesIO(source.encode()))
    path = Path(f"{wheel}.manifest.json")
    manifest = json.loads(path.read_text())
    manifest["tests"] |= {"sha256": sha256(archive), "size": archive.stat().st_size}
    manifest["recipe"]["tests"] |= settings
    path.write_text(json.dumps(manifest))


def _write_bundle(wheel, contents, manifest, built):
    wheel.parent.mkdir(parents=True, exist_ok=True)
    info = next(key for key in contents if key.endswith("/METADATA")).partition("/")[0]
    write_wheel(wheel, {key: data for key, data in contents.items() if key != f"{info}/RECORD"}, info)
    manifest["wheel"] |= {"sha256": sha256(wheel), "size": wheel.stat().st_size}
    manifest["members"] = msgspec.to_builtins(for_each_wheel([wheel], lambda _, facts: facts.members, ignore)[0])
    Path(f"{wheel}.manifest.json").write_text(json.dumps(manifest))
    shutil.copy(f"{built['path']}.tests.tar.gz", f"{wheel}.tests.tar.gz")


def bare_python(folder):
    """Make an environment that has no packages. Return its interpreter and its site folder."""
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", next(folder.glob("lib/*/site-packages"))


def add_package(site, name, version="1.0", files=None, requires=()):
    """Install a small package by unpacking its wheel."""
    wheel = make_wheel(site.parent, files, name=name, version=version, tag="py3-none-any", requires=requires)
    shutil.unpack_archive(wheel, site, "zip")


def add_old_torch(site, requires=()):
    """Install a torch for CUDA 12 that describes itself, and that fails if anything imports it."""
    files = {
        "torch/version.py": b"__version__ = '2.8.0+cu128'\ncuda = '12.8'\n",
        "torch/__init__.py": b"raise SystemExit('torch was imported')",
    }
    add_package(site, "torch", "2.8.0", files, requires)


def use_index(monkeypatch, folder):
    """Make the wheels in this folder the only packages that can be downloaded."""
    folder.mkdir(exist_ok=True)
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")):
            monkeypatch.delenv(name)
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}.items():
        monkeypatch.setenv(name, value)
