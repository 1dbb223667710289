"""The saved form of a compiled program: a zip archive with no pickle in it."""

import dataclasses
import json
import math
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm

from ..dtypes import torch_dtype, tvm_name
from .library import Native, device_for
from .module import CompiledModule, Outputs
from .signature import Dimension, Input, Signature
from .structure import Structure, rebuilder

FORMAT = "torch_relax_div"
FORMAT_VERSION = 1
_MANIFEST, _LIBRARY = "manifest.json", "library.so"


def _tvm_series() -> str:
    return ".".join(tvm.__version__.split(".")[:2])


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tvm_name(tensor.dtype), "shape": list(tensor.shape)}


def _write_tensors(archive: zipfile.ZipFile, folder: str, tensors: Iterable[torch.Tensor]) -> None:
    for number, tensor in enumerate(tensors):
        with archive.open(f"{folder}/{number}", "w", force_zip64=True) as entry:
            entry.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def write(
    path: str | os.PathLike[str],
    native: Native,
    signature: Signature,
    outputs: Structure,
    initial_state: Mapping[str, torch.Tensor],
    state: Mapping[str, torch.Tensor],
) -> None:
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "tvm": _tvm_series(),
        "device": native.device.type,
        "architecture": native.architecture,
        "features": native.features,
        "has_dynamic_sizes": native.has_dynamic_sizes,
        "signature": dataclasses.asdict(signature),
        "outputs": outputs,
        "state": [{"name": name, **_describe(x)} for name, x in state.items()],
        "weights": [_describe(x) for x in native.weights],
    }
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its directory does not exist")
    # The archive is finished beside its destination, where a rename is atomic.
    with (
        tempfile.TemporaryDirectory() as work,
        tempfile.TemporaryDirectory(dir=destination.parent) as beside,
    ):
        library, finished = Path(work, _LIBRARY), Path(beside, "archive")
        native.export(library)
        with finished.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
                archive.write(library, _LIBRARY)
                _write_tensors(archive, "weights", native.weights)
                _write_tensors(archive, "initial_state", initial_state.values())
                _write_tensors(archive, "state", state.values())
            file.flush()
            os.fsync(file.fileno())
        if destination.is_file():
            shutil.copymode(destination, finished)
        finished.replace(destination)


def _read_input(fields: dict[str, Any]) -> Input:
    shape = [size if isinstance(size, int) else Dimension(**size) for size in fields["shape"]]
    integer = fields["integer"] and Dimension(**fields["integer"])
    return Input(**{**fields, "shape": shape, "integer": integer})


def _read_tensors(
    archive: zipfile.ZipFile, kind: str, entries: list[Any], folder: str
) -> list[torch.Tensor]:
    """Mapped from private copies: unused rows stay on disk, and the archive may change freely."""
    tensors = []
    for number, entry in enumerate(entries):
        copy, shape = archive.extract(f"{kind}/{number}", folder), entry["shape"]
        flat = torch.from_file(
            copy, shared=False, size=math.prod(shape), dtype=torch_dtype(entry["dtype"])
        )
        tensors.append(flat.view(shape))
        os.remove(copy)
    return tensors


def _read(archive: zipfile.ZipFile, path: str | os.PathLike[str], folder: str) -> CompiledModule:
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise KeyError("format")
    if manifest["version"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {manifest['version']}; upgrade torch_relax_div to load it"
        )
    if manifest["tvm"] != _tvm_series():
        raise ValueError(
            f"{path} was built with TVM {manifest['tvm']}, and TVM {_tvm_series()} is installed"
        )
    library = os.path.join(folder, _LIBRARY)
    native = Native(
        load=partial(tvm.runtime.load_module, library),
        export=partial(shutil.copyfile, library),
        weights=[],
        device=device_for(manifest["device"]),
        **{name: manifest[name] for name in ("architecture", "features", "has_dynamic_sizes")},
    )
    if (obstacle := native.obstacle()) is not None:
        raise RuntimeError(f"cannot load {path}: {obstacle}")
    archive.extract(_LIBRARY, folder)  # This verifies its checksum before any of it runs.
    fields = manifest["signature"]
    signature = Signature(**{**fields, "inputs": [_read_input(leaf) for leaf in fields["inputs"]]})
    outputs = Outputs(rebuilder(manifest["outputs"]), lambda: manifest["outputs"])
    native.weights.extend(_read_tensors(archive, "weights", manifest["weights"], folder))
    names = [entry["name"] for entry in manifest["state"]]
    initial, current = (
        _read_tensors(archive, kind, manifest["state"], folder)
        for kind in ("initial_state", "state")
    )
    module = CompiledModule(native, signature, outputs, dict(zip(names, initial)))
    for name, tensor in zip(names, current):
        module.state[name].copy_(tensor)
    return module


def load(path: str | os.PathLike[str]) -> CompiledModule:
    """Opens what `CompiledModule.save` wrote. It holds native code: trust it as a program."""
    folder = tempfile.TemporaryDirectory(prefix="torch_relax_div")
    try:
        with zipfile.ZipFile(path) as archive:
            module = _read(archive, path, folder.name)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, json.JSONDecodeError) as error:
        folder.cleanup()
        raise ValueError(
            f"{path} is damaged, or is not a file that torch_relax_div saved"
        ) from error
    except BaseException:
        folder.cleanup()
        raise
    weakref.finalize(module, folder.cleanup)
    module.prepare()
    return module
