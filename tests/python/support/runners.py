"""How each engine that `benchmark.py` times compiles a case, and loads what it saved."""

import gc
import os
import sys
import time
from types import SimpleNamespace

import torch

ONNX = "model.onnx"


def timed(function, *args, **kwargs):
    gc.collect()  # Or what was left before it would be collected in its time.
    started = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - started


def _export(case):
    return torch.export.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes)


def compile_ours(case, folder):
    import torch_relax_div as trd
    from torch_relax_div.api.cache import finish_writing
    from torch_relax_div.frontend.capture.module import export

    os.environ["TORCH_RELAX_DIV_CACHE"] = str(folder / "cache")
    run, seconds = timed(trd.compile, case.module, case.args, dynamic_shapes=case.dynamic_shapes)
    finish_writing()
    run.save(folder / "model.trd")
    traced, export_seconds = timed(export, case.module, case.args, None, case.dynamic_shapes)
    trd.compile(traced.exported)
    finish_writing()
    _, cached_seconds = timed(trd.compile, traced.exported)
    return {"compile_s": seconds, "cached_share": cached_seconds / (seconds - export_seconds)}


def _quantize_onnx(path, args):
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path)
    feeds = iter([{x.name: array for x, array in zip(model.graph.input, _arrays(args))}])
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if len(args) > 1 else None,
    )


def compile_onnx(case, folder):
    """Engines that read ONNX start from the float32 model, and narrow it their own way."""
    source = case.in_float32 or case
    _, seconds = timed(
        torch.onnx.export,
        source.module,
        source.args,
        folder / ONNX,
        dynamic_shapes=source.dynamic_shapes,
        verbose=False,
    )
    if case.precision == "int8":
        _quantize_onnx(folder / ONNX, source.args)
    return {"compile_s": seconds}


def compile_tvm(case, folder):
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    executable, seconds = timed(lambda: relax.build(from_exported_program(_export(case)), "llvm"))
    executable.export_library(str(folder / "model.so"))
    return {"compile_s": seconds}


# Each loader imports its engine, and gives a function from a folder and a precision to a call.


def our_loader():
    from torch_relax_div import load

    return lambda folder, _: load(folder / "model.trd")


def tvm_loader():
    import tvm

    return lambda folder, _: tvm.relax.VirtualMachine(
        tvm.runtime.load_module(str(folder / "model.so")), tvm.cpu()
    )["main"]


def _arrays(args):
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in args]


def onnxruntime_loader():
    import onnxruntime

    def load(folder, _):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(folder / ONNX, options)
        names = [x.name for x in session.get_inputs()]
        return lambda *args: session.run(None, dict(zip(names, _arrays(args))))

    return load


def openvino_loader():
    sys.modules["openvino_telemetry"] = None  # It would report each run to a server.
    import openvino

    def load(folder, precision):
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
        }
        model = openvino.Core().compile_model(str(folder / ONNX), "CPU", options)
        request = model.create_infer_request()
        return lambda *args: request.infer(
            _arrays(args), share_inputs=True, share_outputs=True
        ).to_tuple()

    return load


def compile_in_torch(backend, is_frozen, case, folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"{backend}_{is_frozen}")
    torch._inductor.config.freezing = is_frozen
    return torch.compile(case.module, backend=backend, dynamic=bool(case.dynamic_shapes))


def compile_static(case, _):
    import torch_relax_div as trd

    return trd.compile(case.module, case.args)


def plain_copy(case, _):
    """Reads and writes as many bytes, in all, as the case does."""
    size = sum(x.nbytes for x in (*case.args, *case.module(*case.args))) // 8
    source, target = torch.ones(size), torch.empty(size)
    return lambda *_: [target.copy_(source)]
