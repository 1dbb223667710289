"""Teaches the translator two custom operators: one by a decomposition, one by a converter."""

import torch
from tvm import relax

import torch_relax_div as trd


@torch.library.custom_op("example::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / 2)


@torch.library.custom_op("example::wave", mutates_args=())
def wave(x: torch.Tensor, height: float = 1.0) -> torch.Tensor:
    return torch.sin(x) * height


halve.register_fake(torch.empty_like)
wave.register_fake(lambda x, height=1.0: torch.empty_like(x))


@trd.decomposition(halve)
def halve_in_torch(x):
    return x / 2


@trd.converter(torch.ops.example.wave.default)
def wave_in_relax(translator, x, height):
    sine = translator.block_builder.emit(relax.op.sin(x))
    return relax.op.multiply(sine, relax.const(height, x.ty.dtype))


def model(x):
    return wave(halve(x), height=3.0)


if __name__ == "__main__":
    x = torch.arange(4.0)
    result = trd.compile(model, (x,))(x)
    torch.testing.assert_close(result, model(x))
    print(result)
