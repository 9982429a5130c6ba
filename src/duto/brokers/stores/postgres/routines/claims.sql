-- Claiming messages, and settling what became of them.

CREATE FUNCTION take(_pipe text, _limit bigint, _lease leases) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    _suspect_limits integer[] := ARRAY{suspect_limits};
    _rows tid[] := '{}';
    _size bigint := 0;
    _strikes integer;
    _row record;
BEGIN
    FOR _row IN
        SELECT
            ctid,
            CASE WHEN _lease.is_runner THEN strikes ELSE 0 END AS strikes,
            octet_length(envelope) + CASE WHEN calls_join THEN (
                SELECT coalesce(sum(octet_length(envelope)), 0) FROM parts WHERE group_id = id
            ) ELSE 0 END AS size
        FROM messages WHERE pipe = _pipe AND state = 'ready'
        ORDER BY place, seq LIMIT _limit FOR UPDATE SKIP LOCKED
    LOOP
        -- A reply is one value, and no value can be over 1 GiB.
        IF _row.size > {group_bytes} THEN
            UPDATE messages SET state = 'dead', place = 0, death = cause_of_death(format(
                'The parts of this group take %s MiB, over PostgreSQL''s limit of %s MiB. '
                'Give the pipeline a blobs= location, and send the original again',
                _row.size / 1048576, {group_bytes} / 1048576), '')
            WHERE ctid = _row.ctid;
            CONTINUE;
        END IF;
        EXIT WHEN _row.strikes <> _strikes;
        _strikes := _row.strikes;
        _rows := _rows || _row.ctid;
        _size := _size + _row.size;
        EXIT WHEN _size > {claim_bytes}
            OR cardinality(_rows) = _suspect_limits[least(_strikes, cardinality(_suspect_limits))];
    END LOOP;
    IF _size > 0 THEN
        WITH taken AS (
            UPDATE messages SET
                state = 'in_flight', place = _lease.number, claimed_in = _lease.round, due = NULL
            WHERE ctid = ANY (_rows) RETURNING ctid, rank, seq
        )
        SELECT array_agg(ctid) INTO _rows FROM taken;
    END IF;
    RETURN _rows;
END $$;

CREATE FUNCTION claim(
    _pipe text, _wanted bigint, _rate float8, _lease leases, _now float8,
    OUT row_ids tid[], OUT ready_in float8
) LANGUAGE plpgsql AS $$
DECLARE
    _limit bigint := _wanted;
    _spent_until float8;
    _due tid[];
BEGIN
    IF _rate IS NOT NULL THEN
        -- Unused allowance is kept for a moment only, so a late round loses none of it.
        SELECT greatest(rate_spent_until, _now - {rate_burst_seconds}) INTO _spent_until
        FROM pipes WHERE name = _pipe;
        _limit := least(_wanted, greatest(0, floor((_now - _spent_until) * _rate) + 1));
    END IF;
    -- A part at a time, so that a million falling due at once make no long commit.
    _due := ARRAY(
        SELECT ctid FROM messages WHERE pipe = _pipe AND state = 'delayed' AND place <= _now
        ORDER BY place, seq LIMIT 5000 FOR UPDATE SKIP LOCKED);
    IF _due <> '{}' THEN
        UPDATE messages SET state = 'ready', place = rank, due = NULL WHERE ctid = ANY (_due);
        -- Others skip these rows until the commit.
        PERFORM announce(ARRAY[_pipe]);
    END IF;
    row_ids := take(_pipe, _limit, _lease);
    IF _rate IS NOT NULL AND row_ids <> '{}' THEN
        _spent_until := _spent_until + cardinality(row_ids) / _rate;
        UPDATE pipes SET rate_spent_until = _spent_until WHERE name = _pipe;
    END IF;
    IF cardinality(row_ids) = _wanted THEN
        RETURN;
    ELSIF cardinality(row_ids) = _limit THEN
        ready_in := greatest(0, _spent_until - _now);
    ELSIF with_arrivals(ARRAY[_pipe]) <> '{}' THEN
        ready_in := 0;
    ELSE
        SELECT greatest(0, place - _now) INTO ready_in FROM messages
        WHERE pipe = _pipe AND state = 'delayed' ORDER BY place LIMIT 1;
    END IF;
END $$;

-- `_runs` are ranges of numbers, since one look into the index finds all of a range.
CREATE FUNCTION held_by(_lease leases, _pipe text, _runs jsonb) RETURNS tid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT row_id FROM jsonb_array_elements(_runs) AS run, LATERAL (
            SELECT ctid AS row_id FROM messages
            WHERE pipe = _pipe AND state = 'in_flight' AND place = _lease.number
                AND seq BETWEEN (run ->> 0)::bigint AND (run ->> 1)::bigint
            OFFSET 0
        ) AS held);
END $$;

-- `put_back` and `dead` map each message's number to its new marks.
CREATE FUNCTION settle(_pipe text, _settlement jsonb, _lease leases, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _kept jsonb := (_settlement -> 'put_back') || (_settlement -> 'dead');
    _rows tid[] := held_by(_lease, _pipe, _settlement -> 'done');
BEGIN
    PERFORM remove(_pipe, _rows, _lease.is_runner), announce(ARRAY[_pipe]);
    IF _kept <> '{}' THEN
        SELECT held_by(_lease, _pipe, jsonb_agg(ARRAY[key, key])) INTO _rows FROM jsonb_each(_kept);
        UPDATE messages SET (attempts, strikes, alone, due, state, place, death) = (
            SELECT
                marks.attempts, marks.strikes, marks.alone, until,
                CASE WHEN error IS NULL THEN waiting_state(has_turn, until) ELSE 'dead' END,
                CASE WHEN error IS NULL THEN waiting_place(has_turn, until, rank) ELSE 0 END,
                CASE WHEN error IS NOT NULL THEN cause_of_death(error, traceback) END
            FROM jsonb_to_record(_kept -> seq::text) AS marks (
                attempts integer, strikes integer, alone boolean, delay float8,
                error text, traceback text), due_after(delay, _now) AS until
        ) WHERE ctid = ANY (_rows);
    END IF;
END $$;
