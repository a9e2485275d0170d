import pytest
import torch
from hardcoded import triple


@pytest.mark.cpu
def test_a_cpu_tensor_is_refused():
    with pytest.raises(RuntimeError, match="CUDA tensor"):
        triple(torch.ones(3))


def test_result():
    x = torch.arange(1000.0, device="cuda")
    triple(x)
    assert x.tolist() == [3 * n for n in range(1000)]
