"""Kernels whose body is a function of a `.cuh` file."""

from collections.abc import Sequence
from importlib import resources

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from ...ir.code import Buffer, Code, Statement
from ...ir.scalar import Size, index


def launch(
    package: str,
    file: str,
    function: str,
    buffers: Sequence[Buffer],
    sizes: Sequence[Size],
    *,
    blocks: Size,
    threads: int,
) -> Statement:
    """Every thread calls `function(block, *buffers, *sizes)`."""
    text = resources.files(package).joinpath(file).read_text(encoding="utf-8")
    guard = file.replace(".", "_").upper()  # TVM repeats the text for each function that has it.
    source = f"\n#ifndef {guard}\n#define {guard}\n{text}#endif\n"
    code = Code()
    with code.loop(blocks, thread="blockIdx.x") as block, code.loop(threads, thread="threadIdx.x"):
        arguments = block, *(x.data for x in buffers), *map(index, sizes)
        code.emit(tirx.Evaluate(cuda_func_call(function, *arguments, source_code=source)))
    return code.finish()
