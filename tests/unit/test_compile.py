"""`kbuild compile`, with the real NVRTC."""

import re
import sys

import pytest

import kbuild as api
from kbuild.errors import UsageError
from kbuild.nvrtc.host_code import blank_out, host_blocks
from support import ROOT, append, kbuild, replace

SPILLS = """
extern "C" __global__ void __launch_bounds__(1024, 2) spills(float* x) {
  __shared__ float tile[100];
  float kept[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) kept[i] = x[threadIdx.x + 7 * i];
  tile[threadIdx.x] = x[1];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 64; ++i) x[threadIdx.x + 99 * i] = kept[i] * tile[i];
}
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def units(folder, *args, **options):
    return kbuild("compile", *args, "--json", cwd=folder, **options).json["units"]


def unit_of_a(**options):
    """Compile a.cu in this process, which saves starting kbuild."""
    (unit,) = api.compile("a.cu", sm=90, **options).units
    return unit


def test_the_table_and_the_files_for_several_sms(tmp_path):
    append(tmp_path / "a b.cu", SPILLS)
    found = units(tmp_path, "a b.cu", "--sm=80,h100", "--sm=120a", "--emit=cubin", "--emit=ptx", "--out=made")
    assert [unit["arch"] for unit in found] == ["80", "89", "90a", "120a"]
    (kernel,) = found[2]["kernels"]
    assert (kernel["name"], kernel["registers"], kernel["shared_memory"]) == ("spills", 32, 400)
    assert kernel["spill_stores"] > 0
    assert ".target sm_90a" in (tmp_path / "made/a b.sm_90a.ptx").read_text()
    assert (tmp_path / "made/a b.sm_89.cubin").read_bytes()[:4] == b"\x7fELF"
    assert "spill stores" in kbuild("compile", "a b.cu", "--sm=90", cwd=tmp_path).stdout


def test_launchers_instantiate_the_templates_of_an_ordinary_file():
    result = kbuild("compile", "csrc/kernels/activation.cu", "--sm=90", "--json", cwd=ROOT)
    names = [kernel["name"] for kernel in result.json["units"][0]["kernels"]]
    assert len(names) == 21
    assert all("act_and_mul_kernel<" in name for name in names)
    assert "warning" not in result.stderr


def test_an_edit_of_the_file_or_a_header_is_never_served_from_a_cache(tmp_path):
    append(tmp_path / "inc/size.h", "#include <cuda_fp16.h>\nconstexpr int kSize = 10;")
    append(
        tmp_path / "a.cu",
        '#include "size.h"\n'
        "__global__ void k(int* x) { __shared__ int s[kSize]; s[*x] = 1; __syncthreads(); *x = s[1]; }",
    )

    def state():
        unit = unit_of_a(include=["inc"])
        return unit.cached, unit.precompiled_header, unit.kernels[0].shared_memory

    assert [state(), state()] == [(False, False, 40), (True, False, 40)]
    replace(tmp_path / "a.cu", "s[kSize]", "s[kSize + 1]")
    assert state() == (False, True, 44)
    replace(tmp_path / "inc/size.h", "10", "20")
    assert state() == (False, False, 84)
    (unit,) = units(tmp_path, "a.cu", "--sm=90", "-I", "inc", "--no-cache")
    assert (unit["cached"], unit["precompiled_header"]) == (False, False)


HOST = """#include <torch/extension.h>
#include <vector>
template <typename T> __global__ void twice(T* x) {
  *x *= 2;
}
void run(torch::Tensor x) {
  std::vector<int> v{1};
  twice<<<1, 1>>>(x.data_ptr<float>());
}"""


def test_host_code_that_nvrtc_cannot_take_is_left_out(tmp_path):
    append(tmp_path / "a.cu", HOST)
    assert "--kernel" in kbuild("compile", "a.cu", "--sm=90", cwd=tmp_path, code=3).stderr
    assert [kernel.name for kernel in unit_of_a(kernel=["twice<int>"]).kernels] == ["void twice<int>(int*)"]


def test_errors_stand_at_their_lines(tmp_path):
    append(tmp_path / "a.cu", HOST.replace("*x *= 2", "*x *= two"))
    result = kbuild("compile", "a.cu", "--sm=80", "--kernel=twice<int>", cwd=tmp_path, code=1)
    assert result.stderr.count('a.cu:4: error: identifier "two" is undefined') == 1
    assert "a.cu:7" not in result.stderr
    assert units(tmp_path, "a.cu", "--sm=90", "-Dtwo=2", "--option=-w", "--kernel=twice<int>")[0]["ok"]


def test_an_instruction_that_the_gpu_lacks_fails_for_it_alone(tmp_path):
    append(tmp_path / "a.cu", '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }')
    ada, hopper = units(tmp_path, "a.cu", "--sm=89,90", code=1)
    assert (ada["ok"], hopper["ok"]) == (False, True)
    assert "sm_89" in ada["diagnostics"][0]["message"]


@pytest.mark.parametrize(
    ("file", "options", "said"),
    [("none.cu", {}, "neither a CUDA file"), ("a.cu", {"sm": "h10"}, "not an SM"), ("a.cu", {"emit": "exe"}, "cubin")],
)
def test_wrong_usage(tmp_path, file, options, said):
    append(tmp_path / "a.cu", "")
    with pytest.raises(UsageError, match=said):
        api.compile(file, **options)


def test_without_the_extra_it_says_how_to_install_it(tmp_path):
    append(tmp_path / "a.cu", "")
    program = [sys.executable, "-c", "import sys; sys.modules['cuda'] = None; from kbuild.cli import main; main()"]
    assert "kbuild[compile]" in kbuild("compile", "a.cu", cwd=tmp_path, code=3, program=program).stderr


def test_only_host_functions_are_left_out_and_lines_keep_their_numbers():
    kept = [
        'namespace a { extern "C" {',
        "__device__ int f() { return '}'; }",
        "struct S { int g() { return 1; } };",
        "int table[] = {1, 2}; // void h() {",
        "MY_DEVICE void d() {}",
    ]
    source = "\n".join([*kept, "static void run(int x) {", "#if A", '  if (x) { puts("}"); }', "#endif", "}", "} }"])
    left = [line.strip() for line in blank_out(source, host_blocks(source)[0]).splitlines()]
    assert left == [*kept, "", "#if A", "", "#endif", "", "} }"]


ORDINARY = """#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cub/cub.cuh>
#include <cublas_v2.h>
#include <cuda.h>
#include <vector>
struct Timer { std::vector<float> times; };
__global__ void k(float* x, const __grid_constant__ CUtensorMap map, uint n) {
  __shared__ cub::BlockReduce<float, 32>::TempStorage space;
  *x = cub::BlockReduce<float, 32>(space).Sum(std::clamp(x[n], -FLT_MAX, INFINITY) * M_PI);
}"""


def test_the_usual_headers_and_constants(tmp_path):
    append(tmp_path / "a.cu", ORDINARY)
    assert len(unit_of_a(no_cache=True).kernels) == 1


@pytest.mark.parametrize(
    "broken",
    [
        '#define kernel extern "C" __global__\nkernel void k(int* x) { *x = nope; }',
        '#include "a.h"\nFROM_HEADER void k(int* x) { *x = nope; }',
        "struct Pair { int a = nope; };\n__global__ void k(Pair* x) { x->a = 1; }",
    ],
)
def test_broken_device_code_is_never_taken_for_host_code(tmp_path, broken):
    append(tmp_path / "a.h", "#define FROM_HEADER __global__")
    append(tmp_path / "a.cu", f"__global__ void fine() {{}}\n{broken}")
    unit = unit_of_a()
    assert not unit.ok
    assert [error.message for error in unit.diagnostics] == ['identifier "nope" is undefined']


@pytest.mark.parametrize("option", ["-Iinc", "--pre-include=inc/v.h"])
def test_headers_that_come_by_an_option_are_not_stale_either(tmp_path, option):
    append(tmp_path / "inc/v.h", "#define V 1")
    append(tmp_path / "a.cu", '#ifndef V\n#include "v.h"\n#endif\nstatic_assert(V == 1); __global__ void k() {}')
    assert unit_of_a(option=[option]).ok
    replace(tmp_path / "inc/v.h", "1", "2")
    assert not unit_of_a(option=[option]).ok


@pytest.mark.parametrize(("meaning", "cached"), [("<cuda/std/name>", True), ('"own.h"', False)])
def test_an_include_by_macro_is_cached_only_if_it_is_the_toolkits(tmp_path, meaning, cached):
    append(tmp_path / "own.h", "")
    append(tmp_path / "a.cu", f"#define HEADER(name) {meaning}\n#include HEADER(cstdint)\n__global__ void k() {{}}")
    assert [unit_of_a().cached, unit_of_a().cached] == [False, cached]


def test_sass_is_shown_under_its_source_lines(tmp_path):
    source = tmp_path / "twice.cu"
    source.write_text("__global__ void twice(float* x) {\n  float read = x[threadIdx.x];\n  x[0] = __sinf(read);\n}\n")
    shown = kbuild("compile", source, "--sm=90", "--sass", "--emit=sass", cwd=tmp_path).stdout
    listing = (tmp_path / "twice.sm_90a.sass").read_text()
    assert listing in shown
    assert listing.startswith("twice(float*):")
    assert re.search(r"// twice.cu:2  float read = x\[threadIdx.x\];\n(    .*\n)*    \w{4}  LDG", listing)
    assert re.search(r"// twice.cu:3  x\[0\] = __sinf\(read\);\n(    .*\n)*    \w{4}  MUFU.SIN", listing)
