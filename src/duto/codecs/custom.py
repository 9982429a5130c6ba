"""Types that travel by a pair of functions: those given to `app.codec`, and numpy's arrays."""

import io
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from duto.errors import UsageError

_ARRAY = "numpy:ndarray"
_PLAIN = (object, str, bytes, bool, int, float, list, tuple, dict, type(None))


class Codec(NamedTuple):
    cls: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]

    @property
    def name(self) -> str:
        return f"{self.cls.__module__.partition('.')[0]}:{self.cls.__qualname__}"

    def read(self, content: Any) -> Any:
        try:
            return self.decode(content)
        except Exception as error:
            raise ValueError(
                f"app.codec({self.cls.__name__}) could not decode it: "
                f"{type(error).__name__}: {error}"
            ) from error


def is_codec_name(name: str) -> bool:
    return ":" in name


class Codecs:
    """One pipeline's. It never changes, so what is worked out from it can be kept."""

    def __init__(self, by_class: Mapping[type, Codec]) -> None:
        self.by_class = by_class

    def including(self, codec: Codec) -> "Codecs":
        if not isinstance(codec.cls, type) or codec.cls in _PLAIN:
            raise UsageError(
                f"app.codec takes a class that cannot travel by itself, not {codec.cls!r:.100}."
            )
        if not (callable(codec.encode) and callable(codec.decode)):
            raise UsageError("app.codec needs a function as encode=, and another as decode=.")
        return Codecs({**self.by_class, codec.cls: codec})

    def of(self, cls: Any) -> Codec | None:
        for base in getattr(cls, "__mro__", ()) if self.by_class else ():
            if base in self.by_class:
                return self.by_class[base]
        numpy = sys.modules.get("numpy")
        # Other subclasses, such as masked arrays, hold more than the format does.
        return _array_codec() if numpy and cls in (numpy.ndarray, numpy.memmap) else None

    def named(self, name: str) -> Codec | None:
        if exact := [codec for codec in self.by_class.values() if codec.name == name]:
            return exact[-1]
        if name == _ARRAY:
            return _array_codec()
        # A script's module has another name in each process that imports it.
        alike = [c for c in self.by_class.values() if name.endswith(f":{c.cls.__qualname__}")]
        return alike[0] if len(alike) == 1 else None


NO_CODECS = Codecs({})


@cache
def _array_codec() -> Codec:
    import numpy

    def encode(array: Any) -> bytes:
        if array.dtype.hasobject:
            raise ValueError("its items are Python objects. Use .astype() or .tolist()")
        numpy.save(file := io.BytesIO(), array, allow_pickle=False)
        return file.getvalue()

    def decode(data: bytes | list[Any]) -> Any:
        """Another program may send a list."""
        if isinstance(data, bytes):
            return numpy.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        if not isinstance(data, list):
            raise TypeError(f"Expected an array, got `{type(data).__name__}`")
        return numpy.array(data)

    return Codec(numpy.ndarray, encode, decode)
