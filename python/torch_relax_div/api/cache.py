"""Keeps what was built for this machine, by the translated module that it was built from."""

import hashlib
import os
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import tvm
from tvm.target import Target

from ..passes.weights import detach_weights
from ..runtime import file, saving
from ..runtime.build import Build

_FOLDER, _LIMIT = "TORCH_RELAX_DIV_CACHE", "TORCH_RELAX_DIV_CACHE_MB"
_WRITER = "torch_relax_div cache"
_OURS = re.compile(r"[0-9a-f]{64}\.\w*\.?trd")  # An entry, or one that is being written.


def _folder() -> Path | None:
    if (chosen := os.environ.get(_FOLDER)) is not None:
        return Path(chosen) if chosen else None
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_relax_div"
    )


def _limit() -> int:
    if not (megabytes := os.environ.get(_LIMIT, "4096")).isdecimal():
        raise ValueError(f"{_LIMIT} must be a whole number of megabytes, got {megabytes!r}")
    return int(megabytes) << 20


def _is_private(folder: Path) -> bool:
    """Whoever can write to it could make this process run their code."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


@cache
def _own_source() -> str:
    package = Path(__file__).parents[1]
    return _digest(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _shrink(folder: Path, limit: int) -> None:
    """Drops the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    for path in filter(lambda x: _OURS.fullmatch(x.name), folder.glob("*")):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit := limit - status.st_size) < 0:
            path.unlink(missing_ok=True)


def finish_writing() -> None:
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


def clear_cache() -> None:
    """Deletes all that `compile` and the `torch.compile` backend have kept."""
    finish_writing()
    if folder := _folder():
        _shrink(folder, -1)


class Entry:
    """It is an ordinary saved file. One that cannot be read or written is just built again."""

    def __init__(self, path: Path):
        self._path = path

    @staticmethod
    def of(module: tvm.IRModule, target: Target) -> "Entry | None":
        """The key holds every weight's value, since packing and the choice of kernels read them."""
        if (folder := _folder()) is None or not _is_private(folder):
            return None
        bare, weights = detach_weights(module)
        data = [torch.from_dlpack(x).view(-1).view(torch.uint8).numpy() for x in weights.tensors]
        if sum(x.nbytes for x in data) > _limit() // 4:
            return None
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            digests = threads.map(_digest, data)
            versions = _own_source(), tvm.__version__, torch.__version__
            context = tvm.transform.PassContext.current()
            key = (*versions, str(target), str(context), tvm.ir.save_json(bare), *digests)
        return Entry(folder / f"{_digest(repr(key).encode())}.trd")

    def read(self) -> Build | None:
        finish_writing()
        with suppress(OSError, ValueError, RuntimeError), self._path.open("rb") as source:
            (kept,) = file.read(source, self._path, is_lasting=True).builds
            os.utime(source.fileno())
            return kept
        return None

    def write(self, made: Build) -> None:
        """On a thread of its own, so that the module can be called meanwhile."""
        threading.Thread(
            target=self._write, args=(made, _limit()), name=_WRITER, daemon=False
        ).start()

    def _write(self, made: Build, limit: int) -> None:
        folder, prefix = self._path.parent, f"{self._path.stem}."
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile("wb", -1, None, None, ".trd", prefix, folder) as own,
        ):
            saving.write(own, file.Contents([made], {}, {}, {}))
            own.flush()
            self._path.unlink(missing_ok=True)
            os.link(own.name, self._path)
        with suppress(OSError):
            _shrink(folder, limit)
