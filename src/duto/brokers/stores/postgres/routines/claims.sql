-- Claiming messages, and settling what became of them.

CREATE FUNCTION parts_bytes(_group text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(octet_length(envelope)), 0) FROM parts WHERE group_id = _group);
END $$;

-- The last message may cost more than is left of `_credit`, which is what the rate allows.
CREATE FUNCTION take(
    _pipe text, _claim jsonb, _limit bigint, _credit float8, _is_fair boolean, _lease leases,
    _now float8, OUT row_ids tid[], OUT taken bigint, OUT spent float8
) LANGUAGE plpgsql AS $$
DECLARE
    _suspect_limits integer[] := ARRAY{suspect_limits};
    _size bigint := 0;
    _strikes integer;
    _wanted integer;
    _is_full boolean := false;
    _dealt tid[];
    _chosen tid[];
    -- A loop over a query would fetch ahead, and so lock bundles that it does not take.
    _ready refcursor;
    _row record;
BEGIN
    row_ids := '{}';
    taken := 0;
    spent := 0;
    -- A fair pipe may take several deals to fill a claim.
    LOOP
        IF _is_fair THEN
            _dealt := deal(
                _pipe, _claim, least(_limit - taken, floor(_credit - spent) + 1)::bigint, _now);
            EXIT WHEN _dealt = '{}';
            OPEN _ready NO SCROLL FOR
            SELECT message.* FROM unnest(_dealt) WITH ORDINALITY AS given (row_id, n), LATERAL (
                SELECT ctid, quantity, cost, strikes, calls_join, id, octet_length(envelope)::bigint
                FROM messages WHERE ctid = row_id LIMIT 1
            ) AS message (ctid, quantity, cost, strikes, calls_join, id, size) ORDER BY n;
        ELSE
            OPEN _ready NO SCROLL FOR
            SELECT ctid, quantity, cost, strikes, calls_join, id, octet_length(envelope)::bigint AS size
            FROM messages WHERE pipe = _pipe AND state = 'ready'
            ORDER BY place, seq LIMIT _limit FOR UPDATE SKIP LOCKED;
        END IF;
        _chosen := '{}';
        WHILE NOT _is_full LOOP
            FETCH _ready INTO _row;
            EXIT WHEN NOT FOUND;
            IF _row.calls_join THEN
                _row.size := _row.size + parts_bytes(_row.id);
            END IF;
            -- A reply is one value, and no value can be over 1 GiB.
            IF _row.size > {group_bytes} THEN
                PERFORM bury_oversized(_pipe, _row.ctid, _row.size, _now);
                CONTINUE;
            END IF;
            IF _strikes IS NULL AND _lease.is_runner THEN
                _strikes := _row.strikes;
                _limit := least(
                    _limit, _suspect_limits[least(_strikes, cardinality(_suspect_limits))]);
            ELSIF _row.strikes <> _strikes THEN
                _is_full := true;
                EXIT;
            END IF;
            IF _row.quantity > 1 THEN
                _wanted := least(_row.quantity, _limit - taken, floor(_credit - spent) + 1);
                IF _wanted < _row.quantity THEN
                    _row.ctid := cut_for_claim(_row.ctid, _row.quantity, _wanted, taken + _wanted);
                    _row.quantity := _wanted;
                    -- Others skip the rest until the commit.
                    PERFORM announce(ARRAY[_pipe]);
                END IF;
            END IF;
            _chosen := _chosen || _row.ctid;
            taken := taken + _row.quantity;
            spent := spent + coalesce(_row.cost, _row.quantity);
            _size := _size + _row.size;
            _is_full := _size > {claim_bytes} OR taken = _limit OR spent > _credit;
        END LOOP;
        CLOSE _ready;
        IF _is_fair THEN
            row_ids := row_ids
                || use_turns(_pipe, _claim, _chosen, cardinality(row_ids), _lease, _now);
        ELSIF taken > 0 THEN
            WITH moved AS (
                UPDATE messages SET
                    state = 'in_flight', place = _lease.number, claimed_in = _lease.round,
                    due = NULL, debounce = NULL, dealt = NULL, lane = NULL
                WHERE ctid = ANY (_chosen) RETURNING ctid
            )
            SELECT array_agg(ctid) INTO row_ids FROM moved;
        END IF;
        EXIT WHEN _is_full OR NOT _is_fair;
    END LOOP;
END $$;

-- Cuts off the messages that fill a claim. See `is_small_claim` in model/bundle.py.
CREATE FUNCTION cut_for_claim(_row_id tid, _quantity integer, _wanted integer, _limit bigint)
RETURNS tid LANGUAGE plpgsql AS $$
BEGIN
    RETURN (cut(_row_id, ARRAY(SELECT generate_series(
        _wanted, _quantity, CASE WHEN 4 * _limit <= _quantity THEN _limit::integer ELSE _quantity END
    ))))[1];
END $$;

