"""One AMQP connection, driven by the calling thread, with a bound on every wait."""

import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pika import SelectConnection, exceptions, frame, spec
from pika.adapters.select_connection import IOLoop

from duto.brokers.transports.rabbitmq.address import Address
from duto.brokers.transports.transport import Momentary
from duto.errors import BrokerError, BrokerUnavailable

SILENCE_SECONDS = 12.0
FAREWELL_SECONDS = 2.0
HEARTBEAT_BYTES = 8


class Missing(BrokerUnavailable):
    """A queue or an exchange does not exist. The channel that asked is closed."""


class Conflict(BrokerError):
    """The server refused a request that does not fit its settings, or those of a queue."""


class Stalled(BrokerUnavailable):
    """The server takes no messages for now. The connection is sound, and the call can resume."""


class _Stream(SelectConnection):
    """The only code that reaches into pika, for what its public interface lacks."""

    def progress(self) -> tuple[int, int]:
        """Changes while anything but heartbeats is moving, either way."""
        received = self.bytes_received - HEARTBEAT_BYTES * self.frames_received
        return received, self._get_write_buffer_size() // 1024 if self.is_open else 0

    def has_output(self) -> bool:
        return self.is_open and self._get_write_buffer_size() > 0

    def _process_frame(self, frame_value: Any) -> None:
        # pika would discard a message whose headers nest too deep. It comes with none instead.
        if isinstance(frame_value, frame.Header):
            frame_value.decode_error = None
        super()._process_frame(frame_value)

    def abort(self) -> None:
        """Close the socket with no farewell."""
        self._terminate_stream(ConnectionAbortedError())


