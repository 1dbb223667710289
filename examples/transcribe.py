"""Speech to text with Whisper, from one file with two entry points that share their state."""

import argparse
import wave
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import torch_relax_div as trd

RATE = 16000


class Whisper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        self.heads, self.layers = config.decoder_attention_heads, model.model.decoder.layers
        lengths = {"said": config.max_target_positions, "heard": config.max_source_positions}
        for kind, length in lengths.items():
            for n in range(2 * len(self.layers)):
                shape = 1, self.heads, length, config.d_model // self.heads
                self.register_buffer(f"{kind}_{n}", torch.zeros(shape))

    def cache(self, kind, length):
        layers = []
        for n in range(len(self.layers)):
            keys, values = (self.get_buffer(f"{kind}_{2 * n + k}") for k in (0, 1))
            layer = hf.StaticLayer(keys.shape[2])
            layer.keys, layer.values, layer.is_initialized = keys, values, True
            layer.device, layer.cumulative_length = keys.device, length()
            layers.append(layer)
        return hf.Cache(layers)

    def listen(self, features):
        """Keeps the keys and values of the sound for every layer of the decoder."""
        sound = self.model.model.encoder(features).last_hidden_state
        for n, layer in enumerate(self.layers):
            for k, project in enumerate((layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)):
                heads = project(sound).unflatten(2, (self.heads, -1)).transpose(1, 2)
                self.get_buffer(f"heard_{2 * n + k}").copy_(heads)

    def predict(self, token, position):
        cache = hf.EncoderDecoderCache(
            self.cache("said", position.clone), self.cache("heard", lambda: 1)
        )
        sound = torch.zeros(1, 1, self.model.config.d_model)  # The cache stands in for it.
        return self.model(encoder_outputs=(sound,), decoder_input_ids=token, cache=cache).logits[
            0, 0
        ]


def read_sound(path):
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must have one channel of 16 bits at {RATE} Hz")
        return np.frombuffer(file.readframes(30 * RATE), "<i2") / 32768


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", help="a WAV file of English speech; 30 seconds of it are read")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--file", type=Path, default="whisper.trd", help="made if it is missing")
    arguments = parser.parse_args()

    processor = hf.WhisperProcessor.from_pretrained(
        arguments.model, language="en", task="transcribe"
    )
    features = processor(
        read_sound(arguments.sound), sampling_rate=RATE, return_tensors="pt"
    ).input_features
    if not arguments.file.exists():
        model = hf.WhisperForConditionalGeneration.from_pretrained(arguments.model).eval()
        examples = {"listen": (features,), "predict": (torch.tensor([[0]]), torch.tensor(0))}
        trd.compile(Whisper(model), examples).save(arguments.file)

    whisper, tokens = trd.load(arguments.file), processor.tokenizer.prefix_tokens
    whisper.listen(features)
    for position in range(whisper.state["said_0"].shape[2]):
        logits = whisper.predict(torch.tensor([[tokens[position]]]), torch.tensor(position))
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
        if tokens[-1] == processor.tokenizer.eos_token_id:
            break
    print(processor.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
