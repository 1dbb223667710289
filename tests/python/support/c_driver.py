"""Calls a saved file through the C interface, in a process with no Python."""

import builtins
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

import torch_relax_div
from torch_relax_div.dtypes import SUPPORTED

SOURCES = Path(torch_relax_div.__file__).parent / "runtime" / "c"
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}
EMULATORS = {"arm": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"], "x86": ["qemu-x86_64"]}
_COMPILERS = {
    "checked": ["cc", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "x86": ["cc", "-O2"],
    "arm": ["aarch64-linux-gnu-gcc", "-O2"],
}
_DRIVER = Path(__file__).with_suffix(".c")
_CALL, _RESET, _SOAK, _DAMAGE = range(4)
_folder = cache(tempfile.TemporaryDirectory)


def _code(dtype):
    special = {torch.uint8: 1, torch.bfloat16: 4, torch.complex64: 5, torch.bool: 6}
    return special.get(dtype, 2 * dtype.is_floating_point), 8 * dtype.itemsize


_DTYPES = {_code(dtype): dtype for dtype in (*SUPPORTED, torch.complex64)}


@cache
def built(kind, source=_DRIVER):
    program = Path(_folder().name, f"{kind}_{source.stem}")
    command = [*_COMPILERS[kind], f"-I{SOURCES}", source, *SOURCES.glob("*.c"), "-o", program]
    subprocess.run(command, check=True)
    return program


def _words(*values):
    return struct.pack(f"{len(values)}q", *values)


def _storage(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())


class CModel:
    """`entries` has, for each name, the count of its outputs and a description of each input."""

    def __init__(self, path, kind="checked", processor="neoverse-n1"):
        command = [
            *([*EMULATORS[kind], "-cpu", processor] if kind in EMULATORS else []),
            built(kind),
            path,
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if error := self._bytes().decode():
            self.__exit__()
            _raise(error)
        self.entries = {}
        while name := self._bytes().decode():
            self.entries[name] = self._word(), [self._input() for _ in range(self._word())]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """A sanitiser ends the process with another code."""
        self.process.communicate()
        assert self.process.returncode == 0

    def _word(self):
        return struct.unpack("q", self.process.stdout.read(8))[0]

    def _bytes(self):
        return self.process.stdout.read(self._word())

    def _tensor(self, dtype):
        data = bytearray(self._bytes())
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    def _input(self):
        name, dtype = self._bytes().decode(), _DTYPES[self._word(), self._word()]
        is_written = bool(self._word())
        return name, dtype, is_written, [(self._word(), self._word()) for _ in range(self._word())]

    def _output(self):
        if not (bits := self._word()):
            return None
        dtype, shape = _DTYPES[self._word(), bits], self._tensor(torch.int64).tolist()
        return self._tensor(dtype).reshape(shape)

    def _send(self, *parts):
        self.process.stdin.write(b"".join(parts))
        self.process.stdin.flush()

    def __call__(self, *args, entry="forward"):
        tensors = list(map(torch.as_tensor, args))
        self._send(_words(_CALL, list(self.entries).index(entry), len(args)))
        for x in tensors:
            parts = _words(*x.shape), _words(*x.stride()), _storage(x).numpy().tobytes()
            header = _words(*_code(x.dtype), x.storage_offset() * x.itemsize)
            self._send(header, *(_words(len(part)) + part for part in parts))
        error = self._bytes().decode()
        outputs = [self._output() for _ in range(self.entries[entry][0])]
        for x in tensors:
            _storage(x).copy_(self._tensor(torch.uint8))
        return _raise(error) if error else outputs

    def reset_state(self):
        self._send(_words(_RESET))

    def soak(self, calls):
        """Repeats the last call in four threads, a tenth of the time badly. Counts the faults."""
        self._send(_words(_SOAK, calls))
        return self._word()

    def damage(self, step):
        """Destroys the file. Counts the damage that is refused, harmless, and neither."""
        self._send(_words(_DAMAGE, step))
        return self._word(), self._word(), self._word()


def _raise(error):
    raise getattr(builtins, error.partition(":")[0])(error)
