"""Compiles a pretrained sentence encoder for any batch and length, and compares it with eager."""

import timeit

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import torch_relax_div as trd

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the warm windowsill.",
    "A kitten naps in the sun by the window.",
    "Floor division rounds towards negative infinity, and truncation towards zero.",
    "The quarterly report is due on Friday.",
]


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1))


def tokenize(sentences):
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


torch.set_grad_enabled(False)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), Encoder().eval()
sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
run = trd.compile(model, tokenize(SENTENCES[:2]), dynamic_shapes=(sizes, sizes))

inputs = tokenize(SENTENCES)
ours, eager = run(*inputs), model(*inputs)
torch.testing.assert_close(ours, eager)
print(f"The largest difference from eager is {(ours - eager).abs().max():.1e}.")
for sentence, similarity in zip(SENTENCES, ours @ ours[0]):
    print(f"{similarity:5.2f}  {sentence}")
for name, function in (("compiled", run), ("eager", model)):
    print(
        f"{name}: {min(timeit.repeat(lambda: function(*inputs), number=1, repeat=20)) * 1e3:.1f} ms"
    )
