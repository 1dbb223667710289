"""Quantises a model to int8 as torchao's manual says to for x86."""

import torch
from torchao.quantization.pt2e import allow_exported_model_train_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


@torch.no_grad()
def quantized_by_pt2e(model, args, is_dynamic=False):
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    module = torch.export.export(model, args).module()
    module.graph.eliminate_dead_code()  # The quantiser fails on a layer whose result is unused.
    observed = quantize_pt2e.prepare_pt2e(module, quantizer)
    observed(*args)
    return allow_exported_model_train_eval(quantize_pt2e.convert_pt2e(observed))
