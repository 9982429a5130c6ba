-- Claiming messages, and settling what became of them.

CREATE FUNCTION take(_pipe text, _limit bigint, _lease leases, OUT row_ids tid[], OUT taken bigint)
LANGUAGE plpgsql AS $$
DECLARE
    _suspect_limits integer[] := ARRAY{suspect_limits};
    _size bigint := 0;
    _strikes integer;
    _wanted integer;
    -- A loop over a query would fetch ahead, and so lock bundles that it does not take.
    _ready CURSOR FOR
        SELECT
            ctid, quantity,
            CASE WHEN _lease.is_runner THEN strikes ELSE 0 END AS strikes,
            octet_length(envelope) + CASE WHEN calls_join THEN (
                SELECT coalesce(sum(octet_length(envelope)), 0) FROM parts WHERE group_id = id
            ) ELSE 0 END AS size
        FROM messages WHERE pipe = _pipe AND state = 'ready'
        ORDER BY place, seq LIMIT _limit FOR UPDATE SKIP LOCKED;
BEGIN
    row_ids := '{}';
    taken := 0;
    FOR _row IN _ready LOOP
        -- A reply is one value, and no value can be over 1 GiB.
        IF _row.size > {group_bytes} THEN
            UPDATE messages SET state = 'dead', place = 0, death = cause_of_death(format(
                'The parts of this group take %s MiB, over PostgreSQL''s limit of %s MiB. '
                'Give the pipeline a blobs= location, and send the original again',
                _row.size / 1048576, {group_bytes} / 1048576), '')
            WHERE ctid = _row.ctid RETURNING ctid INTO _row.ctid;
            PERFORM note_deaths(ARRAY[_row.ctid]);
            CONTINUE;
        END IF;
        EXIT WHEN _row.strikes <> _strikes;
        IF _strikes IS NULL THEN
            _strikes := _row.strikes;
            _limit := least(_limit, _suspect_limits[least(_strikes, cardinality(_suspect_limits))]);
        END IF;
        IF taken + _row.quantity > _limit THEN
            _wanted := _limit - taken;
            _row.ctid := (cut(_row.ctid, ARRAY(SELECT generate_series(
                _wanted, _row.quantity,
                CASE WHEN 4 * _limit <= _row.quantity THEN _limit::integer ELSE _row.quantity END
            ))))[1];
            _row.quantity := _wanted;
            -- Others skip the rest until the commit.
            PERFORM announce(ARRAY[_pipe]);
        END IF;
        row_ids := row_ids || _row.ctid;
        taken := taken + _row.quantity;
        _size := _size + _row.size;
        EXIT WHEN _size > {claim_bytes} OR taken = _limit;
    END LOOP;
    IF taken > 0 THEN
        WITH moved AS (
            UPDATE messages SET
                state = 'in_flight', place = _lease.number, claimed_in = _lease.round, due = NULL
            WHERE ctid = ANY (row_ids) RETURNING ctid
        )
        SELECT array_agg(ctid) INTO row_ids FROM moved;
    END IF;
END $$;

CREATE FUNCTION next_due(_pipe text) RETURNS SETOF float8 LANGUAGE sql STABLE AS $$
    SELECT place FROM messages WHERE pipe = _pipe AND state = 'delayed' ORDER BY place LIMIT 1
$$;

