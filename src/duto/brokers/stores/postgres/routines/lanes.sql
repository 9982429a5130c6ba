-- The keys of fair pipes and their turns. Whoever changes such a pipe holds its lock alone.
--
-- Messages stay where they are in any pipe, and are indexed by lane too. A lane's own row says
-- where it stands, and is worked out again whenever its messages change. So a claim reads only
-- lanes that can give it something. Its name is its pipe's and its messages' `lane` together.
--
--   State      The lane is                            Place
--   a rank     in line                                a number of a message or a turn
--   1          resting, for its rate                  until when
--   2          empty                                  when it can be forgotten
--   3          at its limit, or has nothing ready     0

CREATE FUNCTION lane_of(_key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce(' =' || _key, ' ');

CREATE FUNCTION is_keyless(_pipe text, _name text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN _name = _pipe || ' ';

-- For a retry or a lane's turn, which is then behind all that its pipe has.
CREATE FUNCTION next_number() RETURNS bigint LANGUAGE sql RETURN nextval('messages_seq_seq');

CREATE FUNCTION lanes_of(_rows tid[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT lane FROM messages WHERE ctid = ANY (_rows) AND lane <> '');
END $$;

-- How many more of a lane's messages may be in flight.
CREATE FUNCTION room_in_lane(_name text, _most bigint) RETURNS bigint
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN _most - (SELECT count(*) FROM (
        SELECT FROM messages WHERE pipe || lane = _name AND lane IS NOT NULL AND state = 'in_flight'
        ORDER BY place, seq LIMIT _most) AS running);
END $$;

-- Works out where these lanes stand, and forgets those whose time has come.
CREATE FUNCTION line_up(_pipe text, _lanes text[], _now float8) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO lanes (name, pipe, state, place)
    SELECT given.name, _pipe, judged.state, CASE judged.state
        WHEN 1 THEN old.spent_until WHEN 2 THEN coalesce(old.spent_until + {rate_burst_seconds}, 0)
        WHEN 3 THEN 0 ELSE greatest(old.turn, first.seq) END
    FROM (SELECT DISTINCT _pipe || lane FROM unnest(_lanes) AS lane WHERE lane <> '') AS given (name)
    LEFT JOIN LATERAL (SELECT * FROM lanes WHERE name = given.name LIMIT 1) AS old ON true
    LEFT JOIN LATERAL (
        -- Of the states that have a lane, ready comes first.
        SELECT state, rank, seq FROM messages WHERE pipe || lane = given.name AND lane IS NOT NULL
        ORDER BY state, place, seq LIMIT 1
    ) AS first ON true, LATERAL (
        SELECT CASE WHEN first.state IS NULL THEN 2
            WHEN first.state <> 'ready' OR room_in_lane(given.name, old.most) = 0 THEN 3
            WHEN old.spent_until > _now THEN 1 ELSE first.rank END OFFSET 0
    ) AS judged (state)
    ON CONFLICT (name) DO UPDATE SET state = excluded.state, place = excluded.place
    WHERE (lanes.state, lanes.place) <> (excluded.state, excluded.place);
    DELETE FROM lanes WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM lanes WHERE pipe = _pipe AND state = 2 AND place <= _now
        ORDER BY place LIMIT {lanes_a_claim} + cardinality(_lanes)));
END $$;

-- Puts these rows' messages in their lanes, each in a row of its own.
CREATE FUNCTION sort_into_lanes(_pipe text, _rows tid[], _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _lanes text[];
BEGIN
    _rows := ARRAY(
        SELECT unnest(CASE WHEN quantity > 1 THEN cut(ctid, NULL) ELSE ARRAY[ctid] END)
        FROM messages WHERE ctid = ANY (_rows));
    WITH sorted AS (
        UPDATE messages SET lane = lane_of(key) WHERE ctid = ANY (_rows) RETURNING lane
    )
    SELECT array_agg(lane) INTO _lanes FROM sorted;
    PERFORM line_up(_pipe, _lanes, _now);
END $$;

-- Before a claim: brings in what callers' transactions have sent, and the lanes that have rested.
-- Does a part at a time, and returns whether some was left.
CREATE FUNCTION wake_lanes(_pipe text, _now float8) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[] := '{}';
    _count integer := 0;
    _row record;
BEGIN
    FOR _row IN
        SELECT ctid, quantity FROM messages
        WHERE pipe || lane = _pipe AND lane IS NOT NULL AND state > 'arriving'
        ORDER BY state, place, seq
    LOOP
        _rows := _rows || _row.ctid;
        _count := _count + _row.quantity;
        EXIT WHEN _count >= 5000;
    END LOOP;
    IF _count > 0 THEN
        PERFORM sort_into_lanes(_pipe, _rows, _now);
    END IF;
    PERFORM line_up(_pipe, ARRAY(
        SELECT substr(name, length(_pipe) + 1) FROM lanes
        WHERE pipe = _pipe AND state = 1 AND place <= _now ORDER BY place LIMIT {lanes_a_claim}
    ), _now);
    RETURN _count >= 5000;
END $$;

CREATE FUNCTION rested_at(_pipe text) RETURNS SETOF float8 LANGUAGE sql STABLE AS $$
    SELECT place FROM lanes WHERE pipe = _pipe AND state = 1 ORDER BY place LIMIT 1
$$;

-- Whole turns of the first lanes of one priority, for up to `_count` messages, in the order dealt.
CREATE FUNCTION deal(_pipe text, _claim jsonb, _count bigint, _now float8) RETURNS tid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _most bigint := _claim ->> 'limit_per_key';
    _rate float8 := _claim ->> 'rate_per_key';
BEGIN
    RETURN ARRAY(
        WITH in_line AS MATERIALIZED (
            SELECT name, state, place, room, CASE WHEN NOT is_keyless(_pipe, name) THEN
                least(greatest(0, _now - spent_until), {rate_burst_seconds}) * _rate END AS credit
            FROM lanes, LATERAL (
                SELECT CASE WHEN NOT is_keyless(_pipe, name) THEN room_in_lane(name, _most) END
                OFFSET 0
            ) AS counted (room)
            WHERE pipe = _pipe AND state < 1 AND room IS DISTINCT FROM 0
            ORDER BY state, place LIMIT _count
        ), best AS MATERIALIZED (
            SELECT * FROM in_line WHERE state = (SELECT min(state) FROM in_line)
        )
        SELECT offer.row_id FROM best, LATERAL (
            SELECT
                ctid AS row_id, row_number() OVER so_far AS turn,
                sum(coalesce(cost, 1)) OVER so_far - coalesce(cost, 1) AS spent
            FROM (
                SELECT ctid, seq, cost FROM messages
                WHERE pipe || lane = best.name AND lane IS NOT NULL AND state = 'ready'
                    AND place = best.state::float8
                ORDER BY seq LIMIT least(best.room, _count / (SELECT count(*) FROM best))
            ) AS oldest WINDOW so_far AS (ORDER BY seq ROWS UNBOUNDED PRECEDING)
        ) AS offer
        WHERE offer.turn = 1 OR (offer.spent > best.credit) IS NOT TRUE
        ORDER BY offer.turn, best.place);
END $$;

-- Gives a lease these rows, which follow `_before` others in its claim, and sends their lanes to
-- the back. Returns the rows that result.
CREATE FUNCTION use_turns(
    _pipe text, _claim jsonb, _rows tid[], _before integer, _lease leases, _now float8
) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    _lanes text[];
BEGIN
    WITH moved AS (
        UPDATE messages SET
            state = 'in_flight', place = _lease.number, claimed_in = _lease.round, due = NULL,
            debounce = NULL, dealt = _before + n
        FROM unnest(_rows) WITH ORDINALITY AS given (row_id, n) WHERE messages.ctid = row_id
        RETURNING messages.ctid AS row_id, lane, dealt, cost
    ), served AS (
        INSERT INTO lanes (name, pipe, turn, most, spent_until)
        SELECT
            _pipe || lane, _pipe, next_number(), (limits ->> 'limit_per_key')::bigint,
            coalesce(cost / (limits ->> 'rate_per_key')::float8, 0)
        FROM (
            SELECT lane, sum(coalesce(cost, 1)) AS cost,
                CASE WHEN lane <> lane_of(NULL) THEN _claim END AS limits
            FROM moved GROUP BY lane ORDER BY max(dealt)
        ) AS by_last_turn
        ON CONFLICT (name) DO UPDATE SET turn = excluded.turn, most = excluded.most, spent_until =
            greatest(lanes.spent_until, _now - {rate_burst_seconds}) + excluded.spent_until
    )
    SELECT array_agg(row_id), array_agg(lane) INTO _rows, _lanes FROM moved;
    PERFORM line_up(_pipe, _lanes, _now);
    RETURN _rows;
END $$;

CREATE FUNCTION set_fair(_pipe text, _fair boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[];
BEGIN
    PERFORM lock_pipes(ARRAY[_pipe], ARRAY[_pipe]);
    UPDATE pipes SET fair = _fair WHERE name = _pipe AND fair <> _fair;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM lanes WHERE pipe = _pipe;
    FOR _rows IN
        SELECT array_agg(ctid) FROM (
            SELECT ctid, sum(quantity) OVER (ROWS UNBOUNDED PRECEDING) / 10000 AS batch
            FROM messages WHERE pipe = _pipe AND state <> 'arriving'
        ) AS counted GROUP BY batch
    LOOP
        IF _fair THEN
            PERFORM sort_into_lanes(_pipe, _rows, clock());
        ELSE
            UPDATE messages SET lane = NULL WHERE ctid = ANY (_rows);
        END IF;
        -- The client gives up on a silent server.
        RAISE INFO 'still sorting';
    END LOOP;
    PERFORM announce(ARRAY[_pipe]);
END $$;
