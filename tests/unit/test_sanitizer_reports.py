"""Reading compute-sanitizer's reports. The samples are adapted from reports that it wrote on an H200."""

import pytest

from kbuild.testing.sanitizer import read_report

IN_A_HEADER = """\
========= Barrier error detected. Invalid arguments.
=========     at __syncwarp(unsigned int)+0xa0 in /opt/kbuild/targets/x86_64-linux/include/sm_30_intrinsics.hpp:110
=========     by thread (0,0,0) in block (0,0,0)
=========         Device Frame: add(float *, long)+0x90 in /proc/self/cwd/kernels/add.cu:10
========= Barrier error detected. Invalid arguments.
=========     at __syncwarp(unsigned int)+0xa0 in /opt/kbuild/targets/x86_64-linux/include/sm_30_intrinsics.hpp:110
=========     by thread (1,0,0) in block (0,0,0)
=========         Device Frame: add(float *, long)+0x90 in /proc/self/cwd/kernels/add.cu:10
========= ERROR SUMMARY: 2 errors
"""
WITHOUT_LINES = """\
========= Uninitialized __global__ memory read of size 4 bytes
=========     at add(float *, long)+0x160
=========     by thread (0,0,0) in block (0,0,0)
========= ERROR SUMMARY: 1 error
"""
RACE = """\
========= {}: Race reported between Write access at add(float *, long)+0xb0 in /proc/self/cwd/kernels/add.cu:10
=========     and Read access at add(float *, long)+0xc0 in /proc/self/cwd/kernels/add.cu:11 [1024 hazards]
========= RACECHECK SUMMARY: 1 hazard displayed ({})
"""
BOTH_SIDES = "a race between a write in add at kernels/add.cu:10 and a read in add at kernels/add.cu:11"


@pytest.mark.parametrize(
    ("log", "finding"),
    [
        (IN_A_HEADER, "Barrier error detected. Invalid arguments, in add at kernels/add.cu:10"),
        (
            WITHOUT_LINES,
            "Uninitialized __global__ memory read of size 4 bytes, in add at a line that a build with"
            " --profile lineinfo would name",
        ),
        (RACE.format("Error", "1 error, 0 warnings"), BOTH_SIDES),
        (RACE.format("Warning", "0 errors, 1 warning"), BOTH_SIDES),
    ],
)
def test_each_fault_is_named_once_at_the_projects_own_line(log, finding):
    assert read_report("tool", log, run_failed=False)[0] == [f"tool: {finding}"]


def test_a_clean_racecheck_finds_nothing():
    log = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n"
    assert read_report("racecheck", log, run_failed=False) == ([], "")
