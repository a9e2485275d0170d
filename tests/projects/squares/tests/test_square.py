import pytest
import torch
from squares import square


@pytest.mark.cpu
def test_a_cpu_tensor_is_refused():
    with pytest.raises(RuntimeError, match="CUDA tensor"):
        square(torch.ones(3))


def test_result():
    x = torch.arange(1000.0, device="cuda")
    square(x)
    assert x.tolist() == [n * n for n in range(1000)]