class Connection:
    def __init__(self, address: Address, heartbeat: int) -> None:
        self.address = address
        self.alarm: str | None = None
        """Why the server has stopped reading from this connection."""
        self._failure: BaseException | None = None
        parameters = address.parameters(heartbeat)
        self._loop = IOLoop()
        self._loop.activate_poller()
        self.stream = _Stream(parameters, None, self._on_failure, self._on_failure, self._loop)
        self.stream.add_on_connection_blocked_callback(self._on_alarm)
        self.stream.add_on_connection_unblocked_callback(self._on_alarm)
        try:
            self.wait(lambda: self.stream.is_open)
        except BaseException:
            self.close(politely=False)
            raise

    @property
    def is_open(self) -> bool:
        return self._failure is None

    def _on_failure(self, _: object, failure: BaseException) -> None:
        self._failure = failure

    def _on_alarm(self, _: object, notice: Any) -> None:
        blocked = isinstance(notice.method, spec.Connection.Blocked)
        self.alarm = str(notice.method.reason) if blocked else None

    def poll(self, seconds: float = 0.0) -> None:
        """Send, receive and keep up the heartbeat, waiting at most that long for something."""
        timer = self._loop.call_later(seconds, lambda: None)
        self._loop.poll()
        self._loop.remove_timeout(timer)
        self._loop.process_timeouts()

    def flush(self) -> None:
        if self.stream.has_output():
            self.poll()

    def catch_up(self) -> None:
        """Read all that came while nobody was looking, which may end in a closed socket."""
        received = -1
        while self.is_open and received != self.stream.bytes_received:
            received = self.stream.bytes_received
            self.poll()

    def pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.is_open and (left := until - time.monotonic()) > 0:
            self.poll(left)

    def wait(self, done: Callable[[], object], seconds: float | None = None) -> None:
        """Wait for a condition, for as long as something moves every so many seconds."""
        progress, deadline = None, 0.0
        while not done():
            if self._failure is not None:
                raise self._explain(self._failure)
            if progress != (progress := self.stream.progress()):
                deadline = time.monotonic() + (seconds or SILENCE_SECONDS)
            elif time.monotonic() > deadline:
                self.refuse_if_alarmed(BrokerUnavailable)
                raise BrokerUnavailable(f"{self.address} is not answering.")
            self.poll(0.5)

    def refuse_if_alarmed(self, kind: type[BrokerUnavailable] = Stalled) -> None:
        if self.alarm:
            raise kind(f"{self.address} accepts no messages until its alarm clears: {self.alarm}.")

    def _explain(self, failure: BaseException) -> BrokerError:
        # pika nests the cause of a failed connection in several ways, but each shows in the repr.
        text = repr(failure)
        if "ACCESS_REFUSED" in text or isinstance(failure, exceptions.AuthenticationError):
            return BrokerError(
                f"{self.address} refused the login. Check the user name and password in the URL; "
                "the user guest works only on the server's own machine."
            )
        if "NOT_ALLOWED" in text and "vhost" in text and "limit" not in text:
            return BrokerError(
                f"{self.address} has no virtual host {self.address.vhost!r} that this user may "
                "use. Check the URL's path, or run rabbitmqctl add_vhost and set_permissions."
            )
        if ssl.SSLCertVerificationError.__name__ in text:
            return BrokerError(
                f"The certificate of {self.address} is not trusted, or is for another host name. "
                "Give the URL ?cacertfile= or ?server_name_indication=."
            )
        if any(sign in text for sign in ("WRONG_VERSION_NUMBER", "CERTIFICATE_REQUIRED", "_CA]")):
            return BrokerError(
                f"TLS with {self.address} failed: {text}. Check that the port is the one for TLS, "
                "and certfile= and keyfile= in the URL."
            )
        # The server ends a connection that consumes from a queue which is still being made.
        kind = Momentary if "INTERNAL_ERROR" in text else BrokerUnavailable
        from_system = re.search(r"(?i)error\(-?\d+, '(.+?)'\)", text)
        return kind(f"{self.address} is out of reach: {from_system[1] if from_system else text}.")

    def close(self, *, politely: bool) -> None:
        if politely and self.stream.is_open and not self.alarm:
            with suppress(BrokerError, exceptions.AMQPError):
                self.stream.close()
                self.wait(lambda: not self.is_open, FAREWELL_SECONDS)
        if self.is_open:
            with suppress(BrokerError, exceptions.AMQPError):
                self.stream.abort()
                self.wait(lambda: not self.is_open, FAREWELL_SECONDS)
        self._failure = self._failure or ConnectionAbortedError()
        self._loop.close()


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.failure: BaseException | None = None
        self.pika = connection.stream.channel()
        self.pika.add_on_close_callback(self._on_close)
        self.wait(lambda: self.pika.is_open)

    def _on_close(self, _: object, failure: BaseException) -> None:
        self.failure = failure

    @property
    def timed_out(self) -> bool:
        """The server closed it because a message was held past `consumer_timeout`."""
        failure = self.failure
        return isinstance(failure, exceptions.ChannelClosed) and all(
            words in failure.reply_text for words in ("delivery acknowledgement", "timed out")
        )

    def call(self, method: Callable[..., object], *arguments: object, **options: object) -> Any:
        """Call a method of `self.pika` and give the server's answer."""
        answers: list[Any] = []
        method(*arguments, callback=answers.append, **options)
        self.wait(lambda: answers)
        return answers[0].method

    def wait(self, done: Callable[[], object]) -> None:
        def ended() -> object:
            return done() or isinstance(self.failure, exceptions.ChannelClosed)

        self.connection.wait(ended)
        if isinstance(self.failure, exceptions.ChannelClosed):
            raise self._explain(self.failure)

    def _explain(self, failure: exceptions.ChannelClosed) -> BrokerError:
        text = f"{self.connection.address} refused: {failure.reply_text}."
        if failure.reply_code == spec.NOT_FOUND:
            return Missing(text)
        if failure.reply_code in (spec.ACCESS_REFUSED, spec.RESOURCE_LOCKED):
            return BrokerError(
                f"{text} The user needs all three permissions on the pipes, amq.default and "
                "^duto:. A pipe cannot be another program's exclusive queue, or start with amq."
            )
        if failure.reply_code == spec.PRECONDITION_FAILED and not self.timed_out:
            return Conflict(text)
        return BrokerUnavailable(text)

    def close(self) -> None:
        """The server puts back what it still holds."""
        if self.pika.is_open:
            self.pika.close()
            self.connection.wait(lambda: self.failure)
