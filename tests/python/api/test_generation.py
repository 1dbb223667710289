"""From a model of `transformers` to streamed tokens."""

from functools import cache

import pytest
import torch
import transformers as hf

import torch_relax_div as trd
from support.marks import exhaustive
from torch_relax_div.api import language

SIZES = {
    **{"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3},
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, head_dim=16, sliding_window=5),
    "gpt2": lambda: hf.GPT2Config(**SIZES),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=5),
    "phi3": lambda: hf.Phi3Config(**SIZES),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, head_dim=16),
    "gpt_neox": lambda: hf.GPTNeoXConfig(**SIZES),
    "opt": lambda: hf.OPTConfig(**SIZES, ffn_dim=48, word_embed_proj_dim=32),
}
PROMPT = [5, 8, 13, 21, 34, 55, 89, 3, 1, 4, 1]


@cache
def compiled(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(language, "_LONGEST_PIECE", 5)
        return model, trd.compile_generator(model, capacity=140)


def greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["llama", "gemma2", *exhaustive(list(CONFIGS)[2:])])
def test_two_requests_at_once_give_eagers_tokens(name):
    model, generator = compiled(name)
    prompts = PROMPT, [7]
    streams = zip(*(generator.stream(prompt, 20) for prompt in prompts))
    assert list(map(list, zip(*streams))) == [greedy(model, prompt, 20) for prompt in prompts]


def test_a_saved_generator_stops_and_samples(tmp_path):
    model, generator = compiled("llama")
    generator.save(tmp_path / "llama.trd")
    stream, expected = (
        trd.TextGenerator(trd.load(tmp_path / "llama.trd")).stream,
        greedy(model, PROMPT, 9),
    )
    assert (
        list(stream(torch.tensor([PROMPT]), stop=expected[4]))
        == expected[: expected.index(expected[4])]
    )
    assert len(list(stream(PROMPT))) == 140 - len(PROMPT)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert list(stream(PROMPT, 9, temperature=2, **narrow)) == expected
    drawn = [list(stream(PROMPT, 9, temperature=2, seed=seed)) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]

    logits, tokens = (model(torch.tensor([PROMPT])).logits[0, -1] / 2).topk(3)
    first = torch.tensor([next(stream(PROMPT, temperature=2, top_k=3)) for _ in range(600)])
    assert ((first == tokens[:, None]).float().mean(1) - logits.softmax(0)).abs().max() < 0.08
    for bad in ([], [PROMPT] * 2, [1] * 140, [0.5]):
        with pytest.raises(ValueError, match="expected one prompt of 1 to 139"):
            stream(bad)
    with pytest.raises(IndexError):
        next(stream([99]))
