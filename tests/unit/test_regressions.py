"""The rules for kernel coverage, for calling a wheel slower, and for choosing what to compare it with."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from kbuild.model.benchmark import Timing
from kbuild.model.kernels import Kernel
from kbuild.model.manifest import Manifest
from kbuild.model.recipe import AcceptedRegression, Benchmarks
from kbuild.model.store import Catalog
from kbuild.releasing.comparing import accepted
from kbuild.releasing.report import Regression
from kbuild.store.predecessors import predecessor
from kbuild.testing.benchmarks import take_turns
from kbuild.testing.coverage import coverage_of
from kbuild.testing.launches import Launches
from support import ROOT

MANIFEST = msgspec.json.decode((ROOT / "tests/samples/manifest-1.json").read_bytes(), type=Manifest)
CATALOG = msgspec.json.decode((ROOT / "tests/samples/store-1/stable/demo/catalog.json").read_bytes(), type=Catalog)
OF_FRAMEWORKS = {
    "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_",
    "nvjet_tst_64x8_64x16_4x2_h_bz_TNT",
    "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32",
    "cupy_add__float32_float32_float32",
}


def kernel(name, source="a.cu", member="acme/_C.so"):
    return Kernel(name=name, symbol=name, member=member, source=source, arch="90", resources=None)


def test_only_the_wheels_own_kernels_are_counted_and_each_only_once():
    kernels = [kernel("ran"), kernel("ran", "b.cu"), kernel("idle", "b.cu"), kernel("cub::detail::EmptyKernel<void>")]
    kernels.append(kernel("bundled", member="acme.libs/libcufft.so"))
    launches = Launches(frozenset({"ran", "bundled", *OF_FRAMEWORKS}), False, "")
    coverage = coverage_of(kernels, launches, compiles_at_run_time=False)
    assert (coverage.summary, coverage.missed) == ("1 of 2 kernels ran", {"b.cu": ("idle",)})


@pytest.mark.parametrize(
    "own", [[], ["main_kernel"], ["_ZN9deep_gemm23sm90_fp8_gemm_1d2d_implILj0EEEvPf", "add_kernel"]]
)
def test_kernels_from_run_time_are_told_from_those_of_frameworks(own):
    launches = Launches(frozenset({*own, *OF_FRAMEWORKS}), False, "")
    assert coverage_of([], launches, compiles_at_run_time=True).ran == len(own)


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ([104] * 7, "same"),
        ([106] * 7, "slower"),
        ([90] * 7, "faster"),
        ([100] * 6 + [900], "same"),
        ([110] * 6 + [900], "slower"),
        ([100] + [145] * 6, "same"),
        ([106, 107, 108, 115, 125, 130, 140], "noisy"),
    ],
)
def test_slower_means_beyond_both_the_tolerance_and_the_noise(new, verdict):
    assert Timing.of("it", [100] * 7, new, 5).verdict == verdict


def test_simulated_noise_raises_no_alarm_and_hides_no_slowdown():
    generator = random.Random(0)

    def verdicts(slowdown):
        def turn(factor):
            return lambda: {"it": factor * generator.gauss(1, 0.01)}

        return {take_turns(turn(1), turn(1 + slowdown), Benchmarks())[0][0].verdict for _ in range(300)}

    assert (verdicts(0), verdicts(0.1)) == ({"same"}, {"slower"})


@pytest.mark.parametrize(("new_time", "order"), [(1, "noonno"), (2, "noonnoonnoonno")])
def test_the_wheels_alternate_and_only_a_suspect_gets_every_turn(new_time, order):
    ran = []
    timings, left_out = take_turns(
        lambda: ran.append("o") or {"it": 1}, lambda: ran.append("n") or {"it": new_time, "added": 1}, Benchmarks()
    )
    assert ("".join(ran), [timing.name for timing in timings], left_out) == (order, ["it"], ["added"])


@pytest.mark.parametrize(
    ("entry", "applies"),
    [
        ({}, True),
        ({"name": "test_it[16-5]"}, True),
        ({"name": "test_it[16*"}, True),
        ({"name": "test_it"}, False),
        ({"kind": "spill"}, False),
        ({"version": MANIFEST.base_version + ".0"}, True),
        ({"version": "99"}, False),
    ],
)
def test_which_regressions_a_recipe_accepts(entry, applies):
    entries = (AcceptedRegression(**{"kind": "speed", "reason": "why", **entry}),)
    manifest = replace(MANIFEST, recipe=replace(MANIFEST.recipe, accepted_regressions=entries))
    waiver = accepted(Regression(kind="speed", name="test_it[16-5]", detail=""), manifest).waiver
    assert waiver == ("why" if applies else None)


def entry(version, cuda="cu130", family="90", cpu="x86_64"):
    file = f"demo-{version}+{cuda}.torch2.10stable.sm{family}-py3-none-manylinux_2_28_{cpu}.whl"
    names = {"file": file, "version": version, "files": {f"{file}.metadata": "0" * 64}}
    variant = f"torch2.10stable-{cuda}/linux-{cpu}/sm{family}"
    return replace(CATALOG.wheels[0], variant=variant, families=(family,), **names)


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (entry("1.10"), [entry("1.9"), entry("2", cuda="cu128")]),
        (entry("2", cuda="cu128"), [entry("1", cuda="cu129"), entry("3", family="80")]),
        (None, [entry("1", family="80"), entry("1", cpu="aarch64")]),
    ],
)
def test_the_predecessor_is_the_nearest_wheel_for_the_same_gpus(chosen, others):
    assert MANIFEST.cell.variant == entry("1").variant
    assert predecessor(CATALOG.emptied().with_items(filter(None, [chosen, *others])), MANIFEST) == chosen
