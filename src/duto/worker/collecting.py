"""The two halves of a `collect`: sealing messages into a batch, and opening one for its call."""

from collections.abc import Callable
from typing import Any

import msgspec

from duto.blobs import MissingBlob
from duto.codecs import BodyError
from duto.loading.signatures import Parameter
from duto.model import batches
from duto.model.arguments import Batch
from duto.model.envelope import Envelope, Outgoing
from duto.model.message import delivered
from duto.model.records import Delivery
from duto.worker.failures import Refused
from duto.worker.results import Outcome
from duto.worker.routing import Router

_ENVELOPE_BYTES = 100
_JOINED = Outcome([])


def seal(
    deliveries: list[Delivery],
    member: Parameter,
    router: Router,
    pipe: str,
    failed: Callable[[BaseException], Outcome],
) -> list[Outcome]:
    """Outcomes for as many as one batch takes. The first member that fits gives the batch."""
    members: list[Envelope] = []
    outcomes: list[Outcome] = []
    decode, size = member.decode.__call__, 0
    for delivery in deliveries:
        try:
            envelope = delivery.envelope
            if envelope.blob is not None:
                envelope = router.with_body(envelope)
            decode(envelope.body, envelope.content_type, envelope.hint)
        except (BodyError, MissingBlob) as error:
            outcomes.append(failed(Refused(error)))
        except Exception as error:
            outcomes.append(failed(error))
        else:
            members.append(envelope)
            outcomes.append(_JOINED)
            if (size := size + len(envelope.body) + _ENVELOPE_BYTES) > batches.MAX_BATCH_BYTES:
                break
    if members:
        batch = Outgoing(pipe, batches.seal(members, pipe))
        first = next(index for index, outcome in enumerate(outcomes) if outcome is _JOINED)
        outcomes[first] = Outcome(router.with_blobs([batch]))
    return outcomes


def open_batch(delivery: Delivery, member: Parameter, router: Router) -> Batch[Any]:
    decode, envelope, attempt = member.decode.__call__, delivery.envelope, delivery.attempts + 1
    try:
        members = batches.members_of(router.with_body(envelope).body)
        values = [decode(each.body, each.content_type, each.hint) for each in members]
    except msgspec.DecodeError:
        raise Refused("It is no batch. Send messages to the pipe that is collected") from None
    except (BodyError, MissingBlob) as error:
        raise Refused(error) from None
    if member.wants_message:
        values = [delivered(*pair, attempt) for pair in zip(members, values, strict=True)]
    return Batch(values, id=envelope.id, key=envelope.key)
