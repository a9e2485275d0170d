import pytest
import torch


@pytest.mark.cpu
def test_streams_regex_filesystem_and_exceptions(tmp_path, capfd):
    assert torch.ops.runtime.exercise(str(tmp_path)) == "3.14 ff sm_Na 1234 4 1 across 0.25"
    assert capfd.readouterr().out == "cout 1.5\n"
    with pytest.raises(RuntimeError, match="thrown through torch"):
        torch.ops.runtime.fail()
