"""Streams, devices, memory and launch limits, with TVM's real CUDA runtime over a stand-in."""

import gc
import json
import pickle
import weakref
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils import _pytree as pytree
from tvm import relax

import torch_relax_div as trd
from support import device_cases, zoo
from support.cuda_builds import PIPELINES
from support.cuda_emulator import emulated_kernels
from support.harness import assert_matches, export, translate
from support.marks import exhaustive, needs_nvcc
from support.stand_in import bytes_held, events, over_stand_in

pytestmark = needs_nvcc
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
SM_86, SM_90 = ({"kind": "cuda", "arch": f"sm_{n}"} for n in (86, 90))
SIDE_STREAM = 0xABC0


def built(mod, pipeline, target=SM_90, device=0):
    """`main` on a side stream. It takes the shapes and dtypes of tensors, and gives the events."""
    target = tvm.target.Target(target, host="llvm")
    chosen = trd.get_pipeline(target) if pipeline == "ours" else "default"
    device = tvm.cuda(device)
    main = relax.VirtualMachine(relax.build(mod, target, relax_pipeline=chosen), device)["main"]

    def run(*args):
        given = [tvm.runtime.empty(x.shape, str(x.dtype).split(".")[1], device) for x in args]
        with events() as seen, tvm_ffi.use_raw_stream(device, SIDE_STREAM):
            main(*given)
        tvm.get_global_func("__tvm_set_device")(device.dlpack_device_type(), 0)
        return seen

    return run


def of_kind(seen, kind):
    return [event for event in seen if event.kind == kind]


def unfilled(*shape, dtype=torch.float32):
    return torch.empty((), dtype=dtype).expand(shape)


