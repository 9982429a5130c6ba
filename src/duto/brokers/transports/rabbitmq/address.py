"""An AMQP URL, with the query options that RabbitMQ's URI specification defines."""

import ssl
from urllib.parse import parse_qsl, unquote, urlsplit

import pika
from pika.credentials import ExternalCredentials

from duto.errors import UsageError

MAX_HEARTBEAT = 2**16 - 1
_OPTIONS = ("heartbeat", "auth_mechanism")
_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile", "password", "server_name_indication")


class Address:
    def __init__(self, url: str) -> None:
        # No error quotes the URL: a badly escaped password could be in any part of it.
        try:
            parts = urlsplit(url)
            self._options = options = dict(parse_qsl(parts.query, keep_blank_values=True))
            self._parameters = pika.URLParameters(f"{parts.scheme}://{parts.netloc}")
            self._parameters.virtual_host = self.vhost = unquote(parts.path[1:]) or "/"
            self.heartbeat = int(options["heartbeat"]) if "heartbeat" in options else None
            if (
                "@" in parts.path + parts.fragment
                or len(self.vhost.encode()) > 255
                or not 0 <= (self.heartbeat or 0) <= MAX_HEARTBEAT
            ):
                raise ValueError
        except ValueError:
            raise UsageError(
                "The RabbitMQ URL is malformed. Write amqp://USER:PASSWORD@HOST:PORT/VHOST, with "
                "any of @ : / ? # in those percent-encoded, and ?heartbeat= in whole seconds."
            ) from None
        if not set(options) <= set(_OPTIONS + (_TLS_OPTIONS if parts.scheme == "amqps" else ())):
            raise UsageError(
                f"The RabbitMQ URL has an unknown option. It takes {', '.join(_OPTIONS)} and, "
                f"with amqps://, {', '.join(_TLS_OPTIONS)}."
            )
        if (mechanism := options.get("auth_mechanism", "plain").lower()) == "external":
            self._parameters.credentials = ExternalCredentials()
        elif mechanism != "plain":
            raise UsageError("auth_mechanism= in a RabbitMQ URL is plain or external.")

    def __str__(self) -> str:
        return f"RabbitMQ at {self._parameters.host}:{self._parameters.port}"

    def parameters(self, heartbeat: int) -> pika.URLParameters:
        parameters = self._parameters
        parameters.heartbeat = heartbeat
        parameters.client_properties = {"connection_name": "duto"}
        # A larger message would end the connection each time, and so block its queue.
        parameters.max_inbound_message_body_size = parameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
        parameters.ssl_options = parameters.ssl_options and self._tls_options()
        return parameters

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
        return pika.SSLOptions(context, option("server_name_indication", self._parameters.host))
