#!/usr/bin/env python3
"""Times reading a prompt and making tokens beside llama.cpp, on the same weights and threads.

It needs `llama-bench` and `llama-quantize` on the path. Files are kept in the given folder.
"""

import argparse
import copy
import json
import statistics
import subprocess
import time
from pathlib import Path

import gguf
import torch
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_relax_div as trd

CAPACITY, PROMPT, TOKENS, DEPTHS = 4096, 512, 32, (128, 2048)
RANDOM_LLAMA = LlamaConfig(
    vocab_size=32000, hidden_size=1536, intermediate_size=4096, num_hidden_layers=16,
    num_attention_heads=24, num_key_value_heads=8, max_position_embeddings=CAPACITY,
)  # fmt: skip
# Ours, llama.cpp's format of the same size, and the dtype of both caches.
PRECISIONS = {
    "float32": (None, "F32", "f32"),
    "bfloat16": (None, "BF16", "bf16"),
    "int8": (ao.Int8WeightOnlyConfig(), "Q8_0", "f32"),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "Q4_0", "f32"),
}


def load_model(name):
    if name != "random":
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(RANDOM_LLAMA).eval()


def write_gguf(model, path):
    """Without a vocabulary, which timing does not need."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def at_precision(model, precision):
    model = copy.deepcopy(model).to(getattr(torch, precision) if "float" in precision else None)
    if config := PRECISIONS[precision][0]:
        ao.quantize_(model, config)
    return model


def prepare(name, precision, stem):
    """Writes both files, and checks our logits against eager's."""
    model, source = load_model(name), stem.with_name(f"{stem.name.rpartition('-')[0]}.gguf")
    if not source.exists():
        write_gguf(model, source)
    command = "llama-quantize", "--pure", source, f"{stem}.gguf", PRECISIONS[precision][1]
    subprocess.run(command, check=True, capture_output=True)
    model, started = at_precision(model, precision), time.perf_counter()
    generator = trd.compile_generator(model, capacity=CAPACITY)
    seconds = time.perf_counter() - started
    generator.save(f"{stem}.trd")
    tokens = torch.randint(0, model.config.vocab_size, (1, 21))
    expected = model(tokens).logits[0, -2:].float()
    pieces = (
        generator.module(tokens[:, :20], torch.tensor(0)),
        generator.module(tokens[:, 20:], torch.tensor(20)),
    )
    error = (torch.stack(pieces) - expected).abs().max() / expected.abs().max()
    print(
        f"{stem.name}: compiled in {seconds:.0f} s; logits are within {error:.1e} of eager's largest"
    )


def our_rates(step):
    def seconds(count, start):
        tokens, started = torch.randint(0, 999, (1, count)), time.perf_counter()
        int(step(tokens, torch.tensor(start)).argmax())
        return time.perf_counter() - started

    rates = [PROMPT / seconds(PROMPT, 0)]
    return rates + [TOKENS / sum(seconds(1, depth + n) for n in range(TOKENS)) for depth in DEPTHS]


def their_rates(stem, cache, depths):
    command = ["llama-bench", "-m", f"{stem}.gguf", "-t", torch.get_num_threads(), "-o", "json"]
    command += ["-r", 1, "-ctk", cache, "-ctv", cache]
    runs = ["-p", PROMPT, "-n", 0], ["-p", 0, "-n", TOKENS, "-d", ",".join(map(str, depths))]
    printed = (
        subprocess.run([*map(str, command + run)], check=True, capture_output=True) for run in runs
    )
    return [row["avg_ts"] for done in printed for row in json.loads(done.stdout)]


def bandwidth():
    """Bytes a second that the threads can read."""
    data, times = torch.ones(1 << 28), []
    for _ in range(5):
        started = time.perf_counter()
        data.sum()
        times.append(time.perf_counter() - started)
    return data.nbytes / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "random"]
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--their-cache", help="a type for llama.cpp's cache; by default, ours")
    parser.add_argument("--turns", type=int, default=3, help="0 only writes the files")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    cases = [
        (x, y, arguments.folder / f"{Path(x).name}-{y}")
        for x in arguments.models
        for y in arguments.precisions
    ]
    for name, precision, stem in cases:
        if not Path(f"{stem}.trd").exists():
            prepare(name, precision, stem)
    for _, precision, stem in cases if arguments.turns else ():
        step, cache = trd.load(f"{stem}.trd"), arguments.their_cache or PRECISIONS[precision][2]
        for start in range(0, max(DEPTHS), PROMPT):
            step(torch.randint(0, 999, (1, PROMPT)), torch.tensor(start))
        turns = [
            (our_rates(step), their_rates(stem, cache, DEPTHS)) for _ in range(arguments.turns)
        ]
        ours, theirs = ([statistics.median(x) for x in zip(*side)] for side in zip(*turns))
        names = "prompt", *(f"depth {depth}" for depth in DEPTHS)
        # All but the table of embeddings are read for each token.
        table = next(x for x in gguf.GGUFReader(f"{stem}.gguf").tensors if "token_embd" in x.name)
        streamed = sum(x.nbytes for x in step._native.weights) - int(table.n_elements) * (
            2 if cache == "bf16" else 4
        )
        figures = (f"{x} {a:.1f} / {b:.1f} = {a / b:.2f}" for x, a, b in zip(names, ours, theirs))
        print(
            f"{stem.name}: {'; '.join(figures)}; {streamed * ours[1] / bandwidth():.0%} of bandwidth",
            flush=True,
        )


if __name__ == "__main__":
    with torch.no_grad():
        main()