def reads_on_the_host(a, b):
    def step(i, x):
        return i + 1, x * 2

    found = (a // b).nonzero()
    chosen = torch.cond(a.sum() > 0, lambda x: x + 1, lambda x: x - 1, [b])
    _, doubled = torch.while_loop(lambda i, x: i < 2, step, (a.new_zeros(()), b.clone()))
    return found, chosen, doubled[a], a % b


INTEGERS = torch.tensor([2, 0, 1]), torch.tensor([1, 3, -1])


@pytest.mark.parametrize("pipeline", PIPELINES)
@over_stand_in
def test_the_host_reads_only_what_its_stream_has_finished(pipeline):
    seen = built(translate(reads_on_the_host, INTEGERS), pipeline, SM_86, 1)(*INTEGERS)
    launches = of_kind(seen, "launch")
    assert {(x.device, x.stream) for x in launches} == {(1, SIDE_STREAM)}
    assert len(of_kind(seen, "read")) >= 5
    # Each read has a wait of its own, after the kernel that made its value.
    order = "".join(x.kind[0] for x in seen if x.kind == "read" or getattr(x, "stream", 0))
    assert order.count("ls") == order.count("s") == order.count("r")
    assert all(order[:n].count("s") >= order[:n].count("r") for n in range(len(order) + 1))
    assert [x.architecture for x in of_kind(seen, "load")] == [86]


@pytest.mark.parametrize("pipeline", PIPELINES)
@over_stand_in
def test_no_launch_is_past_a_limit(pipeline):
    weight = torch.randn(8, 3, 3, 3)

    def large(image, a, b, rows):
        return F.conv2d(image, weight, padding=1), a @ b, rows @ weight.reshape(27, 8), rows.sum(1)

    def inputs(images, matrices, rows):
        matrix = unfilled(matrices, 8, 8)
        return unfilled(images, 3, 512, 512), matrix, matrix[:], unfilled(rows, 27)

    static = inputs(16, 65536, 2**22)
    assert built(translate(large, static), pipeline)(*static)
    matrices = {0: Dim("matrices")}
    sizes = [{0: Dim("images")}, matrices, matrices, {0: Dim("rows")}]
    run = built(translate(large, inputs(2, 3, 4), sizes), pipeline)
    assert len(of_kind(run(*inputs(40, 200_000, 2**23)), "launch")) > 6
    assert not of_kind(run(*inputs(0, 0, 0)), "launch")


@over_stand_in
def test_the_stand_in_refuses_a_launch_past_a_limit():
    from tvm.relax.frontend.torch import from_exported_program

    args = unfilled(65536, 8, 8), unfilled(65536, 8, 8)
    with pytest.raises(RuntimeError, match="refused by the stand-in"):
        built(from_exported_program(export(torch.bmm, args)), "plain")(*args)


@pytest.mark.parametrize("pipeline", PIPELINES)
@over_stand_in
def test_long_checks_and_scatters_use_many_threads(pipeline):
    size = 2**24
    a, b = (unfilled(size, dtype=torch.int64) for _ in range(2))

    def widths(function):
        launches = of_kind(built(translate(function, [a, b]), pipeline)(a, b), "launch")
        return [x.blocks * x.threads for x in launches]

    assert sum(n >= size // 4 for n in widths(torch.floor_divide)) == 2
    assert sum(n >= size for n in widths(lambda a, b: a.scatter_add(0, b, a))) > 24
    assert widths(lambda a, b: a.nonzero())[-1] >= size // 128


def on_second_gpu(function, args, dynamic_shapes=None):
    """A CPU build of torch can export only fake tensors of a GPU."""
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda:1") for x in args]
    return export(function, fakes, dynamic_shapes)


@over_stand_in
def test_a_module_runs_on_the_gpu_of_its_examples(tmp_path):
    exported, args = on_second_gpu(torch.floor_divide, INTEGERS), [x.to("cuda:1") for x in INTEGERS]
    run, stream = trd.compile(exported), torch.cuda.Stream("cuda:1")
    for module in (run, trd.compile(exported, target="cuda"), pickle.loads(pickle.dumps(run))):
        with torch.cuda.stream(stream), torch.cuda.device(0), events() as seen:
            assert module(*args).device == torch.device("cuda:1")
            assert torch.cuda.current_device() == 0
        assert {(x.device, x.stream) for x in of_kind(seen, "launch")} == {(1, stream.cuda_stream)}
    run.save(tmp_path / "86.trd")
    del run, module
    gc.collect()
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="built for sm_86, and cuda:0 is sm_90"):
        trd.load(tmp_path / "86.trd")
    with torch.cuda.device(1), events():
        assert trd.load(tmp_path / "86.trd")(*args).shape == (3,)


@over_stand_in
def test_torch_compile_runs_on_the_gpu_of_its_inputs():
    from torch_relax_div.api.dynamo import _compile_part

    part = _compile_part(on_second_gpu(torch.remainder, INTEGERS).graph_module, True)
    with events() as seen:
        assert part(*(x.to("cuda:1") for x in INTEGERS))[0].device == torch.device("cuda:1")
    assert {x.device for x in of_kind(seen, "launch")} == {1}


def test_a_file_built_without_a_driver_is_compiled_for_the_gpu_that_loads_it(tmp_path):
    trd.compile(torch.floor_divide, INTEGERS, target=SM_90).save(tmp_path / "source.trd")
    with zipfile.ZipFile(tmp_path / "source.trd") as archive:
        assert json.loads(archive.read("manifest.json"))["gpu"]["architecture"] == "sm_90"
    loads_on_either_gpu(path=tmp_path / "source.trd")


def test_a_file_that_names_no_architecture_still_runs():
    loads_on_either_gpu(path=Path(__file__).parents[1] / "saved" / "format1" / "cuda.trd")


@over_stand_in
def loads_on_either_gpu(path):
    for device, architecture in enumerate([90, 86]):
        args = [x.to(f"cuda:{device}") for x in INTEGERS]
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()), events() as seen:
            assert trd.load(path)(*args).device == args[0].device
        assert [x.architecture for x in of_kind(seen, "load")] == [architecture]
        first_read = seen.index(of_kind(seen, "read")[0])
        waited = {0, *(x.stream for x in of_kind(seen[:first_read], "synchronise"))}
        assert {x.stream for x in of_kind(seen, "launch")} <= waited