-- How many more messages this lease may hold, if all together may make so many calls.
CREATE FUNCTION room_in_slots(_pipe text, _lease leases, _calls bigint, _call_size bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN greatest(0, _calls * _call_size - (
        SELECT coalesce(sum(CASE place WHEN _lease.number THEN held
            ELSE (held + _call_size - 1) / _call_size * _call_size END), 0)
        FROM (
            SELECT place, sum(quantity) AS held FROM messages
            WHERE pipe = _pipe AND state = 'in_flight' GROUP BY place
        ) AS by_lease));
END $$;

-- `_claim` has the fields of a Claim.
CREATE FUNCTION claim(
    _claim jsonb, _has_ready boolean, _next_due float8, _had_arrivals boolean,
    _lease leases, _now float8, OUT row_ids tid[], OUT ready_in float8
) LANGUAGE plpgsql AS $$
DECLARE
    _pipe text := _claim ->> 'pipe';
    _wanted bigint := _claim -> 'limit';
    _rate float8 := _claim ->> 'rate';
    _limit bigint := _wanted;
    _spent_until float8;
    _taken bigint := 0;
BEGIN
    IF _claim ->> 'calls' IS NOT NULL THEN
        _wanted := least(_wanted, room_in_slots(
            _pipe, _lease, (_claim -> 'calls')::bigint, (_claim -> 'call_size')::bigint));
        _limit := _wanted;
    END IF;
    IF _rate IS NOT NULL THEN
        -- Unused allowance is kept for a moment only, so a late round loses none of it.
        SELECT greatest(rate_spent_until, _now - {rate_burst_seconds}) INTO _spent_until
        FROM pipes WHERE name = _pipe;
        _limit := least(_wanted, greatest(0, floor((_now - _spent_until) * _rate) + 1));
    END IF;
    IF _next_due <= _now THEN
        -- A part at a time, so that a million falling due at once make no long commit.
        UPDATE messages SET state = 'ready', place = rank, due = NULL WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM messages WHERE pipe = _pipe AND state = 'delayed' AND place <= _now
            ORDER BY place, seq LIMIT 5000 FOR UPDATE SKIP LOCKED));
        IF FOUND THEN
            -- Others skip these rows until the commit.
            PERFORM announce(ARRAY[_pipe]);
        END IF;
        _has_ready := true;
        _next_due := (SELECT * FROM next_due(_pipe));
    END IF;
    IF _has_ready THEN
        SELECT * INTO row_ids, _taken FROM take(_pipe, _limit, _lease);
    END IF;
    IF _rate IS NOT NULL AND _taken > 0 THEN
        _spent_until := _spent_until + _taken / _rate;
        UPDATE pipes SET rate_spent_until = _spent_until WHERE name = _pipe;
    END IF;
    IF _had_arrivals AND with_arrivals(ARRAY[_pipe]) <> '{}' THEN
        _next_due := _now;
    END IF;
    ready_in := CASE WHEN _taken = _wanted THEN NULL
        WHEN _taken = _limit THEN greatest(0, _spent_until - _now)
        WHEN _next_due < _now THEN 0 ELSE _next_due - _now END;
END $$;

-- The rows of some ranges of numbers, cut to fit. `_edges` has, in order, the first number of each
-- range and the first after it.
CREATE FUNCTION held_by(_lease leases, _pipe text, _edges bigint[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    _inside tid[];
    _across tid[];
BEGIN
    LOOP
        SELECT array_agg(ctid) FILTER (WHERE width_bucket(seq, _edges) % 2 = 1), array_agg(ctid)
            FILTER (WHERE quantity > 1
                AND width_bucket(seq, _edges) < width_bucket(seq + quantity - 1, _edges))
        INTO _inside, _across FROM messages
        WHERE pipe = _pipe AND state = 'in_flight' AND place = _lease.number
            AND seq > _edges[1] - {bundle_messages} AND seq < _edges[cardinality(_edges)];
        EXIT WHEN _across IS NULL;
        PERFORM cut(ctid, ARRAY(
            SELECT (edge - seq)::integer FROM unnest(_edges) AS edge
            WHERE edge > seq AND edge < seq + quantity))
        FROM messages WHERE ctid = ANY (_across);
    END LOOP;
    RETURN _inside;
END $$;

-- `done`, `returned` and `kept` are edges. `marks` maps each number in `kept` to its new marks.
CREATE FUNCTION settle(_pipe text, _settlement jsonb, _lease leases, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _kept jsonb := _settlement -> 'marks';
    _rows tid[];
BEGIN
    PERFORM announce(ARRAY[_pipe]);
    IF _settlement ->> 'done' <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'done')::bigint[]);
        PERFORM remove(_pipe, _rows, _lease.is_runner);
    END IF;
    IF _settlement ->> 'returned' <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'returned')::bigint[]);
        UPDATE messages SET
            state = waiting_state(has_turn, NULL), place = waiting_place(has_turn, NULL, rank)
        WHERE ctid = ANY (_rows);
    END IF;
    IF _kept <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'kept')::bigint[]);
        WITH marked AS (
            UPDATE messages SET (attempts, strikes, alone, due, state, place, death) = (
                SELECT
                    marks.attempts, marks.strikes, marks.alone, until,
                    CASE WHEN error IS NULL THEN waiting_state(has_turn, until) ELSE 'dead' END,
                    CASE WHEN error IS NULL THEN waiting_place(has_turn, until, rank) ELSE 0 END,
                    CASE WHEN error IS NOT NULL THEN cause_of_death(error, traceback) END
                FROM jsonb_to_record(_kept -> seq::text) AS marks (
                    attempts integer, strikes integer, alone boolean, delay float8,
                    error text, traceback text), due_after(delay, _now) AS until
            ) WHERE ctid = ANY (_rows) RETURNING ctid
        )
        SELECT array_agg(ctid) INTO _rows FROM marked;
        IF (_settlement -> 'fails_jobs')::boolean THEN
            PERFORM note_deaths(_rows);
        END IF;
    END IF;
END $$;
