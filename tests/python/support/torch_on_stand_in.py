"""As much of `torch.cuda` as the runtime uses, for a CPU build of torch over the stand-in."""

import ctypes
import sys
from contextlib import contextmanager
from functools import partial
from itertools import count

import torch
from torch.overrides import TorchFunctionMode

_CPU, _CUDA = 1, 2  # In DLPack.
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_from_dlpack = torch.from_dlpack


def _placed(capsule, kind, number):
    (ctypes.c_int * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)[:] = kind, number
    return capsule


class _OnGpu(torch.Tensor):
    """Its memory is the host's. Operators keep the subclass, and with it the device."""

    is_cuda = True

    def __dlpack__(self, **_options):
        return _placed(torch.utils.dlpack.to_dlpack(self), _CUDA, self.device.index)

    def __tvm_ffi_object__(self):
        import tvm_ffi

        return tvm_ffi.from_dlpack(self.__dlpack__())

    __dlpack_c_exchange_api__ = property()  # So `hasattr` does not find torch's.


_ON_GPU = [type("OnGpu", (_OnGpu,), {"device": torch.device("cuda", n)}) for n in range(2)]


def _index(device):
    number = device if isinstance(device, int | None) else torch.device(device).index
    return torch.cuda.current_device() if number is None else number


def _received(x):
    kind, number = x.__dlpack_device__()
    if kind != _CUDA:
        return _from_dlpack(x)
    return _from_dlpack(_placed(x.__dlpack__(), _CPU, 0)).as_subclass(_ON_GPU[number])


class _Placing(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.to and args[1:] and isinstance(args[1], str | torch.device):
            args, kwargs = args[:1], {**kwargs, "device": args[1]}
        device = kwargs.get("device") and torch.device(kwargs["device"])
        if not device or device.type == "meta" or torch._guards.active_fake_mode():
            return function(*args, **kwargs)
        result = function(*args, **{**kwargs, "device": "cpu"})
        kind = _ON_GPU[_index(device)] if device.type == "cuda" else torch.Tensor
        is_kept = type(result) is kind or not (device.type == "cuda" or isinstance(result, _OnGpu))
        return result if is_kept else result.as_subclass(kind)


def install(driver):
    handles, streams = count(0xA000, 0x100), {}

    def current_device():
        driver.cudaGetDevice(ctypes.byref(number := ctypes.c_int()))
        return number.value

    @contextmanager
    def selected(device):
        before = current_device()
        driver.cudaSetDevice(_index(device))
        try:
            yield
        finally:
            driver.cudaSetDevice(before)

    class Stream:
        def __init__(self, device=None, handle=None):
            self.device_index = _index(device)
            self.cuda_stream = next(handles) if handle is None else handle

    @contextmanager
    def on_stream(stream):
        before = dict(streams)
        streams[stream.device_index] = stream
        try:
            yield
        finally:
            streams.clear()
            streams.update(before)

    vars(torch.cuda).update(
        # Torch itself would go on to ask for much more.
        is_available=lambda: sys._getframe(1).f_globals["__name__"].startswith("torch_relax_div"),
        current_device=current_device,
        device=selected,
        get_device_capability=lambda device=None: [(9, 0), (8, 6)][_index(device)],
        Stream=Stream,
        default_stream=partial(Stream, handle=0),
        current_stream=lambda device=None: streams.get(_index(device), Stream(device, 0)),
        stream=on_stream,
        synchronize=lambda device=None: None,
    )
    torch.from_dlpack = _received
    _Placing().__enter__()
