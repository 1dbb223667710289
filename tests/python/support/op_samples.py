"""Scores an operator on the samples of PyTorch's own tests (OpInfo)."""

import random
import re
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import tvm
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax.frontend import torch as tvm_importer

import torch_relax_div as trd
from support.cuda_emulator import emulate
from torch_relax_div.comparison import Reference, differences
from torch_relax_div.frontend.pairs import is_complex
from torch_relax_div.runtime.with_torch import as_complex, as_reals

OPERATORS = {op.full_name: op for op in op_db}
UNINITIALISED = re.compile(r"(new_)?empty.*")
RANDOM = re.compile(
    r"rand.*|normal.*|bernoulli|multinomial|uniform|cauchy|exponential|geometric|log_normal|.*_lowrank"
)
BIT_EXACT = re.compile(r"div\..*|true_divide|floor_divide|remainder|fmod|reciprocal|__r(div|mod)__")
# Torch leaves the order of equal elements open in these, and it differs between processors.
UNORDERED_TIES = {"sort", "argsort", "topk", "kthvalue", "mode"}
FAULTS = ["error", "wrong", "crashed"]
SEVERITY = ["left out", "passed", "refused", *FAULTS]


class Call(torch.nn.Module):
    """A sample as a module whose inputs are the sample's tensors."""

    def __init__(self, operator, sample):
        super().__init__()
        self.operator = operator.op
        self.leaves, self.spec = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs),
            is_leaf=lambda x: isinstance(x, torch.Size | slice),
        )

    def inputs(self):
        return tuple(x.detach().clone() for x in self.leaves if isinstance(x, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.operator(*args, **kwargs)


def _is_ordinary(value):
    return not isinstance(value, torch.Tensor) or value.layout == torch.strided


def _with_pairs(run, exported, inputs):
    """A plain build takes and gives a complex tensor as a real one with a last axis of 2."""
    results = run(*map(as_reals, inputs))
    outputs = exported.graph.output_node().args[0]
    fakes = [getattr(x, "meta", {}).get("val") for x in outputs]
    return [as_complex(x) if is_complex(fake) else x for x, fake in zip(results, fakes)]


def _run_executable(executable, inputs):
    passed = [tvm.runtime.from_dlpack(torch.empty(x.shape, dtype=x.dtype).copy_(x)) for x in inputs]
    results = relax.VirtualMachine(executable, tvm.cpu())["main"](*passed)
    return [torch.from_dlpack(x) if isinstance(x, tvm.runtime.Tensor) else x for x in results]


BUILDS = {
    "plain": lambda ep, inputs: _run_executable(
        relax.build(trd.from_exported_program(ep), "llvm"), inputs
    ),
    "compile": lambda ep, inputs: pytree.tree_leaves(trd.compile(ep)(*inputs)),
    "cuda_plain": lambda ep, inputs: emulate(trd.from_exported_program(ep), "plain")(*inputs),
    "cuda": lambda ep, inputs: emulate(trd.from_exported_program(ep), "ours")(*inputs),
    "tvm": lambda ep, inputs: _run_executable(
        relax.build(tvm_importer.from_exported_program(ep), "llvm"), inputs
    ),
}


def _values_at(positions, sample, name):
    """The elements that an index result points at. It must point at each only once."""
    x, args = torch.atleast_1d(sample.input), sample.args[name in ("topk", "kthvalue") :]
    dim = sample.kwargs.get("dim", args[0] if args else -1)
    positions = positions if positions.ndim == x.ndim else positions.unsqueeze(dim)
    assert (positions.sort(dim).values.diff(dim=dim) != 0).all(), "an index appears twice"
    return x.gather(dim, positions)


def _invariants(name, *factors):
    """Vectors are open up to their signs. What they rebuild is not, and they are orthonormal."""
    left, values, right = (factors[1], factors[0], factors[1].mH) if "eigh" in name else factors
    right, count = right.mH if name == "svd" else right, values.shape[-1]
    whole = left[..., :count] * values[..., None, :] @ right[..., :count, :]
    return [values, whole, left.mH @ left + 1, right @ right.mH + 1]


def _differences(name, sample, call, actual):
    def comparable(results):
        results = pytree.tree_leaves(results)[:count]
        if name in UNORDERED_TIES and results[-1].numel() and not sample.kwargs.get("stable"):
            results[-1] = _values_at(results[-1], sample, name)
        if name in ("svd", "linalg.svd", "linalg.eigh") and results[0].numel():
            return _invariants(name, *results)
        return results

    count = len(pytree.tree_leaves(call(*call.inputs())))  # A plain build also returns its writes.
    reference = Reference(lambda: comparable(call(*call.inputs())))
    if BIT_EXACT.fullmatch(name) and not any(map(is_complex, reference.expected)):
        return differences(comparable(actual), reference.expected)
    return reference.differences(comparable(actual))


def _runs_in_torch(exported, inputs):
    """Export sometimes writes an assertion that its own example breaks."""
    try:
        exported.module()(*inputs)
    except RuntimeError:
        return False
    return True


def _score_sample(name, sample, builds, beside_tvm=False):
    try:
        call = Call(OPERATORS[name], sample)
        # Some samples set this seed themselves, and would hide their draws by restoring the state.
        generator = torch.manual_seed(42).get_state()
        with patch("torch.testing._utils.freeze_rng_state", nullcontext):
            expected = pytree.tree_leaves(call(*call.inputs()))
        if not torch.equal(generator, torch.get_rng_state()) or RANDOM.fullmatch(name):
            return "left out", ""
        if not all(map(_is_ordinary, [*call.leaves, *expected])):
            return "left out", ""
        exported = torch.export.export(call, call.inputs())
    except Exception:
        return "left out", ""
    for build in builds:
        try:
            run = partial(BUILDS[build], exported)
            if build == "compile":
                actual = run(call.inputs())
            else:
                actual = _with_pairs(lambda *reals: run(reals), exported, call.inputs())
        except trd.UnsupportedOperatorError as error:
            reason = error.refusals[0].reason
            if beside_tvm and _score_sample(name, sample, ["tvm"])[0] == "passed":
                return "error", f"TVM's importer gets right what we refuse: {reason}"
            return "refused", reason
        except Exception as error:
            if not _runs_in_torch(exported, call.inputs()):
                return "left out", ""
            return "error", f"{build}: {type(error).__name__}: {str(error).strip()[:300]}"
        try:
            wrong = _differences(name, sample, call, actual)
            assert not wrong, wrong
        except (AssertionError, RuntimeError, IndexError) as error:
            return "wrong", f"{build}: {' '.join(str(error).split())[:300]}"
    return "passed", ""


def score(name, dtype, count=3, seed=0, builds=("plain", "compile"), beside_tvm=False):
    """The worst outcome among an operator's samples, its reason, and each sample's outcome."""
    operator = OPERATORS[name]
    if UNINITIALISED.fullmatch(name) or not operator.supports_dtype(dtype, "cpu"):
        return "left out", "", []
    torch.manual_seed(seed)
    random.seed(seed)
    samples = list(operator.sample_inputs("cpu", dtype, set_seed=False))
    drawn = random.Random(f"{name} {seed}").sample(samples, min(count, len(samples)))
    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in drawn:
            outcome, reason = _score_sample(name, sample, builds, beside_tvm)
            is_fault = outcome in FAULTS
            results.append(
                (outcome, f"{reason} | {sample.summary()[:300]}" if is_fault else reason)
            )
    worst = max(results, key=lambda result: SEVERITY.index(result[0]), default=("left out", ""))
    return *worst, [outcome for outcome, _ in results]
