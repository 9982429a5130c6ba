"""What a pipeline has declared about its bodies."""

from typing import Any

from duto.codecs.custom import NO_CODECS, Codec
from duto.codecs.decoding import Decoder, shared_decoder
from duto.codecs.encoding import Encoder
from duto.errors import UsageError


class BodyTypes:
    def __init__(self) -> None:
        self.codecs = NO_CODECS
        self.pipes: dict[str, Any] = {}
        """The `type` of each pipe that has one."""
        self._encoders: dict[tuple[object, ...], Encoder] = {}
        self._decoders: dict[tuple[str, str | None], Decoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}, "_decoders": {}}

    def add_codec(self, codec: Codec) -> None:
        self.codecs = self.codecs.including(codec)
        self._encoders, self._decoders = {}, {}

    def add_pipe(self, pipe: str, declared: Any, *, may_replace: bool = False) -> None:
        if isinstance(declared, str):
            raise UsageError(
                f"type= takes a type, such as a class, not the text {declared!r:.100}."
            )
        if may_replace:
            self.pipes[pipe] = declared
        if self.pipes.setdefault(pipe, declared) != declared:
            raise UsageError(
                f"Pipe {pipe!r} is declared twice, with another type each time. "
                f"Give its type once, and elsewhere write app.pipe({pipe!r})."
            )
        self._encoders, self._decoders = {}, {}

    def encoder(
        self, pipe: str, format: str | None, max_bytes: int, is_read_typed: bool | None
    ) -> Encoder:
        key = pipe, format, max_bytes, is_read_typed
        if (found := self._encoders.get(key)) is None:
            declared = self.decoder(pipe, format) if pipe in self.pipes else None
            is_read_typed = declared is not None or is_read_typed
            found = Encoder(format, max_bytes, self.codecs, declared, is_read_typed)
            self._encoders[key] = found
        return found

    def decoder(self, pipe: str, format: str | None) -> Decoder:
        """For a reader that has no annotation of its own."""
        if pipe not in self.pipes:
            return shared_decoder(Any, format, self.codecs)
        if (found := self._decoders.get((pipe, format))) is None:
            try:
                found = Decoder(self.pipes[pipe], format, self.codecs, is_checked=True)
            except (TypeError, NameError) as error:
                raise UsageError(
                    f"Pipe {pipe!r} has a type that no body can fit: {error}."
                ) from None
            self._decoders[pipe, format] = found
        return found
