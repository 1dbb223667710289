"""Streams a language model's answer, with float32, bfloat16, int8 or int4 weights."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_relax_div as trd


def load_model(name, weights):
    dtype = torch.bfloat16 if weights == "bfloat16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if weights.startswith("int"):
        from torchao import quantization as ao

        ao.quantize_(model, ao.IntxWeightOnlyConfig(getattr(torch, weights), ao.PerGroup(32)))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why can you not divide by zero?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--weights", choices=["float32", "bfloat16", "int8", "int4"], default="float32"
    )
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--save", metavar="FILE", help="save the compiled model")
    parser.add_argument("--load", metavar="FILE", help="run a saved model instead of compiling")
    parser.add_argument("--check", action="store_true", help="compare with eager's greedy tokens")
    arguments = parser.parse_args()

    if arguments.load:
        generator = trd.TextGenerator(trd.load(arguments.load))
    else:
        generator = trd.compile_generator(load_model(arguments.model, arguments.weights))
    if arguments.save:
        generator.save(arguments.save)

    tokenizer, text = AutoTokenizer.from_pretrained(arguments.model), arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt, stop = tokenizer(text, return_tensors="pt").input_ids, tokenizer.eos_token_id

    printer, tokens, started = TextStreamer(tokenizer), [], time.perf_counter()
    for token in generator.stream(
        prompt, arguments.tokens, stop=stop, temperature=arguments.temperature
    ):
        printer.put(torch.tensor([token]))
        tokens.append(token)
    printer.end()
    print(f"{len(tokens) / (time.perf_counter() - started):.1f} tokens a second")

    if arguments.check:
        model = load_model(arguments.model, arguments.weights)
        eager = model.generate(prompt, max_new_tokens=len(tokens), do_sample=False)
        assert tokens == eager[0, prompt.shape[1] :].tolist(), "the tokens differ from eager's"
        print("The tokens are eager's.")


if __name__ == "__main__":
    main()
