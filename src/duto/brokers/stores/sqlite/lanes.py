"""The keys of fair pipes and their turns, inside one transaction.

Messages stay in the queue as in any pipe, and are indexed by lane too. A lane's own row says
where it stands, and is worked out again whenever its messages change. So a claim reads only
lanes that can give it something.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import Any

import apsw
import msgspec

from duto.brokers.interface import LANES_A_CLAIM, RATE_BURST_SECONDS
from duto.brokers.stores.sqlite.pipes import PipeRow, Pipes
from duto.brokers.stores.sqlite.schema import IN_FLIGHT, READY
from duto.model.records import Claim

# A lane that is in line has minus its best priority as its state, and a number as its place.
RESTING = 1  # until its rate allows more
EMPTY = 2  # until it can be forgotten
BUSY = 3  # at its limit, or with no message ready
KEYLESS = ""


def lane_of(key: str | None) -> str:
    return KEYLESS if key is None else f"={key}"


class Lanes:
    def __init__(self, db: apsw.Connection, now: float, pipes: Pipes) -> None:
        self._db = db
        self._now = now
        self._pipes = pipes
        self._touched: dict[int, set[str]] = defaultdict(set)

    def touch(self, pipe: PipeRow, names: Iterable[str]) -> None:
        """The messages of these lanes have changed."""
        if pipe.fair:
            self._touched[pipe.id].update(names)

    def touch_all(self, pipe: PipeRow) -> None:
        if pipe.fair:
            query = "SELECT DISTINCT lane FROM queue WHERE pipe = ? AND lane NOT NULL"
            self.touch(pipe, (name for (name,) in self._db.execute(query, (pipe.id,))))

    def wake(self, pipe: PipeRow) -> None:
        rested = self._run(
            f"SELECT json_group_array(name) FROM (SELECT name FROM lanes WHERE pipe = :pipe "
            f"AND state = {RESTING} AND place <= :now ORDER BY place LIMIT {LANES_A_CLAIM})",
            pipe.id,
        )
        self.touch(pipe, msgspec.json.decode(rested))

    def line_up(self) -> None:
        """Work out where each touched lane stands."""
        while self._touched:
            pipe, names = self._touched.popitem()
            self._run(_LINE_UP, pipe, names=as_json(names), most=LANES_A_CLAIM + len(names))

    def deal(
        self, pipe: PipeRow, claim: Claim, count: int
    ) -> tuple[int, list[int], dict[str, float]]:
        """Whole turns of the first lanes of one priority, for up to `count` messages.

        Gives minus that priority, the messages in the order dealt, and each lane's allowance.
        """
        self.line_up()
        found = self._run(_FIRST_IN_LINE, pipe.id, limit=claim.limit_per_key, count=count)
        lanes = msgspec.json.decode(found)
        if not lanes:
            return 0, [], {}
        rank, rate = lanes[0][0], claim.rate_per_key
        rooms = {name: room for state, name, room, _ in lanes if state == rank}
        credits = {
            name: max(0, min(self._now - spent_until, RATE_BURST_SECONDS)) * rate
            for _, name, _, spent_until in lanes
            if rate is not None and name != KEYLESS
        }
        turns = count // len(rooms)
        if rate is not None and KEYLESS not in rooms:
            turns = min(turns, math.floor(RATE_BURST_SECONDS * rate) + 1)
        offers = self._run(_OFFERS, pipe.id, names=as_json(list(rooms)), rank=rank, turns=turns)
        pairs = zip(msgspec.json.decode(offers), rooms.values(), strict=True)
        dealt = chain(*zip_longest(*(seqs[:room] for seqs, room in pairs)))
        return rank, [seq for seq in dealt if seq is not None], credits

    def use_turns(self, pipe: PipeRow, claim: Claim, costs: Mapping[str, float]) -> None:
        """Send these lanes to the back, in this order, and charge each."""
        first = self._pipes.next_number(pipe)
        pipe.last_turn = first + len(costs) - 1
        self._pipes.save_fairness(pipe)
        limit, rate, served = claim.limit_per_key, claim.rate_per_key, as_json(list(costs.items()))
        self._run(_USE_TURNS, pipe.id, served=served, first=first, limit=limit, rate=rate)
        self.touch(pipe, costs)

    def rested_at(self, pipe: PipeRow) -> float | None:
        query = f"SELECT min(place) FROM lanes WHERE pipe = :pipe AND state = {RESTING}"
        soonest: float | None = self._run(query, pipe.id)
        return soonest

    def _run(self, statement: str, pipe: int, **values: object) -> Any:
        return self._db.execute(statement, {"pipe": pipe, "now": self._now, **values}).get


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


_OF_LANE = "FROM queue INDEXED BY queue_by_lane WHERE queue.pipe = :pipe AND lane = "
_FIRST_READY = f"{_OF_LANE} value AND queue.state = {READY} ORDER BY queue.place, seq LIMIT 1"
_RUNNING = f"(SELECT count(*) {_OF_LANE} name AND queue.state = {IN_FLIGHT})"
_LINE_UP = f"""
    WITH facts AS MATERIALIZED (
        SELECT value AS name, coalesce(turn, 0) AS turn, coalesce(spent_until, 0) AS spent_until,
            (SELECT queue.place {_FIRST_READY}) AS rank, (SELECT seq {_FIRST_READY}) AS oldest,
            EXISTS (SELECT 1 {_OF_LANE} value) AS has_messages,
            iif(most IS NULL, 0, {_RUNNING} >= most) AS is_full
        FROM json_each(:names) LEFT JOIN lanes ON pipe = :pipe AND name = value
    ), judged AS (
        SELECT *, CASE WHEN NOT has_messages THEN {EMPTY} WHEN rank IS NULL OR is_full THEN {BUSY}
            WHEN spent_until > :now THEN {RESTING} ELSE rank END AS state
        FROM facts
    )
    INSERT INTO lanes (pipe, name, state, place)
    SELECT :pipe, name, state, CASE state WHEN {EMPTY} THEN spent_until + {RATE_BURST_SECONDS}
        WHEN {BUSY} THEN 0 WHEN {RESTING} THEN spent_until ELSE max(turn, oldest) END
    FROM judged WHERE true
    ON CONFLICT DO UPDATE SET state = excluded.state, place = excluded.place
    WHERE (state, place) != (excluded.state, excluded.place);
    DELETE FROM lanes WHERE pipe = :pipe AND name IN (
        SELECT name FROM lanes WHERE pipe = :pipe AND state = {EMPTY} AND place <= :now LIMIT :most)