CREATE FUNCTION bury_oversized(_pipe text, _row_id tid, _size bigint, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _lane text;
BEGIN
    UPDATE messages SET state = 'dead', place = 0, death = cause_of_death(format(
        'The parts of this group take %s MiB, over PostgreSQL''s limit of %s MiB. '
        'Give the pipeline a blobs= location, and send the original again',
        _size / 1048576, {group_bytes} / 1048576), '')
    WHERE ctid = _row_id RETURNING ctid, lane INTO _row_id, _lane;
    PERFORM note_deaths(ARRAY[_row_id]), line_up(_pipe, ARRAY[_lane], _now);
END $$;

-- A part at a time, so that a million falling due at once make no long commit.
CREATE FUNCTION wake_due(_pipe text, _now float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _lanes text[];
    _count bigint;
BEGIN
    WITH due AS MATERIALIZED (
        -- A retry arrives anew, though it keeps its key's turn.
        SELECT ctid AS row_id, CASE WHEN claimed_in IS NULL THEN seq ELSE next_number() END AS number
        FROM (
            SELECT ctid, claimed_in, seq FROM messages
            WHERE pipe = _pipe AND state = 'delayed' AND place <= _now
            ORDER BY place, seq LIMIT 5000 FOR UPDATE SKIP LOCKED
        ) AS earliest
    ), woken AS (
        UPDATE messages SET state = 'ready', place = rank, due = NULL, seq = number
        FROM due WHERE messages.ctid = row_id RETURNING lane
    )
    SELECT count(*), array_agg(lane) FILTER (WHERE lane <> '') INTO _count, _lanes FROM woken;
    IF _count > 0 THEN
        -- Others skip these rows until the commit.
        PERFORM announce(ARRAY[_pipe]), line_up(_pipe, _lanes, _now);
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
    _claim jsonb, _has_ready boolean, _next_due float8, _had_arrivals boolean, _is_fair boolean,
    _lease leases, _now float8, OUT row_ids tid[], OUT ready_in float8
) LANGUAGE plpgsql AS $$
DECLARE
    _pipe text := _claim ->> 'pipe';
    _wanted bigint := _claim -> 'limit';
    _rate float8 := _claim ->> 'rate';
    _credit float8 := 'inf';
    _spent_until float8;
    _taken bigint := 0;
    _spent float8 := 0;
BEGIN
    IF _claim ->> 'calls' IS NOT NULL THEN
        _wanted := least(_wanted, room_in_slots(
            _pipe, _lease, (_claim -> 'calls')::bigint, (_claim -> 'call_size')::bigint));
    END IF;
    IF _rate IS NOT NULL THEN
        -- Unused allowance is kept for a moment only, so a late round loses none of it.
        SELECT greatest(rate_spent_until, _now - {rate_burst_seconds}) INTO _spent_until
        FROM pipes WHERE name = _pipe;
        _credit := (_now - _spent_until) * _rate;
    END IF;
    IF _next_due <= _now THEN
        PERFORM wake_due(_pipe, _now);
        _has_ready := true;
        _next_due := (SELECT * FROM next_due(_pipe));
    END IF;
    IF _is_fair AND wake_lanes(_pipe, _now) THEN
        _next_due := _now;
    END IF;
    IF _has_ready AND _wanted > 0 AND _credit >= 0 THEN
        SELECT * INTO row_ids, _taken, _spent
        FROM take(_pipe, _claim, _wanted, _credit, _is_fair, _lease, _now);
    END IF;
    IF _rate IS NOT NULL AND _taken > 0 THEN
        _spent_until := _spent_until + _spent / _rate;
        UPDATE pipes SET rate_spent_until = _spent_until WHERE name = _pipe;
    END IF;
    IF _had_arrivals AND with_arrivals(ARRAY[_pipe]) <> '{}' THEN
        _next_due := _now;
    ELSIF _is_fair THEN
        _next_due := least(_next_due, (SELECT * FROM rested_at(_pipe)));
    END IF;
    ready_in := CASE WHEN _taken = _wanted THEN NULL
        WHEN _spent > _credit THEN greatest(0, _spent_until - _now)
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
CREATE FUNCTION settle(_pipe text, _settlement jsonb, _is_fair boolean, _lease leases, _now float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _kept jsonb := _settlement -> 'marks';
    _rows tid[];
    _lanes text[];
BEGIN
    PERFORM announce(ARRAY[_pipe]);
    IF _settlement ->> 'done' <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'done')::bigint[]);
        _lanes := CASE WHEN _is_fair THEN _lanes || lanes_of(_rows) END;
        PERFORM remove(_pipe, _rows, _lease.is_runner);
    END IF;
    IF _settlement ->> 'returned' <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'returned')::bigint[]);
        _lanes := CASE WHEN _is_fair THEN _lanes || lanes_of(_rows) END;
        UPDATE messages SET
            state = waiting_state(has_turn, NULL), place = waiting_place(has_turn, NULL, rank)
        WHERE ctid = ANY (_rows);
    END IF;
    IF _kept <> '{}' THEN
        _rows := held_by(_lease, _pipe, (_settlement ->> 'kept')::bigint[]);
        _lanes := CASE WHEN _is_fair THEN _lanes || lanes_of(_rows) END;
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
    IF _is_fair THEN
        PERFORM line_up(_pipe, _lanes, _now);
    END IF;
END $$;
