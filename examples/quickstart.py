"""Division that gives eager PyTorch's answer, and an error instead of a crash."""

import torch

import torch_relax_div as trd


def divide(a, b):
    return a / b, a // b, a.float() // 0.1


a, b = torch.tensor([1, -7, 2**60 + 7]), torch.tensor([2, 2, 3])
run = trd.compile(divide, (a, b))
for name, ours, eager in zip(("a / b", "a // b", "a.float() // 0.1"), run(a, b), divide(a, b)):
    assert torch.equal(ours, eager)
    print(f"{name:>16} = {ours.tolist()}")

try:
    run(a, b * 0)
except ZeroDivisionError as error:
    print(error)
