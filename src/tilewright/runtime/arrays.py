"""NumPy, PyTorch and CuPy arrays, read in place.

Addresses and strides are read directly: DLPack refuses NumPy's bf16, and costs more than a launch.
"""

from __future__ import annotations

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType, parse_dtype
from tilewright.errors import DeviceError, InputError
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor

# An array's library, shape, strides, dtype, device and misalignment, as that library spells them.
# It is hashable and quick to read; `Library.describe` turns it into our terms.
Signature = tuple[Any, ...]


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.number}"


HOST = Device("cpu")


@lru_cache(1024)
def _dtype_of(native: Any, argument: str) -> DType:
    """NumPy takes as long to spell a type as we take for the rest of a description."""
    return parse_dtype(native, f"dtype of {argument}")


class Library(ABC):
    strides_count_bytes = True

    @abstractmethod
    def inspect(self, array: Any) -> tuple[Any, int, Signature]:
        """The array, its address and its signature. One whose bytes are not its values is copied first."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def device(self, native: Any) -> Device: ...

    @abstractmethod
    def allocator(self, tensor: Tensor, device: Device) -> Callable[[], Any]:
        """Makes uninitialised arrays, each in the order of the current stream."""

    def stream_getter(self, device: Device) -> Callable[[], int]:
        return lambda: 0

    def copy(self, array: Any) -> Any:
        return array.copy()

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        """Of a dense array, which it may share."""
        return array

    def claim(self, array: Any) -> None:
        """Prepares for a write to `array`, or refuses it."""
        return

    def describe(self, signature: Signature, argument: str) -> tuple[Tensor, Device]:
        _, shape, strides, native_dtype, device, misalignment = signature
        dtype = _dtype_of(native_dtype, argument)
        unit = dtype.itemsize if self.strides_count_bytes else 1
        strides = tuple(stride // unit for stride in strides)
        return Tensor(dtype, tuple(shape), strides, gcd(misalignment, MAX_ALIGNMENT)), self.device(device)


# NumPy's ABI puts an array's address straight after the object's header. `.ctypes.data` takes ten times as long.
# An array's address is thus `NUMPY_ADDRESSES[id(array) >> 3]`.
NUMPY_ADDRESSES = memoryview((ctypes.c_char * (1 << 60)).from_address(object.__basicsize__)).cast("B").cast("Q")


class _NumPy(Library):
    def inspect(self, array: Any) -> tuple[Any, int, Signature]:
        if not (array.flags.aligned and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="))
        address = NUMPY_ADDRESSES[id(array) >> 3]
        return array, address, (self, array.shape, array.strides, array.dtype, None, address % MAX_ALIGNMENT)

    def address(self, array: Any) -> int:
        return NUMPY_ADDRESSES[id(array) >> 3]

    def device(self, native: Any) -> Device:
        return HOST

    def allocator(self, tensor: Tensor, device: Device) -> Callable[[], Any]:
        shape, dtype, strides = tensor.shape, tensor.dtype.numpy, _byte_strides(tensor) if tensor.size else None

        def allocate() -> Any:
            try:
                return np.ndarray(shape, dtype, None, 0, strides)
            except MemoryError as error:
                raise _out_of_memory(tensor, device) from error

        return allocate

    def claim(self, array: Any) -> None:
        if not array.flags.writeable:
            raise InputError("out is read-only; pass a writable array, such as out.copy(), or leave it out")


class _Torch(Library):
    strides_count_bytes = False

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]

    def inspect(self, array: Any) -> tuple[Any, int, Signature]:
        if array.is_neg():
            array = array.resolve_neg()
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:
            raise InputError(f"a {array.layout} tensor has no plain storage; pass a dense one") from None
        # Freed storage lies at address 0, so a view of it lies at its own offset.
        if address == array.storage_offset() * array.itemsize and array.numel() and not array.is_meta:
            raise InputError(f"this {type(array).__name__} has no memory of its own; pass a plain tensor that has")
        return array, address, (self, array.shape, strides, array.dtype, array.device, address % MAX_ALIGNMENT)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def device(self, native: Any) -> Device:
        is_rocm = native.type == "cuda" and self.torch.version.hip
        return Device("rocm" if is_rocm else native.type, native.index or 0)

    def allocator(self, tensor: Tensor, device: Device) -> Callable[[], Any]:
        torch, shape, strides = self.torch, tensor.shape, tensor.strides
        dtype, where = (
            getattr(torch, tensor.dtype.long_name),
            torch.device(str(device).replace("rocm", "cuda")),
        )

        # Inductor's allocators take a third of the time, but know only the current device.
        if where.type == "cpu" or (where.type == "cuda" and torch.cuda.device_count() == 1):
            empty = partial(getattr(torch._C._dynamo.guards, f"_empty_strided_{where.type}"), shape, strides, dtype)
        else:
            empty = partial(torch.empty_strided, shape, strides, dtype=dtype, device=where)

        def allocate() -> Any:
            try:
                return empty()
            except RuntimeError as error:
                raise _out_of_memory(tensor, device) from error

        return allocate

    def stream_getter(self, device: Device) -> Callable[[], int]:
        if device.kind != "cuda":
            return super().stream_getter(device)
        # The public current_stream() builds an object, which takes longer than our launch.
        return partial(self.torch._C._cuda_getCurrentRawStream, device.number)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def to_host(self, array: Any) -> NDArray[Any]:
        dtype, bits = parse_dtype(array.dtype), getattr(self.torch, f"int{8 * array.itemsize}")
        return np.asarray(array.detach().cpu().view(bits).numpy().view(dtype.numpy))  # PyTorch will not export bf16

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        bits = self.torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(self.torch, array.dtype.name)).to(str(device))

    def claim(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise InputError("out requires a gradient, which a write would falsify; pass out.detach(), or leave it out")
        self.torch.autograd.graph.increment_version(array)


class _CuPy(Library):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def inspect(self, array: Any) -> tuple[Any, int, Signature]:
        address, device = array.data.ptr, array.data.device_id
        return array, address, (self, array.shape, array.strides, array.dtype, device, address % MAX_ALIGNMENT)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def device(self, native: Any) -> Device:
        return Device("cuda", native)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def from_host(self, array: NDArray[Any], device: Device) -> Any:
        with self.cupy.cuda.Device(device.number):
            return self.cupy.asarray(array)

    def allocator(self, tensor: Tensor, device: Device) -> Callable[[], Any]:
        cupy, strides = self.cupy, _byte_strides(tensor)

        def allocate() -> Any:
            try:
                with cupy.cuda.Device(device.number):
                    memory = cupy.cuda.alloc(len(tensor.span))
                    return cupy.ndarray(tensor.shape, tensor.dtype.numpy, memory, strides)
            except MemoryError as error:
                raise _out_of_memory(tensor, device) from error

        return allocate

    def stream_getter(self, device: Device) -> Callable[[], int]:
        return lambda: int(self.cupy.cuda.get_current_stream(device.number).ptr)


def _byte_strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)


def _out_of_memory(tensor: Tensor, device: Device) -> DeviceError:
    return DeviceError(f"out of memory on {device}: {len(tensor.span):,} bytes for shape {tensor.shape}")


_LIBRARIES: dict[str, Callable[[], Library]] = {
    "numpy.ndarray": cache(_NumPy),
    "torch.Tensor": cache(_Torch),
    "cupy.ndarray": cache(_CuPy),
}


def _library_of(array_type: type) -> Library:
    for base in array_type.__mro__:
        if base.__name__ == "MaskedArray":
            raise InputError("a masked array's mask would be ignored; pass array.filled(0)")
        if library := _LIBRARIES.get(f"{base.__module__}.{base.__name__}"):
            return library()
    raise InputError(f"expected a NumPy, PyTorch or CuPy array, not {array_type.__name__}; try numpy.asarray")


library_of: Callable[[type], Library] = cache(_library_of)


def aligned_bytes(count: int, alignment: int = 64) -> NDArray[np.uint8]:
    memory = np.empty(count + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:count]


def array_over(memory: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    """The tensor whose span is `memory`."""
    strides = _byte_strides(tensor)
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, -tensor.span.start, strides if tensor.size else None)


def array_at(address: int, tensor: Tensor) -> NDArray[Any]:
    """The tensor at an address in host memory, which the caller keeps alive."""
    span = tensor.span
    return array_over(np.ctypeslib.as_array((ctypes.c_uint8 * len(span)).from_address(address + span.start)), tensor)
