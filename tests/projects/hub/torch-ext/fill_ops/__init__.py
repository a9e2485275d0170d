import torch

from ._ops import add_op_namespace_prefix, ops

VALUE_OPERATOR = add_op_namespace_prefix("value")


def values():
    return [ops.value(index) for index in range(5)]


def ones(count):
    out = torch.empty(count, device="cuda")
    assert ops.fill(out.data_ptr(), count) == 0
    return out
