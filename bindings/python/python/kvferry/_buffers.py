"""Finding the memory behind a tensor, an array or any other buffer."""

import ctypes
import functools
import sys
from _ctypes import CFuncPtr
from collections import deque
from collections.abc import Iterable, ValuesView
from typing import Any, NamedTuple

from . import _native
from ._errors import InvalidInputError, UnsupportedError

# Functions are taken by index, since the attributes are shared, and other libraries set their
# argument types.
_get_buffer = ctypes.pythonapi["PyObject_GetBuffer"]
_release_buffer = ctypes.pythonapi["PyBuffer_Release"]
# The plain formats: NCHW, NHWC, ND and NCDHW.
_PLAIN_FORMATS = 0, 1, 2, 30
_POINTER_TYPES = ctypes.py_object, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer, CFuncPtr


class Memory(NamedTuple):
    address: int
    nbytes: int
    # While this lives, the memory is not freed.
    owner: object


class Strided(NamedTuple):
    """A tensor or an array, whose elements need not be contiguous."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    # In bytes.
    strides: tuple[int, ...]
    # While this lives, the memory is not freed.
    owner: object


def address_of(buffer: object) -> int:
    """Where a contiguous buffer starts, which is the number that peers need."""
    if hasattr(buffer, "data_ptr"):
        return _tensor_memory(buffer).address
    return memory_of(buffer, writable=False).address


def memory_of(buffer: Any, *, writable: bool, engine: _native.Engine | None = None) -> Memory:
    """A device's tensor needs the `engine` that it is to be made ready for."""
    if type(buffer) is bytes and not writable:
        return Memory(_native.bytes_address(buffer), len(buffer), buffer)
    if hasattr(buffer, "data_ptr"):
        memory = _tensor_memory(buffer)
        if buffer.device.type != "cpu" and memory.nbytes:
            _prepare_device(buffer, engine)
        return memory
    if hasattr(buffer, "__array_interface__"):
        return _array_memory(buffer, writable=writable)
    view = memoryview(buffer)
    _check_plain(view.obj)
    _check(is_contiguous=view.c_contiguous, is_read_only=view.readonly, writable=writable)
    return Memory(_view_address(view), view.nbytes, view)


def strided_of(tensor: Any, engine: _native.Engine) -> Strided:
    if hasattr(tensor, "data_ptr"):
        _check_tensor(tensor)
        if tensor.device.type != "cpu":
            _prepare_device(tensor, engine)
        dtype, itemsize = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
        strides = tuple(stride * itemsize for stride in tensor.stride())
        storage = tensor.untyped_storage()
        return Strided(tensor.data_ptr(), dtype, itemsize, tuple(tensor.shape), strides, storage)
    if not hasattr(tensor, "__array_interface__"):
        raise InvalidInputError(f"a cache has tensors or arrays, and no {type(tensor).__name__}")
    _check_plain(tensor)
    address, is_read_only = tensor.__array_interface__["data"]
    _check(is_contiguous=True, is_read_only=is_read_only, writable=True)
    if any(stride < 0 for stride in tensor.strides):
        raise InvalidInputError("the array is reversed; give one with no negative stride")
    return Strided(
        address, str(tensor.dtype), tensor.itemsize, tensor.shape, tensor.strides, tensor
    )


def device_of(buffer: Any) -> Any:
    """The device of a tensor that is not on the CPU, or else `None`."""
    return buffer.device if hasattr(buffer, "data_ptr") and buffer.device.type != "cpu" else None


def wait_for_stream(device: Any) -> None:
    # The engine copies on streams of its own, which wait for no other.
    getattr(sys.modules["torch"], device.type).current_stream(device).synchronize()


def wait_for_streams_of(values: Iterable[object]) -> None:
    """Waits for the device of each tensor among `values`, and in their lists."""
    for value in values:
        if isinstance(value, list | tuple | deque | ValuesView):
            wait_for_streams_of(value)
        elif (device := device_of(value)) is not None:
            wait_for_stream(device)


def view_of(buffer: _native.Buffer) -> memoryview:
    array = (ctypes.c_ubyte * buffer.nbytes).from_address(buffer.address)
    vars(array)["owner"] = buffer
    return memoryview(array).cast("B") if buffer.nbytes else memoryview(bytearray())


def _check_tensor(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda", "npu"):
        raise UnsupportedError(f"the tensor is on {tensor.device}, and not on a CPU, GPU or NPU")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidInputError("the tensor's memory does not hold its values; clone it first")


def _tensor_memory(tensor: Any) -> Memory:
    _check_tensor(tensor)
    _check(is_contiguous=tensor.is_contiguous(), is_read_only=False, writable=False)
    return Memory(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())


def _prepare_device(tensor: Any, engine: _native.Engine | None) -> None:
    device = tensor.device
    if engine is None:
        raise UnsupportedError(f"this call takes host memory, and the tensor is on {device}")
    # Otherwise the engine would take it for host memory.
    if not engine.is_on_device(tensor.data_ptr()):
        remedy = 'an NPU needs protocol="ascend", and a GPU needs NVIDIA\'s driver'
        raise UnsupportedError(f"the engine cannot reach {device}; {remedy}")
    if (
        device.type == "npu"
        and sys.modules["torch_npu"].get_npu_format(tensor) not in _PLAIN_FORMATS
    ):
        raise InvalidInputError("the tensor has a tiled format; npu_format_cast it to ND first")
    wait_for_stream(device)


def _array_memory(array: Any, *, writable: bool) -> Memory:
    # Unlike the buffer protocol, this interface takes every dtype, bfloat16 included.
    _check_plain(array)
    interface = array.__array_interface__
    address, is_read_only = interface["data"]
    # A scalar is described by a copy, which only the interface keeps alive.
    is_read_only |= "__ref" in interface
    is_contiguous = interface.get("strides") is None
    _check(is_contiguous=is_contiguous, is_read_only=is_read_only, writable=writable)
    return Memory(address, array.nbytes, (array, interface))


def _check_plain(owner: Any) -> None:
    """Refuses memory that holds addresses, which Python would follow after a peer's write."""
    while owner is not None:
        dtype = getattr(owner, "dtype", None)
        kind: Any = type(owner)
        if getattr(dtype, "hasobject", False) or _has_pointers(kind):
            raise InvalidInputError("an array of Python objects or pointers cannot be transferred")
        # A view may have been cast to bytes, and so hide what its base holds.
        if isinstance(owner, memoryview):
            owner = owner.obj
        else:
            owner = getattr(owner, "base", None) if dtype is not None else None


@functools.lru_cache
def _has_pointers(kind: type[Any]) -> bool:
    if issubclass(kind, ctypes.Array):
        return _has_pointers(vars(kind).get("_type_") or kind.__mro__[1])
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(_has_pointers(field[1]) for field in fields)
    return issubclass(kind, _POINTER_TYPES)


def _check(*, is_contiguous: bool, is_read_only: bool, writable: bool) -> None:
    if not is_contiguous:
        raise InvalidInputError("the buffer must be contiguous, in row-major order")
    if writable and is_read_only:
        raise InvalidInputError("the buffer is read-only")


def _view_address(view: memoryview) -> int:
    # `ctypes.from_buffer` refuses read-only memory. The address is a Py_buffer's first field.
    py_buffer = (ctypes.c_size_t * 16)()
    _get_buffer(ctypes.py_object(view), py_buffer, 0)
    address: int = py_buffer[0]
    _release_buffer(py_buffer)
    return address
