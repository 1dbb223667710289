"""Writes the file that `file` reads."""

import dataclasses
import hashlib
import json
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .build import Build
from .entry_point import EntryPoint
from .file import BUILD_FIELDS, FORMAT, FORMAT_VERSION, MANIFEST, STATES, Contents
from .processor import libc_of
from .stored import ALIGNMENT, Stored

_ZIP64_HEADER, _PADDING_FIELD = 50, 0xD935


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
        "complex": list(entry.complex),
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
            **{key: getattr(build, key) for key in BUILD_FIELDS},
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
    for kind in STATES:
        values = enumerate(getattr(contents, kind).items())
        manifest[kind] = [{"name": name, **describe(x, f"{kind}/{n}")} for n, (name, x) in values]
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            member = zipfile.ZipInfo(name)
            # An extra field of zeros aligns the data, so that it can be mapped where it lies.
            gap = -(archive.start_dir + _ZIP64_HEADER + len(name) + 4) % ALIGNMENT
            member.extra = struct.pack("<HH", _PADDING_FIELD, gap) + bytes(gap)
            with archive.open(member, "w", force_zip64=True) as entry:
                entry.write(data)
