"""Benchmark programs of many kinds, with random weights."""

from functools import partial

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree


class Flat(nn.Module):
    """Gives a model's tensors as a tuple."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.model(x))))


def calibrated(model, shape):
    """With the batch norms' statistics set, so that nothing underflows."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, *shape[1:]))
    return model.eval()


def _program(make, *shape, dynamic=None):
    sizes = None if dynamic is None else ({dynamic: Dim.AUTO},)
    return calibrated(Flat(make()), shape), (torch.randn(shape),), sizes


def _torchvision(name, **options):
    from torchvision.models import get_model

    return get_model(name, **options)


def _timm(name):
    import timm

    return timm.create_model(name)


def _feature_pyramid():
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d)


def _wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=4, apply_spec_augment=False))


def _whisper_encoder():
    from transformers import WhisperConfig, WhisperModel

    return WhisperModel(WhisperConfig(vocab_size=51865)).encoder


class Denoiser(nn.Module):
    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            block_out_channels=(64, 128, 256),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            attention_head_dim=32,
        )

    def forward(self, x):
        return self.unet(x, x[:, 0, 0, 0].abs() * 9).sample


class UNet(nn.Module):
    def __init__(self, inputs=3, width=16, levels=4):
        super().__init__()
        self.enter, self.inner = self._block(inputs, width), None
        if levels:
            self.inner = nn.Sequential(
                nn.MaxPool2d(2),
                UNet(width, 2 * width, levels - 1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.leave = self._block(2 * width, width)

    @staticmethod
    def _block(inputs, width):
        def layers(n):
            return nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()

        return nn.Sequential(*layers(inputs), *layers(width))

    def forward(self, x):
        x = self.enter(x)
        return self.leave(torch.cat([x, self.inner(x)], 1)) if self.inner else x


def _dcgan():
    layers = [nn.ConvTranspose2d(100, 512, 4)]
    for inputs, outputs in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)
    return nn.Sequential(*layers, nn.Tanh())


def _vision(name, batch=1, size=224, dynamic=None, **options):
    make = partial(_torchvision, name, **options)
    return partial(_program, make, batch, 3, size, size, dynamic=dynamic)


# Each gives a module, its arguments and their dynamic shapes.
WIDE = {
    "DenseNet-121": _vision("densenet121"),
    "GoogLeNet": _vision("googlenet", aux_logits=False, init_weights=False),
    "ShuffleNetV2": _vision("shufflenet_v2_x1_0"),
    "MobileNetV3, batch 16": _vision("mobilenet_v3_small", 16),
    "SqueezeNet, dynamic batch 16": _vision("squeezenet1_1", 16, dynamic=0),
    "GhostNet": partial(_program, partial(_timm, "ghostnet_100"), 1, 3, 224, 224),
    "3-D ResNet-18": partial(_program, partial(_torchvision, "r3d_18"), 1, 3, 8, 112, 112),
    "U-Net": partial(_program, UNet, 1, 3, 192, 192),
    "DCGAN, batch 16": partial(_program, _dcgan, 16, 100, 1, 1),
    "Feature pyramid": partial(_program, _feature_pyramid, 1, 3, 256, 320),
    "Diffusion U-Net": partial(_program, Denoiser, 1, 3, 32, 32),
    "Wav2Vec2, dynamic 2 s": partial(_program, _wav2vec2, 1, 32000, dynamic=1),
    "Whisper-tiny encoder": partial(_program, _whisper_encoder, 1, 80, 3000),
    "LSTM, 2 layers": partial(_program, partial(nn.LSTM, 128, 256, 2), 64, 1, 128),
    "GRU, both ways, batch 16": partial(
        _program, partial(nn.GRU, 128, 256, batch_first=True, bidirectional=True), 16, 50, 128
    ),
}
