"""The saved form of a compiled program: a zip archive with no pickle in it."""

import copy
import dataclasses
import errno
import json
import math
import mmap
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
import tvm

from ..dtypes import tvm_name
from . import gpu
from .entry_point import EntryPoint
from .library import Native, open_library
from .memory import ALIGNMENT
from .signature import Dimension, Input, Signature
from .state import is_zeros, zeros
from .structure import rebuilder

FORMAT = "torch_relax_div"
FORMAT_VERSION = 2
_MANIFEST, _LIBRARY = "manifest.json", "library.so"
_HEADER, _ZIP64_HEADER, _PADDING_FIELD = 30, 50, 0xD935
_STATES = "initial_state", "state"
_NATIVE_FIELDS = "architecture", "features", "is_pooled", "wild_flag"


@dataclasses.dataclass(frozen=True)
class Contents:
    native: Native
    entries: Mapping[str, EntryPoint]
    initial_state: Mapping[str, torch.Tensor]
    state: Mapping[str, torch.Tensor]


def _tvm_series() -> str:
    return ".".join(tvm.__version__.split(".")[:2])


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        "dtype": tvm_name(tensor.dtype),
        "shape": list(tensor.shape),
        "is_zero": is_zeros(tensor),
    }


def _write_tensors(archive: zipfile.ZipFile, folder: str, tensors: Iterable[torch.Tensor]) -> None:
    for number, tensor in enumerate(tensors):
        member = zipfile.ZipInfo(f"{folder}/{number}")
        # An extra field of zeros aligns the data, so that it can be mapped where it lies.
        gap = -(archive.start_dir + _ZIP64_HEADER + len(member.filename) + 4) % ALIGNMENT
        member.extra = struct.pack("<HH", _PADDING_FIELD, gap) + bytes(gap)
        with archive.open(member, "w", force_zip64=True) as entry:
            if tensor.numel() and not is_zeros(tensor):
                entry.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. A pipe or a device is written to."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its directory does not exist")
    with tempfile.TemporaryDirectory(dir=destination.parent) as beside:  # A rename here is atomic.
        finished = Path(beside, "archive")
        with finished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if destination.is_file():
            shutil.copymode(destination, finished)
        finished.replace(destination)


def _describe_entry(entry: EntryPoint) -> dict[str, Any]:
    return {
        "function": entry.function,
        "signature": dataclasses.asdict(entry.signature),
        "outputs": entry.describe(),
        "state": list(entry.state),
        "written": list(entry.written),
    }


def write(file: IO[bytes], contents: Contents) -> None:
    native = contents.native
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "tvm": _tvm_series(),
        "device": native.device.type,
        "gpu": native.kernels and dataclasses.asdict(native.kernels),
        **{key: getattr(native, key) for key in _NATIVE_FIELDS},
        "entry_points": {name: _describe_entry(x) for name, x in contents.entries.items()},
        **{
            kind: [{"name": name, **_describe(x)} for name, x in getattr(contents, kind).items()]
            for kind in _STATES
        },
        "weights": [_describe(x) for x in native.weights],
    }
    library = native.export()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        archive.writestr(_LIBRARY, library)
        _write_tensors(archive, "weights", native.weights)
        for kind in _STATES:
            _write_tensors(archive, kind, getattr(contents, kind).values())