"""
_FIRST_IN_LINE = f"""
    SELECT json_group_array(json_array(state, name, room, spent_until)) FROM (
        SELECT *, iif(:limit IS NULL OR name = '{KEYLESS}', :count, :limit - {_RUNNING}) AS room
        FROM lanes WHERE pipe = :pipe AND state < {RESTING} AND room > 0
        ORDER BY state, place LIMIT :count)
"""
_OFFERS = f"""
    SELECT json_group_array(json((SELECT json_group_array(seq) FROM (
        SELECT seq {_OF_LANE} value AND state = {READY} AND place = :rank ORDER BY seq LIMIT :turns
    )))) FROM json_each(:names)
"""
_USE_TURNS = f"""
    INSERT INTO lanes (pipe, name, state, place, turn, most, spent_until)
    SELECT :pipe, value ->> 0, {BUSY}, 0, :first + key,
        iif(value ->> 0 = '{KEYLESS}', NULL, :limit),
        iif(value ->> 0 = '{KEYLESS}', 0, coalesce((value ->> 1) * 1.0 / :rate, 0))
    FROM json_each(:served) WHERE true
    ON CONFLICT DO UPDATE SET turn = excluded.turn, most = excluded.most,
        spent_until = max(spent_until, :now - {RATE_BURST_SECONDS}) + excluded.spent_until
"""
