"""A CUDA that is newer than torch's, with nvcc from NVIDIA's Python packages."""

import shutil

import pytest

import kbuild as api
from kbuild.model.fleet import Fleet, Machine
from support import append, build, kbuild, make_wheel, manifest_of, replace

pytestmark = [pytest.mark.toolchain, pytest.mark.network]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer") / "demo"
    api.init(folder)
    replace(folder / "kbuild.toml", '"13.0"', '"13.5"')
    api.lock(folder)
    return folder


@pytest.fixture
def project(locked, tmp_path):
    return shutil.copytree(locked, tmp_path / "demo")


def test_a_function_that_torchs_cuda_lacks_is_named(project):
    call = "void count(size_t* found) { cudaFuncGetParamCount((void*)scale_add_kernel, found); }"
    append(project / "kernels/scale_add.cu", f'__attribute__((visibility("default"))) {call}')
    (found,) = build(project, code=1)["findings"]
    assert (found["code"], found["items"]) == ("undefined-symbol", ["cudaFuncGetParamCount"])
    assert "torch 2.11.0 (CUDA 13.0)" in found["message"]


def test_concatenated_images_and_the_newest_architecture(project):
    replace(project / "kbuild.toml", "[80, 90, 100]", '["new"]')
    append(project / "kbuild.toml", '[families.new]\narchs = ["80", "90a", "107f"]\nptx = [107]')
    append(project / "CMakeLists.txt", "target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--concat>)")
    cell = build(project, sm="new")
    manifest = manifest_of(cell)
    assert manifest["gpu"] == {"sass": ["80", "90a", "107f"], "ptx": ["107"]}
    assert manifest["toolchain"]["tools"]["nvcc"].startswith("13.5.")
    fleet = Fleet(machines={driver: Machine(gpu="H100", driver=driver) for driver in ("580", "595", "615")})
    statuses = api.verify(cell["path"], fleet=fleet).wheels[0].fleet
    assert statuses == {"580": "fails", "595": "unknown", "615": "native"}
    kernels = api.inspect(cell["path"], kernels=True).wheels[0].kernels
    assert sorted(kernel.arch for kernel in kernels if kernel.resources.registers) == ["107f", "80", "90a"]


def test_tile_ir_is_read_and_is_no_proof_that_a_gpu_runs_it(project, tmp_path):
    append(project / "kernels/tile.cu", "__tile_global__ void fill(float*) {}")
    nvcc = ["nvcc", "-std=c++20", "--enable-tile", "--tilefatbin", "-arch=compute_100", "/kbuild/src/kernels/tile.cu"]
    kbuild("shell", "--sm=90", "--", *nvcc, "-o", "tile.fatbin", cwd=project)
    (fatbin,) = project.glob(".kbuild/*/build/tile.fatbin")
    wheel = make_wheel(tmp_path, {"acme/tile.fatbin": fatbin.read_bytes()}, tag="py3-none-any")
    (library,) = api.inspect(wheel).wheels[0].libraries
    assert [image.kind for found in library.fatbins for image in found.images] == ["tile"]
    assert api.verify(wheel, fleet=Fleet(machines={"b200": Machine(gpu="B200")})).verdict == "unknown"
