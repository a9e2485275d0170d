import pytest
import torch
from classic_ext import twice


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.smoke)]
)
def test_twice(device):
    x = torch.randn(100, device=device)
    assert torch.equal(twice(x), 2 * x)
    with pytest.raises(RuntimeError, match="twice takes float32"):
        twice(x.double())
