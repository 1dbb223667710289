"""The saved form of a compiled program: a zip archive with no pickle in it."""

import copy
import dataclasses
import errno
import hashlib
import json
import mmap
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import failed_check
from . import native
from .build import Build
from .entry_point import EntryPoint
from .processor import libc_of
from .signature import Dimension, Input, Signature
from .stored import ALIGNMENT, Stored, address, aligned
from .structure import rebuilder

FORMAT = "torch_relax_div"
FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
_HEADER, _ZIP64_HEADER, _PADDING_FIELD = 30, 50, 0xD935
_STATES = "initial_state", "state"
_BUILD_FIELDS = "architecture", "features", "tvm", "gpu", "wild_flag"


@dataclasses.dataclass(frozen=True)
class Contents:
    builds: Sequence[Build]  # The best comes first.
    entries: Mapping[str, EntryPoint]
    initial_state: Mapping[str, Stored]
    state: Mapping[str, Stored]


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
    members: dict[str, Any] = {}
    by_digest: dict[bytes, str] = {}

    def describe(x: Stored, member: str, may_share: bool = False) -> dict[str, Any]:
        data = b"" if x.data is None else x.data.data
        if len(contents.builds) > 1:
            earlier = by_digest.setdefault(hashlib.sha256(data).digest(), member)
            member = earlier if may_share else member
        members[member] = data
        return {
            "dtype": x.dtype,
            "shape": list(x.shape),
            "is_zero": x.data is None,
            "member": member,
        }

    def describe_build(build: Build, folder: str) -> dict[str, Any]:
        library = members[f"{folder}library.so"] = build.library()
        weights = enumerate(build.weights())
        return {
            **{key: getattr(build, key) for key in _BUILD_FIELDS},
            "device": build.device.partition(":")[0],
            "libc": libc_of(library),
            "library": f"{folder}library.so",
            "weights": [describe(x, f"{folder}weights/{n}", bool(folder)) for n, x in weights],
        }

    first, *others = contents.builds
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        **describe_build(first, ""),
        "other_builds": [describe_build(x, f"other_builds/{n}/") for n, x in enumerate(others)],
        "entry_points": {name: _describe_entry(x) for name, x in contents.entries.items()},
    }
    for kind in _STATES:
        values = enumerate(getattr(contents, kind).items())
        manifest[kind] = [{"name": name, **describe(x, f"{kind}/{n}")} for n, (name, x) in values]
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            member = zipfile.ZipInfo(name)
            # An extra field of zeros aligns the data, so that it can be mapped where it lies.
            gap = -(archive.start_dir + _ZIP64_HEADER + len(name) + 4) % ALIGNMENT
            member.extra = struct.pack("<HH", _PADDING_FIELD, gap) + bytes(gap)
            with archive.open(member, "w", force_zip64=True) as entry:
                entry.write(data)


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
        **{kind: located(manifest["state"], kind) for kind in _STATES},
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
        pages = np.frombuffer(mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE), np.uint8)
        parts: list[Any] = [pages[offset:][:size] for offset, size, _ in members]
        with ThreadPoolExecutor() as threads:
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
        manifest = json.loads(archive.read(_MANIFEST))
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
            **{key: fields[key] for key in (*_BUILD_FIELDS, "libc")},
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
