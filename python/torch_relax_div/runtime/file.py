"""The saved form of a compiled program: a zip archive with no pickle in it."""

import dataclasses
import json
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm

from ..dtypes import torch_dtype, tvm_name
from .library import device_for
from .module import CompiledModule, Native, Outputs
from .signature import Dimension, Input, Signature
from .structure import Structure, rebuilder

FORMAT = "torch_relax_div"
FORMAT_VERSION = 1
_MANIFEST, _LIBRARY = "manifest.json", "library.so"


def _tvm_series() -> str:
    return ".".join(tvm.__version__.split(".")[:2])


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
        "state": [
            {"name": name, "dtype": tvm_name(x.dtype), "shape": list(x.shape)}
            for name, x in state.items()
        ],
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
                for folder, tensors in (("initial_state", initial_state), ("state", state)):
                    for number, tensor in enumerate(tensors.values()):
                        raw = tensor.contiguous().view(-1).view(torch.uint8)
                        archive.writestr(f"{folder}/{number}", raw.numpy().tobytes())
            file.flush()
            os.fsync(file.fileno())
        if destination.is_file():
            shutil.copymode(destination, finished)
        finished.replace(destination)


def _read_input(fields: dict[str, Any]) -> Input:
    shape = [size if isinstance(size, int) else Dimension(**size) for size in fields["shape"]]
    integer = fields["integer"] and Dimension(**fields["integer"])
    return Input(**{**fields, "shape": shape, "integer": integer})


def _read_state(
    archive: zipfile.ZipFile, folder: str, entries: list[Any]
) -> dict[str, torch.Tensor]:
    state = {}
    for number, entry in enumerate(entries):
        raw, dtype = bytearray(archive.read(f"{folder}/{number}")), torch_dtype(entry["dtype"])
        flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        state[entry["name"]] = flat.reshape(entry["shape"])
    return state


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
        device=device_for(manifest["device"]),
        **{name: manifest[name] for name in ("architecture", "features", "has_dynamic_sizes")},
    )
    if (obstacle := native.obstacle()) is not None:
        raise RuntimeError(f"cannot load {path}: {obstacle}")
    archive.extract(_LIBRARY, folder)  # This verifies its checksum before any of it runs.
    fields = manifest["signature"]
    signature = Signature(**{**fields, "inputs": [_read_input(leaf) for leaf in fields["inputs"]]})
    outputs = Outputs(rebuilder(manifest["outputs"]), lambda: manifest["outputs"])
    module = CompiledModule(
        native, signature, outputs, _read_state(archive, "initial_state", manifest["state"])
    )
    for name, tensor in _read_state(archive, "state", manifest["state"]).items():
        module.state[name].copy_(tensor)
    return module


def load(path: str | os.PathLike[str]) -> CompiledModule:
    """Opens a file that `CompiledModule.save` wrote. It holds native code: trust it as a program."""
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
