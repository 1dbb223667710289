"""A TVM pipeline with one import line changed, and then with our schedules too."""

import torch
import tvm
from tvm import relax

# It was: from tvm.relax.frontend.torch import from_exported_program
from torch_relax_div import from_exported_program, get_pipeline, host_target


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 2)

    def forward(self, counts):
        return self.linear(counts / 2)


model, counts = Model(), torch.arange(12).reshape(3, 4)
mod = from_exported_program(torch.export.export(model, (counts,)), keep_params_as_input=True)
mod, params = relax.frontend.detach_params(mod)
print(mod.script())

target = host_target()
for executable in (
    relax.build(mod, "llvm"),
    relax.build(mod, target, relax_pipeline=get_pipeline(target)),
):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    (result,) = main(tvm.runtime.tensor(counts.numpy()), *params["main"])
    torch.testing.assert_close(torch.from_dlpack(result), model(counts))
print("Both builds match eager PyTorch.")
