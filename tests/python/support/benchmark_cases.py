"""The programs that `benchmark.py` times."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import Dim

from support.function_module import Function
from support.wide_cases import WIDE, calibrated


@dataclass(frozen=True)
class Case:
    module: torch.nn.Module
    args: tuple
    dynamic_shapes: Any = None
    is_exact: bool = False
    precision: str = "float32"
    in_float32: "Case | None" = None


class Text(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return (self.model(input_ids=ids, attention_mask=mask).last_hidden_state,)


class Image(Text):
    def forward(self, pixels):
        return (self.model(pixel_values=pixels)[0],)


def _pretrained(auto_class, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    return model


def _text_case(model, batch, length, dynamic):
    sizes = {1: Dim("length", min=2, max=512)}
    args = torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    return Case(Text(model).eval(), args, (sizes, sizes) if dynamic else None)


def _image_case(model, batch, size, dynamic):
    sizes = ({0: Dim("batch", max=64)},) if dynamic else None
    return Case(model.eval(), (torch.randn(batch, 3, size, size),), sizes)


def text(name, batch=1, length=128, dynamic=False):
    return _text_case(_pretrained("AutoModel", name), batch, length, dynamic)


def image(name, batch=1, size=224, dynamic=False, auto_class="AutoModelForImageClassification"):
    return _image_case(Image(_pretrained(auto_class, name)), batch, size, dynamic)


def _configuration(architecture, **options):
    import transformers

    return getattr(transformers, f"{architecture}Config")(**options)


def untrained_text(architecture, batch, length, dynamic=False, **options):
    from transformers import AutoModelForTextEncoding

    config = _configuration(architecture, use_cache=False, **options)
    return _text_case(AutoModelForTextEncoding.from_config(config), batch, length, dynamic)


def untrained(architecture, batch=1, size=224, dynamic=False, **options):
    """Random weights time the same."""
    from transformers import AutoModelForImageClassification

    config = _configuration(architecture, **options)
    model = Image(AutoModelForImageClassification.from_config(config))
    calibrated(model, (batch, 3, size, size))
    return _image_case(model, batch, size, dynamic)


def division(function, dtype, has_divisor=False):
    count = 2**20
    if dtype.is_floating_point:
        args = torch.randn(count) * 1000, torch.rand(count) * 10 + 0.1
    else:
        args = (
            torch.randint(-(10**9), 10**9, (count,), dtype=dtype),
            torch.randint(1, 1000, (count,), dtype=dtype),
        )
    return Case(Function(function).eval(), args[: 1 + has_divisor], is_exact=True)


def transform(rows, length):
    return Case(Function(lambda x: (torch.fft.rfft(x),)), (torch.randn(rows, length),))


def systems(count, size):
    args = torch.randn(count, size, size) + size**0.5 * torch.eye(size), torch.randn(count, size, 1)
    return Case(Function(lambda a, b: (torch.linalg.solve(a, b),)), args)


def in_bfloat16(name):
    case = CASES[name]()
    args = tuple(x.bfloat16() if x.is_floating_point() else x for x in case.args)
    return Case(copy.deepcopy(case.module).bfloat16(), args, precision="bfloat16", in_float32=case)


def in_int8(name):
    from support.quantized import quantized_by_pt2e

    case = CASES[name]()
    module = quantized_by_pt2e(copy.deepcopy(case.module), case.args)
    return Case(module, case.args, precision="int8", in_float32=case)


NARROWED = ["MiniLM", "ResNet-50", "MobileNetV2"]
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
SUITES = {
    "models": {
        "MiniLM": partial(text, MINILM),
        "DistilGPT2": partial(text, "distilbert/distilgpt2"),
        "ResNet-50": partial(image, RESNET),
        "ViT-base": partial(image, "google/vit-base-patch16-224"),
    },
    "others": {
        "DistilBERT, 3 x 77": partial(text, "distilbert/distilbert-base-uncased", 3, 77),
        "DINOv2-small": partial(image, "facebook/dinov2-small", auto_class="AutoModel"),
        "MobileNetV2": partial(untrained, "MobileNetV2"),
        "ConvNeXt-tiny": partial(untrained, "ConvNext"),
        "MiniLM, dynamic length 101": partial(text, MINILM, 1, 101, dynamic=True),
        "ResNet-50 at 160, dynamic batch 3": partial(image, RESNET, 3, 160, dynamic=True),
        "EfficientNet-B0": partial(
            untrained, "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
        ),
        "Swin-tiny": partial(untrained, "Swin"),
        "RegNet-Y": partial(untrained, "RegNet"),
        "T5-small encoder, 300": partial(untrained_text, "T5", 1, 300),
    },
    "wide": {name: lambda make=make: Case(*make()) for name, make in WIDE.items()},
    "unseen": {  # No schedule is tuned or profiled on these.
        "MobileNetV1 at 191": partial(untrained, "MobileNetV1", 1, 191),
        "ResNet-18 at 199": partial(
            untrained,
            "ResNet",
            1,
            199,
            layer_type="basic",
            depths=[2] * 4,
            hidden_sizes=[64, 128, 256, 512],
        ),
        "MobileViT, dynamic batch 2": partial(untrained, "MobileViT", 2, 256, dynamic=True),
        "SegFormer-B0": partial(untrained, "Segformer"),
        "ELECTRA-small, 5 x 53": partial(untrained_text, "Electra", 5, 53),
        "ALBERT, dynamic length 39": partial(
            untrained_text,
            "Albert",
            1,
            39,
            True,
            hidden_size=768,
            num_attention_heads=12,
            intermediate_size=3072,
        ),
    },
    "bfloat16": {f"{name}, bfloat16": partial(in_bfloat16, name) for name in NARROWED},
    "int8": {f"{name}, int8": partial(in_int8, name) for name in NARROWED},
    "algebra": {
        **{
            f"{n} FFTs of {size}": partial(transform, n, size)
            for n, size in ((3000, 400), (1000, 1024))
        },
        **{
            f"{n} solves of {size}": partial(systems, n, size)
            for n, size in ((10_000, 4), (32, 128))
        },
    },
    "division": {
        "int64 x // 7": partial(division, lambda x: (x // 7,), torch.int64),
        "int32 x // y": partial(division, lambda x, y: (x // y,), torch.int32, True),
        "int64 x / 3": partial(division, lambda x: (x / 3,), torch.int64),
        "float32 x // y": partial(division, lambda x, y: (x // y,), torch.float32, True),
        "float32 x % 6.2831853": partial(division, lambda x: (x % 6.2831853,), torch.float32),
        "int64 unravel": partial(
            division, lambda i: (i // 50176, i % 50176 // 224, i % 224), torch.int64
        ),
    },
}
CASES = {name: make for suite in SUITES.values() for name, make in suite.items()}


def make_case(name):
    torch.manual_seed(0)
    return CASES[name]()
