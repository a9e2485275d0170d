import pytest

from kernels import get_kernel

fill_ops = get_kernel("acme/fill-ops", version=3)


@pytest.mark.cpu
def test_values():
    assert fill_ops.values() == [1, 3, 20, 80, 9038]


def test_ones():
    assert fill_ops.ones(3).tolist() == [1, 1, 1]
