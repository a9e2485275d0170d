import kbuild_kernels as kernels
import pytest
import torch
from kbuild_kernels import reference

pytestmark = pytest.mark.cpu


def test_shapes_are_known_without_running():
    x, weight = torch.empty(2, 3, 64, device="meta"), torch.empty(64, device="meta")
    assert kernels.rmsnorm(x, weight).shape == (2, 3, 64)
    assert kernels.silu_and_mul(x).shape == (2, 3, 32)
    assert kernels.fused_add_rmsnorm(x, torch.empty_like(x), weight) is None


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 8), r"silu_and_mul: x must be on a CUDA device, but is Float\[2, 8\] on cpu"),
        (torch.ones(2, 8, dtype=torch.int32), "x must be float16, bfloat16 or float32, but is Int"),
        (torch.ones(()), "at least one dimension"),
    ],
)
def test_bad_input_is_named(x, message):
    with pytest.raises(RuntimeError, match=message):
        kernels.silu_and_mul(x)


def test_reference_agrees_with_torch():
    x, weight = torch.randn(5, 33), torch.randn(33)
    torch.testing.assert_close(reference.rmsnorm(x, weight), torch.rms_norm(x, (33,), weight, 1e-6))
