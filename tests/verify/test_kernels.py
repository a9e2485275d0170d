"""Each kernel's resources, and what `diff` says when they get worse."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kbuild
from kbuild.binary.cubin import read_cubin
from kbuild.binary.stream import Malformed
from kbuild.checks.kernel_changes import kernel_changes
from kbuild.model.events import ignore
from kbuild.model.kernels import Kernel, Resources, occupancy, short_name
from kbuild.wheel.kernels import read_kernels
from kbuild.wheel.opening import read_wheels
from support import kbuild as cli
from support import make_wheel, read_zip, sha256, write_zip

SOURCE = """
template <int N> __global__ void BOUNDS mix(double* x, int n) {
  double v[N];
  _Pragma("unroll") for (int i = 0; i < N; i++) v[i] = x[i * n + threadIdx.x];
  for (int k = 0; k < n; k++) { _Pragma("unroll") for (int i = 0; i < N; i++) v[i] = v[i] * v[(i + 7) % N] + k; }
  _Pragma("unroll") for (int i = 0; i < N; i++) x[i * n + threadIdx.x] = v[i];
}
template __global__ void mix<40>(double*, int);
__device__ __noinline__ float pick(float* p, int i) { float a[50]; for (int k = 0; k < 50; k++) a[k] = p[k]; return a[i]; }
namespace {
__global__ void stacked(float* x, int i) { __shared__ float s[100]; s[i] = pick(x, i); __syncthreads(); *x = s[7]; }
}
void run() { stacked<<<1, 1>>>(0, 0); }
"""  # noqa: E501
THREE_GPUS = " ".join(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in ("80", "90a", "120"))
CRAMPED = "-DBOUNDS= -maxrregcount=32"


@pytest.fixture
def wheel_of(sandboxed, tmp_path_factory):
    def build(flags, source=SOURCE):
        code = sandboxed(f"nvcc {flags} a.cu -o out", a_cu=source)
        return make_wheel(tmp_path_factory.mktemp("wheel"), {"acme/code": code})

    return build


def test_the_numbers_are_those_of_cuobjdump_and_ptxas(sandboxed, tmp_path):
    flags = f"-shared -Xcompiler=-fPIC -cudart=shared {THREE_GPUS} {CRAMPED} -Xptxas=-v"
    script = f"nvcc {flags} a.cu -o a.so 2>log; cat log a.so >out"
    log, magic, rest = sandboxed(script, a_cu=SOURCE).partition(b"\x7fELF")
    library = magic + rest
    wheel = make_wheel(tmp_path, {"acme/_C.so": library})
    kernels = {
        (kernel.arch, kernel.symbol): kernel.resources
        for kernel in kbuild.inspect(wheel, kernels=True).wheels[0].kernels
    }

    dumped = {}
    for section in sandboxed("cuobjdump -res-usage a.so", a_so=library).split("arch = sm_")[1:]:
        for name, *numbers in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", section):
            dumped[section.split()[0], name] = tuple(map(int, numbers))
    assert len(dumped) == 6
    assert {key: (used.registers, used.stack, used.shared_memory) for key, used in kernels.items()} == dumped

    pattern = r"function '(\S+)' for 'sm_(\w+)'\n.*\n.* (\d+) bytes spill stores, (\d+) bytes spill loads"
    logged = re.findall(pattern, log.decode())
    spills = {(arch, name): (int(stores), int(loads)) for name, arch, stores, loads in logged}
    assert {key: (used.spill_stores, used.spill_loads) for key, used in kernels.items()} == spills
    assert min(spills["80", "_Z3mixILi40EEvPdi"]) > 1000
    assert re.search(r"stacked +sm_90a +\d+ +200 +0 / 0 +1424 +64", cli("inspect", wheel, "--kernels").stdout)


@pytest.mark.parametrize("form", ["-cubin", "-fatbin --compress-mode=speed -Xfatbin=-compress-all"])
def test_bare_cubins_and_lz4(wheel_of, form):
    (wheel,) = kbuild.inspect(wheel_of(f"{form} -arch=sm_80 '-DBOUNDS=__launch_bounds__(96)'"), kernels=True).wheels
    assert {kernel.short_name: kernel.resources.max_threads for kernel in wheel.kernels} == {
        "mix<40>": 96,
        "stacked": None,
    }
    assert wheel.libraries[0].fatbins[0].images[0].compression == ("lz4" if "fatbin" in form else "none")


def test_a_cubin_from_before_spills_were_marked_does_not_claim_to_have_none(sandboxed, tmp_path):
    cubin = sandboxed("nvcc -cubin -arch=sm_80 '-DBOUNDS=__launch_bounds__(96)' a.cu -o out", a_cu=SOURCE)
    wheel = make_wheel(tmp_path, {"acme/code": cubin[:20] + bytes([124]) + cubin[21:]})
    kernels = kbuild.inspect(wheel, kernels=True).wheels[0].kernels
    assert {kernel.short_name: kernel.resources.spills for kernel in kernels} == {"mix<40>": 0, "stacked": None}


def test_a_gpu_gets_the_kernels_of_the_code_that_it_loads(wheel_of):
    wheel = wheel_of("-fatbin -arch=sm_80 -DBOUNDS=")
    (facts,) = read_wheels([wheel], ignore)

    def loaded(gpu):
        return {(kernel.short_name, bool(kernel.resources)) for kernel in read_kernels(wheel, facts, gpu).kernels}

    assert loaded((8, 6)) == {("mix<40>", True), ("stacked", True)}
    assert loaded((9, 0)) == {("mix<40>", False), ("stacked", False)}
    assert loaded((7, 5)) == set()


def test_diff_names_spills_and_flags_and_keeps_its_exit_code(wheel_of):
    roomy = wheel_of("-fatbin -arch=sm_80 -DBOUNDS=")
    cramped = wheel_of(f"-fatbin -arch=sm_80 {CRAMPED}")
    said = cli("diff", roomy, cramped).stdout
    assert re.search(r"mix<40> for sm_80 +no spills +[\d,]+ B of spills", said)
    assert re.search(r"ptxas options +none +-maxrregcount 32", said)
    assert "nothing was lost" not in said
    back = kbuild.diff(cramped, roomy)
    assert not back.lost
    assert [change.regression for change in back.changes if change.name == "mix<40> for sm_80"] == ["occupancy"]


def test_diff_names_the_tools_and_settings_of_kbuilds_own_wheels(demo, tmp_path):
    contents = read_zip(demo["path"])
    edits = {"kbuild.json": {b'"13.0"': b'"13.2"', b'"2.11.0"': b'"2.15.0"'}, ".cdx.json": {b'"13.4.0"': b'"14.3.0"'}}
    for ending, replacements in edits.items():
        member = next(name for name in contents if name.endswith(ending))
        for old, new in replacements.items():
            contents[member] = contents[member].replace(old, new)
    wheel = write_zip(tmp_path / demo["wheel"], contents)
    manifest = json.loads(Path(demo["manifest"]).read_text())
    manifest["wheel"]["sha256"] = sha256(wheel)
    manifest["recipe"]["build"]["env"]["NVCC_APPEND_FLAGS"] = "--use_fast_math"
    manifest["source"]["files"]["CMakeLists.txt"] = "0" * 64
    Path(f"{wheel}.manifest.json").write_text(json.dumps(manifest))
    assert {
        change.name: change.new for change in kbuild.diff(demo["path"], wheel).changes if change.kind == "build"
    } == {
        "CUDA": "13.2",
        "torch": "2.15.0",
        "C++ compiler": "14.3.0",
        "build.env.NVCC_APPEND_FLAGS": "--use_fast_math",
        "CMakeLists.txt": "0" * 12,
    }


def resources(registers=32, spills=0, shared=0, threads=None, stack=0):
    return Resources(
        registers=registers, stack=stack, spill_stores=spills, spill_loads=0, shared_memory=shared, max_threads=threads
    )


def kernel(name, arch="90", **used):
    used = resources(**used)
    name = f"void {name}(float*)"
    return Kernel(
        name=name, symbol="", member="", source="", arch=arch, resources=used, occupancy=occupancy(used, arch)
    )


@pytest.mark.parametrize(
    ("old", "new", "regressions"),
    [
        ([kernel("a")], [kernel("a", spills=4)], ["spill"]),
        ([kernel("a", spills=100)], [kernel("a", spills=108)], []),
        ([kernel("a", spills=100)], [kernel("a", spills=200)], ["spill"]),
        ([kernel("a")], [kernel("a", stack=200)], []),
        ([kernel("a")], [kernel("a", stack=200, spills=None)], ["spill"]),
        ([kernel("a", stack=200, spills=None)], [kernel("a", stack=200, spills=900)], []),
        ([kernel("a"), kernel("cub::EmptyKernel<void>")], [kernel("a")], []),
        ([kernel("a", registers=24)], [kernel("a", registers=32)], []),
        ([kernel("a")], [kernel("a", "90a", registers=33)], ["occupancy"]),
        ([kernel("a")], [kernel("a", shared=48 << 10)], ["occupancy"]),
        ([kernel("a"), kernel("b")], [kernel("a")], ["kernel"]),
        ([kernel("a<1>"), kernel("a<2>")], [kernel("a<1>")], ["kernel"]),
        ([kernel("a<1>")], [kernel("a<1, true>")], []),
        ([kernel("a<1>")], [kernel("a<1, true>", spills=8)], ["spill"]),
        ([kernel("a<1>")], [kernel("a<1>"), kernel("a<2>", registers=200)], []),
        ([kernel("cub::CUB_200802_SM_900::sort")], [kernel("cub::_V_300001_SM_900::sort")], []),
        ([kernel("a"), kernel("a", "80")], [kernel("a")], []),
    ],
)
def test_which_changes_of_a_kernel_are_regressions(old, new, regressions):
    assert [change.regression for change in kernel_changes(old, new) if change.regression] == regressions


@pytest.mark.parametrize(
    ("arch", "used", "warps"),
    [
        ("90a", resources(32), 64),
        ("89", resources(32), 48),
        ("90a", resources(168, threads=384), 12),
        ("80", resources(65, threads=128), 28),
        ("80", resources(32, shared=40 << 10, threads=128), 16),
        ("90", resources(32, shared=41 << 10, threads=128), 20),
    ],
)
def test_occupancy(arch, used, warps):
    assert occupancy(used, arch) == warps


def test_short_names():
    signature = "void _INTERNAL_12ab_4_a_cu_34::(anonymous namespace)::k<(Mode)1>(int (*)(int), float)"
    assert (short_name(signature), short_name("plain")) == ("k<(Mode)1>", "plain")


@given(edits=st.lists(st.tuples(st.integers(0, 1 << 16), st.integers(0, 255)), min_size=20, max_size=60))
def test_a_damaged_cubin_is_read_or_refused(sandboxed, edits):
    data = bytearray(sandboxed("nvcc -cubin -arch=sm_80 a.cu -o out", a_cu="__global__ void k(int* x) { *x = 1; }"))
    for offset, value in edits:
        data[offset * 131 % len(data)] = value
    try:
        assert len(read_cubin(bytes(data)).kernels) < 20
    except Malformed as error:
        assert "a cubin is damaged" in str(error)


@pytest.mark.parametrize(("flag", "codes"), [("-G", ["debug-code"]), ("-lineinfo", [])])
def test_debug_code_is_a_warning(cuda, sandboxed, check, flag, codes):
    cubin = sandboxed(f"nvcc -cubin -arch=sm_80 {flag} a.cu -o out", a_cu="__global__ void k() {}")
    for code in (cuda("sm_80", flags=flag), cubin):
        report = check(code)
        assert (report.verdict, [found.code for found in report.findings]) == ("pass", codes)