@contextmanager
def _reading(name: object) -> Iterator[None]:
    """A changed byte can make `zipfile` or its decompressors raise nearly anything."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise ValueError(
            f"{name} is damaged, or is not a file that torch_relax_div saved"
        ) from error


def _read_input(fields: dict[str, Any]) -> Input:
    shape = [size if isinstance(size, int) else Dimension(**size) for size in fields["shape"]]
    integer = fields["integer"] and Dimension(**fields["integer"])
    return Input(**{**fields, "shape": shape, "integer": integer})


def _read_entry(fields: dict[str, Any]) -> EntryPoint:
    signature, outputs = fields["signature"], fields["outputs"]
    return EntryPoint(
        fields["function"],
        Signature(**{**signature, "inputs": list(map(_read_input, signature["inputs"]))}),
        rebuilder(outputs),
        partial(copy.copy, outputs),
        fields["state"],
        fields["written"],
    )


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    weights, state = ([x | {"is_zero": False} for x in manifest[k]] for k in ("weights", "state"))
    names = [x["name"] for x in state]
    entry = {key: manifest[key] for key in ("signature", "outputs")}
    entries = {"forward": {**entry, "function": "main", "state": names, "written": names}}
    added = {"gpu": None, "wild_flag": None, "entry_points": entries, "weights": weights}
    is_pooled = manifest["device"] == "cpu" and not manifest["has_dynamic_sizes"]
    return manifest | added | {"is_pooled": is_pooled} | dict.fromkeys(_STATES, state)


def _private_copy(archive: zipfile.ZipFile, name: str) -> torch.Tensor:
    """Unused rows stay on disk, and the archive may change freely."""
    with tempfile.NamedTemporaryFile() as own, archive.open(name) as member:
        shutil.copyfileobj(member, own)
        own.flush()
        return torch.from_file(own.name, shared=False, size=own.tell(), dtype=torch.uint8)


def _in_place(pages: mmap.mmap, archive: zipfile.ZipFile, name: str) -> torch.Tensor:
    member = archive.getinfo(name)
    lengths = struct.unpack_from("<HH", pages, member.header_offset + _HEADER - 4)
    data = memoryview(pages)[member.header_offset + _HEADER + sum(lengths) :][: member.file_size]
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(name)
    return torch.frombuffer(data, dtype=torch.uint8)


def _read_tensors(
    fetch: Callable[[str], torch.Tensor], kind: str, entries: list[Any]
) -> list[torch.Tensor]:
    def tensor(number: int, entry: dict[str, Any]) -> torch.Tensor:
        # A packed weight may have a dtype that no program has, such as uint16 for bfloat16.
        shape, dtype = entry["shape"], getattr(torch, entry["dtype"])
        if entry["is_zero"] or not math.prod(shape):
            return zeros(shape, dtype)
        return fetch(f"{kind}/{number}").view(dtype).view(shape)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(threads.map(tensor, range(len(entries)), entries))


def _open_library(contents: bytes, source_for: torch.device | None) -> Any:
    with gpu.target(source_for) if source_for else nullcontext():
        return open_library(contents)


def read(
    source: IO[bytes], name: object, device: torch.device | None = None, is_lasting: bool = False
) -> Contents:
    """A source that `is_lasting` is a file that nobody will write to, and is mapped as it lies."""
    with _reading(name):
        archive = zipfile.ZipFile(source)
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != FORMAT:
            raise KeyError("format")
        version = manifest["version"]
        manifest = _from_format_1(manifest) if version == 1 else manifest
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"{name} has format version {version}; upgrade torch_relax_div to load it")
    if manifest["tvm"] != _tvm_series():
        raise ValueError(
            f"{name} was built with TVM {manifest['tvm']}, and TVM {_tvm_series()} is installed"
        )
    kernels = manifest["gpu"] and gpu.Kernels(**manifest["gpu"])
    device = device or (gpu.current() if manifest["device"] == "cuda" else torch.device("cpu"))
    may_hold_source = device.type == "cuda" and not (kernels and kernels.are_compiled)
    native = Native(
        load=lambda: _open_library(library, device if may_hold_source else None),
        export=lambda: library,
        weights=[],
        device=device,
        kernels=kernels,
        **{key: manifest[key] for key in _NATIVE_FIELDS},
    )
    if (obstacle := native.obstacle()) is not None:
        raise RuntimeError(f"cannot load {name}: {obstacle}")
    with _reading(name):
        library = archive.read(_LIBRARY)  # This verifies its checksum before any of it runs.
        entries = {name: _read_entry(x) for name, x in manifest["entry_points"].items()}
        fetch = partial(_private_copy, archive)
        if is_lasting:
            fetch = partial(_in_place, mmap.mmap(source.fileno(), 0, mmap.MAP_PRIVATE), archive)
        native.weights.extend(_read_tensors(fetch, "weights", manifest["weights"]))
        names = [entry["name"] for entry in manifest["state"]]
        states = (dict(zip(names, _read_tensors(fetch, x, manifest[x]))) for x in _STATES)
        return Contents(native, entries, *states)
