"""The only code that reaches into pika's connection, for what its public interface lacks."""

import struct

import pika
from pika import frame, spec

_FRAME_START = struct.Struct(">BHL")
_CONTENT_HEADER = struct.Struct(">HHQ")


class Stream(pika.SelectConnection):
    """Delivers a message whose headers pika cannot decode, without them.

    pika itself drops the connection, so that the message blocks its queue for ever, or discards
    the message. A timestamp in microseconds is enough.
    """

    _unread = b""
    _traffic = 0

    def _on_data_available(self, data_in: bytes) -> None:
        data, start = self._unread + data_in, 0
        while len(data) - start >= _FRAME_START.size:
            kind, channel, size = _FRAME_START.unpack_from(data, start)
            end = start + _FRAME_START.size + size + 1
            if end > len(data):
                break
            whole, start = data[start:end], end
            if kind == spec.FRAME_HEADER:
                decoded: object = _content_header(channel, whole[_FRAME_START.size : -1])
            else:
                decoded = frame.decode_frame(whole)[1]
            assert isinstance(decoded, frame.Frame)
            self._traffic += kind != spec.FRAME_HEARTBEAT
            self._process_frame(decoded)
        self._unread = data[start:]
        self.bytes_received += len(data_in)

    def progress(self) -> tuple[int, int]:
        """Changes while anything but heartbeats is moving, either way."""
        return self._traffic, self._get_write_buffer_size() // 1024 if self.is_open else 0

    def abort(self) -> None:
        """Close the socket with no farewell."""
        self._terminate_stream(ConnectionAbortedError())


def _content_header(channel: int, payload: bytes) -> frame.Header:
    _, _, body_size = _CONTENT_HEADER.unpack_from(payload)
    encoded = payload[_CONTENT_HEADER.size :]
    try:
        properties = spec.BasicProperties().decode(encoded)
    except Exception:
        properties = spec.BasicProperties().decode(_without_headers(encoded))
    return frame.Header(channel, body_size, properties)


def _without_headers(encoded: bytes) -> bytes:
    flags, start = int.from_bytes(encoded[:2]), 2
    for flag in spec.BasicProperties.FLAG_CONTENT_TYPE, spec.BasicProperties.FLAG_CONTENT_ENCODING:
        if flags & flag:
            start += 1 + encoded[start]
    end = start + 4 + int.from_bytes(encoded[start : start + 4])
    return encoded[:start] + bytes(4) + encoded[end:]
