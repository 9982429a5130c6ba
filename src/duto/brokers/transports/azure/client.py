"""Requests to one storage account, with Duto's errors. A missing queue reads as empty."""

import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.storage.queue import LinearRetry, QueueClient, QueueMessage, QueueServiceClient

from duto.brokers.transports.azure.address import VARIABLE, Address
from duto.brokers.transports.azure.wire import Unfit
from duto.errors import BrokerError, BrokerUnavailable, DutoError, UsageError
from duto.model.text import one_line

T = TypeVar("T")
R = TypeVar("R")

PAGE = 32
PARALLEL = 10
"""As many connections as the SDK's transport keeps open."""
_SETTINGS: dict[str, Any] = {"connection_timeout": 5, "read_timeout": 10}
# Brief, since leases run out meanwhile. The callers wait out whatever lasts longer.
_RETRIES: dict[str, Any] = {
    "backoff": 0.05,
    "random_jitter_range": 0.05,
    "retry_total": 5,
    "retry_status": 5,
    "retry_connect": 1,
    "retry_read": 1,
}
_TRANSIENT = (408, 409, 429, 500, 502, 503, 504)
_GONE = ("QueueNotFound", "MessageNotFound", "PopReceiptMismatch")


class Client:
    def __init__(self, address: Address) -> None:
        self._service = _open(address)
        self._name = f"Azure Queue Storage at {self._service.primary_hostname}"
        self._threads = ThreadPoolExecutor(PARALLEL, "duto-azure")
        self._queues: dict[str, QueueClient] = {}
        self._skew: float | None = None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._service.close()

    def map(self, job: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """In parallel. After a failure no job starts, and none is left running."""
        items = list(items)
        if len(items) < 2:
            return [job(item) for item in items]
        futures = [self._threads.submit(job, item) for item in items]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            wait([future for future in reversed(futures) if not future.cancel()])
        return [future.result() for future in futures if not future.cancelled()]

    def now(self, queue: str) -> float:
        """Azure's clock. It is asked about `queue` if it has not answered yet."""
        if self._skew is None:
            self.count(queue)
        return time.time() + (self._skew or 0.0)

    def create(self, queue: str) -> None:
        self._request(self._queue(queue).create_queue, ("QueueAlreadyExists",))

    def post(self, queue: str, text: str, hidden: int = 0) -> QueueMessage:
        """Add a message that never expires."""
        send = self._queue(queue).send_message
        options = {"content": text, "visibility_timeout": hidden, "time_to_live": -1}
        sent: QueueMessage | None = self._request(send, _GONE, **options)
        if sent is None:
            self.create(queue)
            sent = self._request(send, (), **options)
        return sent

    def receive(self, queue: str, limit: int, hidden: int) -> list[QueueMessage] | None:
        """Up to a page. `None` if there is no such queue."""

        def first_page(**options: Any) -> list[QueueMessage]:
            return list(next(self._queue(queue).receive_messages(**options).by_page(), ()))

        page: list[QueueMessage] | None = self._request(
            first_page, messages_per_page=min(limit, PAGE), visibility_timeout=hidden
        )
        return page

    def hide(
        self, queue: str, message: QueueMessage, seconds: int, text: str | None = None
    ) -> bool:
        """Replaces the message's pop receipt. False if someone else has taken the message."""
        updated = self._request(
            self._queue(queue).update_message,
            # The last: Azure hides no message past an expiry that its sender set.
            (*_GONE, "InvalidQueryParameterValue"),
            message=message.id,
            pop_receipt=message.pop_receipt,
            content=text,
            visibility_timeout=seconds,
        )
        if updated is not None:
            message.pop_receipt = updated.pop_receipt
        return updated is not None

    def delete(self, queue: str, message: QueueMessage) -> None:
        self._request(self._queue(queue).delete_message, message=message)

    def peek(self, queue: str) -> list[QueueMessage]:
        return self._request(self._queue(queue).peek_messages, max_messages=PAGE) or []

    def count(self, queue: str) -> int:
        """Hidden messages included. Azure may count too many, but never too few."""
        properties = self._request(self._queue(queue).get_queue_properties)
        return 0 if properties is None else int(properties.approximate_message_count)

    def clear(self, queue: str) -> None:
        self._request(self._queue(queue).clear_messages)

    def label(self, queue: str, metadata: dict[str, str]) -> None:
        if metadata:
            self.create(queue)
        self._request(self._queue(queue).set_queue_metadata, metadata=metadata)

    def labels(self, prefix: str) -> list[dict[str, str]]:
        def listing(**options: Any) -> list[dict[str, str]]:
            queues = self._service.list_queues(prefix, include_metadata=True, **options)
            return [queue.metadata for queue in queues if queue.metadata]

        return list(self._request(listing, ()))

    def _queue(self, name: str) -> QueueClient:
        if name not in self._queues:
            self._queues[name] = self._service.get_queue_client(name)
        return self._queues[name]

    def _request(
        self, call: Callable[..., Any], harmless: tuple[str, ...] = _GONE, **options: Any
    ) -> Any:
        began = time.time()

        def read_clock(response: Any) -> None:
            # The header has whole seconds, so the local clock moves only as far as it must.
            if date := response.http_response.headers.get("Date"):
                second = parsedate_to_datetime(date).timestamp()
                self._skew = min(max(self._skew or 0.0, second - time.time()), second + 1 - began)

        try:
            return call(raw_response_hook=read_clock, **options)
        except AzureError as error:
            code = getattr(error, "error_code", None)
            code = getattr(code, "value", code)
            if code in harmless:
                return None
            raise self._fault(error, code) from None

    def _fault(self, error: AzureError, code: str | None) -> DutoError:
        status = getattr(error, "status_code", None)
        # The SDK's text can quote a signed URL.
        cause = one_line(re.sub(r"\?\S+", "", str(error).partition("\n")[0])).rstrip(".")
        if status == 413 or code == "MessageTooLarge":
            return Unfit("it is over Azure's 64 KiB. Use ?bodies=base64, or send less")
        if status in (401, 403) or (
            isinstance(error, ClientAuthenticationError) and self._skew is None
        ):
            return BrokerError(
                f"{self._name} cannot be used with these credentials ({code or cause}). Check "
                f"{VARIABLE}, or give the identity the role Storage Queue Data Contributor."
            )
        if status is None or status < 400 or status in _TRANSIENT:
            return BrokerUnavailable(f"{self._name} is not available ({code or cause}).")
        return BrokerError(f"{self._name} refused a request ({code or status}): {cause}.")


def _open(address: Address) -> QueueServiceClient:
    settings: dict[str, Any] = _SETTINGS | {"retry_policy": LinearRetry(**_RETRIES)}
    try:
        if not address.account:
            return QueueServiceClient.from_connection_string(address.connection_string, **settings)
    except ValueError:
        raise UsageError(
            f"{VARIABLE} is not a connection string. Copy one from the storage account's "
            "access keys."
        ) from None
    from azure.identity import DefaultAzureCredential  # Slow to import.

    return QueueServiceClient(address.endpoint, DefaultAzureCredential(), **settings)
