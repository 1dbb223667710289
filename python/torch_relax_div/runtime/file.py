"""The saved form of a compiled program: a zip archive with no pickle in it."""

import copy
import dataclasses
import errno
import json
import mmap
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import IO, Any

import numpy as np

from ..errors import failed_check
from . import native
from .build import Build
from .entry_point import EntryPoint
from .signature import Dimension, Input, Signature
from .stored import Stored, address, aligned
from .structure import rebuilder

FORMAT = "torch_relax_div"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_HEADER = 30  # The bytes before a member's name.
STATES = "initial_state", "state"
BUILD_FIELDS = "architecture", "features", "tvm", "gpu", "wild_flag"


@dataclasses.dataclass(frozen=True)
class Contents:
    builds: Sequence[Build]  # The best comes first.
    entries: Mapping[str, EntryPoint]
    initial_state: Mapping[str, Stored]
    state: Mapping[str, Stored]


@contextmanager
def _reading(name: object) -> Iterator[None]:
    """A changed byte can make `zipfile` or its decompressors raise nearly anything."""
    try:
        yield
    except Exception as error:
        cause = failed_check(error) or error
        is_systems = isinstance(cause, OSError) and (
            cause is not error or cause.errno not in (None, errno.EINVAL)
        )
        if is_systems or isinstance(cause, MemoryError):
            raise cause from None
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
        fields.get("complex", ()),
    )


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    def located(entries: list[Any], folder: str) -> list[Any]:
        return [x | {"is_zero": False, "member": f"{folder}/{n}"} for n, x in enumerate(entries)]

    names = [x["name"] for x in manifest["state"]]
    entry = {key: manifest[key] for key in ("signature", "outputs")}
    return manifest | {
        **dict.fromkeys(("gpu", "wild_flag", "libc")),
        "library": "library.so",
        "weights": located(manifest["weights"], "weights"),
        "other_builds": [],
        "entry_points": {
            "forward": {**entry, "function": "main", "state": names, "written": names}
        },
        **{kind: located(manifest["state"], kind) for kind in STATES},
    }


class _Archive:
    def __init__(self, source: IO[bytes], name: object, is_lasting: bool):
        self._file = open(os.dup(source.fileno()), "rb")  # noqa: SIM115  Other builds are read later.
        weakref.finalize(self, self._file.close)
        self._zip, self._name, self._is_lasting = zipfile.ZipFile(self._file), name, is_lasting

    def read(self, member: str) -> bytes:
        """It is verified before any of it runs."""
        with _reading(self._name):
            return self._zip.read(member)

    def _locate(self, entry: dict[str, Any]) -> tuple[int, int, int]:
        member = self._zip.getinfo(entry["member"])
        self._zip.open(member).close()  # It checks the member's own header.
        lengths = os.pread(self._file.fileno(), 4, member.header_offset + _HEADER - 4)
        offset = member.header_offset + _HEADER + sum(struct.unpack("<HH", lengths))
        size = 0 if entry["is_zero"] else Stored(entry["dtype"], entry["shape"], None).nbytes
        if member.file_size != size or offset + size > self._zip.start_dir:
            raise zipfile.BadZipFile(member.filename)
        return offset, size, member.CRC

    def _in_place(self, members: list[tuple[int, int, int]]) -> list[np.ndarray]:
        from concurrent import futures  # Only the cache needs it, and it is slow to import.

        pages = np.frombuffer(mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE), np.uint8)
        parts: list[Any] = [pages[offset:][:size] for offset, size, _ in members]
        with futures.ThreadPoolExecutor() as threads:
            if list(threads.map(zlib.crc32, parts)) != [checksum for *_, checksum in members]:
                raise zipfile.BadZipFile
        return parts

    def _in_snapshot(self, members: list[tuple[int, int, int]]) -> list[np.ndarray]:
        rest, parts = np.frombuffer(native.snapshot(self._file.fileno(), members), np.uint8), []
        for _, size, _ in members:
            parts.append(rest[:size])
            rest = rest[aligned(size) :]
        return parts

    def tensors(self, entries: list[Any]) -> list[Stored]:
        with _reading(self._name):
            fetch = self._in_place if self._is_lasting else self._in_snapshot
            return [
                Stored(x["dtype"], tuple(x["shape"]), None if x["is_zero"] else data)
                for x, data in zip(entries, fetch(list(map(self._locate, entries))))
            ]


def _device(kind: str) -> str:
    if kind == "cpu":
        return kind
    if not (find_spec("torch") and find_spec("tvm")):
        raise RuntimeError("the program was built for a GPU, and needs torch and TVM to run")
    from . import gpu

    return str(gpu.current())


def read(
    source: IO[bytes], name: object, device: str | None = None, is_lasting: bool = False
) -> Contents:
    """A source that `is_lasting` is a file that nobody will write to, and is mapped as it lies."""
    with _reading(name):
        archive = _Archive(source, name, is_lasting)
        manifest = json.loads(archive.read(MANIFEST))
        if manifest["format"] != FORMAT:
            raise KeyError("format")
        version = manifest["version"]
        manifest = _from_format_1(manifest) if version == 1 else manifest
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"{name} has format version {version}; upgrade torch_relax_div to load it")
    described = manifest, *manifest["other_builds"]
    builds = [
        Build(
            cache(partial(archive.read, fields["library"])),
            cache(partial(archive.tensors, fields["weights"])),
            device or _device(fields["device"]),
            **{key: fields[key] for key in (*BUILD_FIELDS, "libc")},
        )
        for fields in described
    ]
    obstacles = [build.obstacle() for build in builds]
    if None not in obstacles:
        raise RuntimeError(f"cannot load {name}: {obstacles[-1]}")
    chosen = obstacles.index(None)
    # One snapshot holds all that this machine needs, in the order of the C interface's.
    pairs = [x for pair in zip(manifest["state"], manifest["initial_state"]) for x in pair]
    tensors = archive.tensors([*described[chosen]["weights"], *pairs])
    weights, held = tensors[: len(tensors) - len(pairs)], tensors[len(tensors) - len(pairs) :]
    library = builds[chosen].library()
    builds[chosen] = dataclasses.replace(
        builds[chosen], library=lambda: library, weights=lambda: weights
    )
    if builds[chosen].wild_flag is not None and not is_lasting:
        for x in filter(lambda x: len(x.shape) == 1, weights):
            native.use_huge_pages(address(x.data), x.nbytes)
    names = [entry["name"] for entry in manifest["state"]]
    entries = {name: _read_entry(x) for name, x in manifest["entry_points"].items()}
    return Contents(builds, entries, dict(zip(names, held[1::2])), dict(zip(names, held[::2])))
