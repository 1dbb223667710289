"""Greedy text generation on a static KV cache, with a prompt of any length.

The cache is the compiled module's state. One build serves the prompt and each later token.
"""

import argparse
import time

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torch_relax_div as trd

CAPACITY = 256  # Tokens, prompt included.


class Step(torch.nn.Module):
    """Reads new tokens, and returns the logits of the next one."""

    def __init__(self, model):
        super().__init__()
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = config.hidden_size // config.num_attention_heads
        self.model, self.cache = model, StaticCache(config, max_cache_len=CAPACITY)
        self.cache.early_initialization(1, heads, width, model.dtype, model.device)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{number}", getattr(layer, name))

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits[:, -1]


def generate(step, prompt, count):
    started, tokens = time.perf_counter(), [prompt]
    for _ in range(count):
        tokens.append(step(tokens[-1]).argmax(-1, keepdim=True))
    return torch.cat(tokens[1:], 1)[0].tolist(), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why can you not divide by zero?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--save", metavar="FILE", help="save the compiled model")
    parser.add_argument("--load", metavar="FILE", help="run a saved model instead of compiling")
    arguments = parser.parse_args()

    tokenizer, text = AutoTokenizer.from_pretrained(arguments.model), arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer(text, return_tensors="pt").input_ids
    if prompt.shape[1] + arguments.tokens > CAPACITY:
        parser.error(f"the prompt and the new tokens must not exceed {CAPACITY} tokens")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()

    if arguments.load:
        run = trd.load(arguments.load)
    else:
        example, length = (
            torch.zeros(1, 4, dtype=torch.int64),
            Dim("length", min=1, max=CAPACITY - 1),
        )
        exported = torch.export.export(
            Step(model), (example,), dynamic_shapes=({1: length},), strict=True
        )
        run = trd.compile(exported)
    if arguments.save:
        run.save(arguments.save)

    ours, seconds = generate(run, prompt, arguments.tokens)
    eager, eager_seconds = generate(Step(model), prompt, arguments.tokens)
    print(tokenizer.decode(ours))
    print(
        f"{len(ours) / seconds:.1f} tokens a second; eager makes {len(eager) / eager_seconds:.1f}."
    )
    assert ours == eager, "the tokens differ from eager's"
    print("The tokens are eager's.")


if __name__ == "__main__":
    with torch.no_grad():
        main()
