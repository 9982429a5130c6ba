"""An AMQP URL, with the query options that RabbitMQ's URI specification defines."""

import ssl
from urllib.parse import parse_qsl, unquote, urlsplit

import pika
from pika.credentials import ExternalCredentials

from duto.errors import UsageError

DEFAULT_HEARTBEAT = 60
LARGEST_MESSAGE = pika.ConnectionParameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
_OPTIONS = ("heartbeat", "auth_mechanism")
_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile", "password", "server_name_indication")


class Address:
    def __init__(self, url: str) -> None:
        # No error quotes the URL: a badly escaped password could be in any part of it.
        try:
            self._url = urlsplit(url)
            self._tls = self._url.scheme == "amqps"
            self._port = self._url.port or (5671 if self._tls else 5672)
            self._options = dict(parse_qsl(self._url.query, keep_blank_values=True))
            heartbeat = self._options.get("heartbeat")
            self.heartbeat = None if heartbeat is None else int(heartbeat)
            self.vhost = unquote(self._url.path[1:]) or "/"
            if (
                "@" in self._url.path + self._url.fragment
                or len(self.vhost.encode()) > 255
                or not 0 <= (self.heartbeat or 0) < 2**16
            ):
                raise ValueError
        except ValueError:
            raise UsageError(
                "The RabbitMQ URL is malformed. Write amqp://USER:PASSWORD@HOST:PORT/VHOST, with "
                "any of @ : / ? # in those percent-encoded, and ?heartbeat= in whole seconds."
            ) from None
        if not set(self._options) <= set(_OPTIONS + _TLS_OPTIONS if self._tls else _OPTIONS):
            raise UsageError(
                f"The RabbitMQ URL has an unknown option. It takes {', '.join(_OPTIONS)} and, "
                f"with amqps://, {', '.join(_TLS_OPTIONS)}."
            )
        self._mechanism = self._options.get("auth_mechanism", "plain").lower()
        if self._mechanism not in ("plain", "external"):
            raise UsageError("auth_mechanism= in a RabbitMQ URL is plain or external.")
        self._host = self._url.hostname or "localhost"

    def __str__(self) -> str:
        return f"RabbitMQ at {self._host}:{self._port}"

    def parameters(self, heartbeat: int) -> pika.ConnectionParameters:
        return pika.ConnectionParameters(
            host=self._host,
            port=self._port,
            virtual_host=self.vhost,
            credentials=self._credentials(),
            heartbeat=heartbeat,
            ssl_options=self._tls_options() if self._tls else None,
            # A larger message would end the connection each time, and so block its queue.
            max_inbound_message_body_size=LARGEST_MESSAGE,
            client_properties={"connection_name": "duto"},
        )

    def _credentials(self) -> pika.PlainCredentials | ExternalCredentials:
        if self._mechanism == "external":
            return ExternalCredentials()
        if self._url.username is None:
            return pika.PlainCredentials("guest", "guest")
        return pika.PlainCredentials(unquote(self._url.username), unquote(self._url.password or ""))

    def _tls_options(self) -> pika.SSLOptions:
        option = self._options.get
        try:
            context = ssl.create_default_context(cafile=option("cacertfile"))
            if certificate := option("certfile"):
                context.load_cert_chain(certificate, option("keyfile"), option("password", ""))
        except OSError as error:
            raise UsageError(
                f"A TLS file named in the RabbitMQ URL cannot be used ({error}). "
                "Check cacertfile=, certfile= and keyfile=."
            ) from None
        return pika.SSLOptions(context, option("server_name_indication", self._host))