@over_stand_in
def test_a_compiled_module_gives_eagers_values():
    class Model(torch.nn.Linear):
        def forward(self, x, positions):
            self.calls += 1
            y = super().forward(x)
            return y.softmax(1), y.index_add(0, positions, y), x, *reads_on_the_host(*self.pair)

    model = Model(8, 4).requires_grad_(False)
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("pair", torch.stack(INTEGERS))
    calls = [(torch.randn(n, 8), torch.randint(0, n, [n])) for n in (5, 300)]
    with emulated_kernels():
        exported = torch.export.export(model, calls[0], dynamic_shapes=[{0: Dim("n", min=2)}] * 2)
        run = trd.compile(exported, target="cuda")
    for args in calls:
        results = run(*(x.to("cuda") for x in args))
        assert_matches([x.to("cpu") for x in results], lambda: model(*args))
    with pytest.raises(IndexError):
        run(args[0].to("cuda"), args[1].index_fill(0, torch.tensor(7), 300).to("cuda"))


def memory_hungry():
    def function(x, positions):
        return (x * 2).softmax(0).index_add(0, positions, x)

    args = torch.ones(9), torch.ones(9, dtype=torch.int64)
    run = trd.compile(
        export(function, args, [{0: Dim("n")}] * 2), target="cuda", runtime_checks=False
    )
    return lambda n: run(*(torch.empty(n, dtype=x.dtype, device="cuda") for x in args))


@over_stand_in
def test_memory_is_torchs():
    run, before = memory_hungry(), bytes_held()
    for n in range(500_000, 800_000, 1000):
        result = run(n)
    assert result.untyped_storage().resizable()  # Which one that came through DLPack is not.
    storage = weakref.ref(result.untyped_storage())
    del result
    assert storage() is None
    assert (
        bytes_held() - before <= (torch.cuda.memory_reserved() if torch.version.cuda else 0) < 2e8
    )


@needs_cuda_torch
@over_stand_in
def test_torchs_memory_tools_work():
    run, other = memory_hungry(), torch.cuda.Stream()
    gc.collect()
    torch.cuda.empty_cache()
    before, result = bytes_held(), run(10**6)
    result.record_stream(other)
    with events() as seen:
        del result
    assert [x.stream for x in of_kind(seen, "record")] == [other.cuda_stream]
    torch.cuda.empty_cache()
    assert bytes_held() == before
    with events() as seen, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=other):
        run(1000)
    assert {x.stream for x in of_kind(seen, "launch")} == {other.cuda_stream}
    with pytest.raises(torch.OutOfMemoryError):
        trd.compile(lambda x: x.repeat(2**35), (torch.ones(1),), target="cuda")(
            torch.empty(1, device="cuda")
        )


QUICK = ["beam_step"]


@pytest.mark.parametrize("name", [*QUICK, *exhaustive(sorted(zoo.MODELS.keys() - QUICK))])
@over_stand_in
def test_the_zoo_runs(name):
    case = device_cases.CASES[f"zoo {name}"]()
    exported = case.export()
    plain, run = (
        built(trd.from_exported_program(exported), "plain"),
        trd.compile(exported, target="cuda"),
    )
    # The stand-in reads each expert's number of tokens as 0, and a check then ends the call.
    stops = (
        partial(pytest.raises, RuntimeError, match="expert_size")
        if name == "jetmoe"
        else nullcontext
    )
    for args in case.calls:
        given = pytree.tree_map_only(torch.Tensor, lambda x: x.to("cuda"), args)
        with events() as seen, stops():
            run(*given)
        assert of_kind(seen, "launch")
        with stops():
            assert of_kind(plain(*run.flat_inputs(given, {}), *run.state.values()), "launch")
