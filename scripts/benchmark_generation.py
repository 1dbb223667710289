#!/usr/bin/env python3
"""Times reading a prompt and making tokens beside llama.cpp, on the same weights and threads.

It needs `llama-bench` and `llama-quantize` on the path. Files are kept in the given folder.
"""

import argparse
import copy
import json
import multiprocessing
import re
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import torch
from torchao import quantization as ao
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import torch_relax_div as trd

CAPACITY, PROMPT, TOKENS, DEPTHS = 4096, 512, 32, (128, 2048)
RANDOM_LLAMA = LlamaConfig(
    vocab_size=32000, hidden_size=1536, intermediate_size=4096, num_hidden_layers=16,
    num_attention_heads=24, num_key_value_heads=8, max_position_embeddings=CAPACITY,
)  # fmt: skip
# How ours is quantised, and llama.cpp's format of the same size.
PRECISIONS = {
    "float32": (None, "F32"),
    "bfloat16": (None, "BF16"),
    "int8": (ao.Int8WeightOnlyConfig(), "Q8_0"),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "Q4_0"),
}


def load_config(name):
    return RANDOM_LLAMA if name == "random" else AutoConfig.from_pretrained(name)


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
    print(f"{stem.name}: compiled in {seconds:.0f} s; logits off by {error:.1e} of the largest")


def our_rates(step):
    def seconds(count, start):
        tokens, started = torch.randint(0, 999, (1, count)), time.perf_counter()
        int(step(tokens, torch.tensor(start)).argmax())
        return time.perf_counter() - started

    rates = [PROMPT / seconds(PROMPT, 0)]
    return rates + [TOKENS / sum(seconds(1, depth + n) for n in range(TOKENS)) for depth in DEPTHS]


def their_rates(stem, flash):
    """With its default float16 cache, and the best of those forms of attention."""
    command = ["llama-bench", "-m", f"{stem}.gguf", "-t", torch.get_num_threads(), "-o", "json"]

    def best(*options):
        text = map(str, [*command, "-r", 1, *options])
        done = subprocess.run(list(text), check=True, capture_output=True)
        rows = json.loads(done.stdout)
        depths = sorted({row["n_depth"] for row in rows})
        return [max(row["avg_ts"] for row in rows if row["n_depth"] == n) for n in depths]

    decoding = "-p", 0, "-n", TOKENS, "-d", ",".join(map(str, DEPTHS))
    return best("-fa", flash, "-p", PROMPT, "-n", 0) + best("-fa", flash, *decoding)


def bandwidth():
    """Bytes a second that the threads can read."""
    data, times = torch.ones(1 << 28), []
    for _ in range(5):
        started = time.perf_counter()
        data.sum()
        times.append(time.perf_counter() - started)
    return data.nbytes / min(times)


def _fill_cache(path):
    """The peak memory over the bare process, as a share of the weights and the cache."""

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    load, bare = trd.load, peak()
    step = load(path)
    for start in range(0, CAPACITY, PROMPT):
        step(torch.randint(0, 999, (1, PROMPT)), torch.tensor(start))
    return (peak() - bare) / sum(x.nbytes for x in (*step._build.weights(), *step.state.values()))


def memory(stem):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_fill_cache, f"{stem}.trd").result()


def compare(name, stem, turns, flash):
    """Tokens a second, ours over theirs."""
    step, config = trd.load(f"{stem}.trd"), load_config(name)
    for start in range(0, max(DEPTHS), PROMPT):
        step(torch.randint(0, 999, (1, PROMPT)), torch.tensor(start))
    rates = [(our_rates(step), their_rates(stem, flash)) for _ in range(turns)]
    ours, theirs = ([statistics.median(x) for x in zip(*side)] for side in zip(*rates))
    names = "prompt", *(f"depth {depth}" for depth in DEPTHS)
    figures = [f"{x} {a:.1f} / {b:.1f} = {a / b:.2f}" for x, a, b in zip(names, ours, theirs)]
    table = config.vocab_size, config.hidden_size  # A token reads one row of it.
    streamed = sum(x.nbytes for x in step._build.weights() if x.shape != table)
    return f"{'; '.join(figures)}; {streamed * ours[1] / bandwidth():.0%} of the bandwidth"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "random"]
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--flash", default="0,1", help="llama.cpp's flash attention: 0, 1 or both")
    parser.add_argument("--turns", type=int, default=3, help="0 only writes the files")
    parser.add_argument("--memory", action="store_true", help="also fill the cache, and weigh it")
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
    for _, _, stem in cases if arguments.memory else ():
        print(
            f"{stem.name}: peak memory is {memory(stem):.2f} of the weights and cache", flush=True
        )
    for name, _, stem in cases if arguments.turns else ():
        print(f"{stem.name}: {compare(name, stem, arguments.turns, arguments.flash)}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
