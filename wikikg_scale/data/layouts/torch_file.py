"""Read a dict of integer NumPy arrays from a `torch.save` file, without importing torch or executing its code.

The unpickler resolves only the few globals that such a dict needs, and substitutes inert stubs for them. NumPy's own
constructors are unsafe to expose: with a forged dtype they would reinterpret bytes as object pointers.
"""

import math
import pickle
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from wikikg_scale.data.files import SourceFile
from wikikg_scale.errors import UserError

LEGACY_PREAMBLE_PICKLES = 3  # torch's legacy format starts with a magic number, a protocol version and system info.
COPY_CHUNK_SIZE = 1 << 22


class _DtypeStub:
    """Replaces `numpy.dtype` during unpickling, and accepts only integer types."""

    def __init__(self, code: str) -> None:
        if not re.fullmatch("[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, not of integers")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = np.dtype(self.code).newbyteorder(state[1])


class _ArrayStub:
    """Replaces `numpy.ndarray` during unpickling, and holds the data as int32."""

    def __init__(self, *arguments: Any) -> None:
        self.values = _decode_as_int32(*arguments) if arguments else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype_stub, is_fortran, data = state
        self.values = _decode_as_int32(data, dtype_stub, shape, "F" if is_fortran else "C")


def _decode_as_int32(data: bytes | str, dtype_stub: _DtypeStub, shape: tuple[int, ...], order: Any) -> np.ndarray:
    """Convert an array's raw `data` to int32 in chunks. Pickle protocol 2 stores the bytes as Latin-1 text."""
    dtype = dtype_stub.dtype
    if math.prod(shape) * dtype.itemsize != len(data):
        raise pickle.UnpicklingError("an array's shape does not match its data")
    values = np.empty(math.prod(shape), np.int32)
    for start in range(0, len(values), COPY_CHUNK_SIZE):
        raw = data[start * dtype.itemsize : (start + COPY_CHUNK_SIZE) * dtype.itemsize]
        chunk = np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, dtype)
        if chunk.min() < 0 or chunk.max() >= 2**31:
            raise pickle.UnpicklingError("it holds an id that is negative or at least 2^31")
        values[start : start + COPY_CHUNK_SIZE] = chunk
    return values.reshape(shape, order=order)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Return a new function each time, because a pickle can set attributes on any object that it receives.
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy.core.multiarray", "_reconstruct") | ("numpy", "ndarray"):
                return lambda *placeholder: _ArrayStub()
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _ArrayStub(*arguments)
            case "numpy", "dtype":
                return lambda code, *flags: _DtypeStub(code)
            case "_codecs", "encode":
                return lambda text, encoding: text
            case "__builtin__" | "builtins", "bytes":
                return lambda: b""
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, but only NumPy arrays are allowed")


def load_arrays(file: SourceFile, temporary_directory: Path) -> dict[str, np.ndarray]:
    """Load the arrays of `file` as int32. A file that is not seekable is first copied to `temporary_directory`."""
    with file.open() as stream:
        if stream.seekable():
            return _unpickle_arrays(stream, file.source_name)
        # Seeking in a compressed archive member would decompress it again from the start.
        with tempfile.TemporaryFile(dir=temporary_directory) as copy:
            shutil.copyfileobj(stream, copy, COPY_CHUNK_SIZE)
            copy.seek(0)
            return _unpickle_arrays(copy, file.source_name)


def _unpickle_arrays(stream: IO[bytes], source_name: str) -> dict[str, np.ndarray]:
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    try:
        if is_zip:
            container = zipfile.ZipFile(stream)
            (name,) = (name for name in container.namelist() if name.endswith("/data.pkl"))
            stream = container.open(name)
        else:
            for _ in range(LEGACY_PREAMBLE_PICKLES):
                _RestrictedUnpickler(stream).load()
        arrays = {key: array.values for key, array in _RestrictedUnpickler(stream).load().items()}
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise pickle.UnpicklingError("it holds a value that is not an array")
    except MemoryError:
        raise UserError(f"There is not enough memory to read {source_name}.") from None
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise UserError(f"{source_name} is not a split in OGB's format: {error}") from None
    return arrays
