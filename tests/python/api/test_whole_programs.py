"""Models with the steps around them that are usually left to Python."""

import torch
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama

import torch_relax_div as trd
from support import zoo
from support.harness import check


def test_whisper_from_a_waveform():
    case, extractor = zoo.MODELS["whisper"](), hf.WhisperFeatureExtractor(feature_size=16)
    filters = torch.from_numpy(extractor.mel_filters).float()

    def transcribe(sound, tokens):
        frames = torch.stft(sound, 400, 160, window=torch.hann_window(400), return_complex=True)
        levels = (filters.T @ frames[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return case.module((torch.maximum(levels, levels.max() - 8) + 4) / 4, tokens)

    check(transcribe, torch.randn(2, 32 * 160), case.args[1])


def test_a_llama_that_rotates_by_complex_numbers(monkeypatch):
    def rotated(query, key, cos, sin, **_):
        turns = torch.complex(cos.chunk(2, -1)[0], sin.chunk(2, -1)[0])[:, None]
        pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (query, key))
        return [torch.view_as_real(z * turns).flatten(-2) for z in pairs]

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated)
    case = zoo.MODELS["llama"]()
    assert "complex" in str(torch.export.export(case.module, case.args))
    check(case.module, *case.args)


def test_a_step_of_diffusion_has_eagers_mean_and_spread():
    denoiser = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False)

    def step(x, beta):
        return (x - beta * denoiser(x)) / (1 - beta).sqrt() + beta.sqrt() * torch.randn_like(x)

    args = torch.randn(1, 2, 4, 4).repeat(4000, 1, 1, 1), torch.tensor(0.25)
    ours, eager = (torch.std_mean(run(*args), 0) for run in (trd.compile(step, args), step))
    torch.testing.assert_close(ours, eager, atol=0.06, rtol=0)  # Five standard errors.
