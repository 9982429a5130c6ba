-- A round of a runner or a receiver. It locks its lease's row first, so recovery never meets a
-- commit in progress.

CREATE FUNCTION pipes_held_by(_leases bigint[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT name FROM pipes, unnest(_leases) AS lease WHERE (
            SELECT true FROM messages
            WHERE pipe = name AND state = 'in_flight' AND place = lease LIMIT 1));
END $$;

CREATE FUNCTION close_lease(_number bigint, _is_late boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := pipes_held_by(ARRAY[_number]);
    _strike integer;
    _returned record;
BEGIN
    DELETE FROM leases WHERE number = _number
    RETURNING (is_runner AND _is_late)::integer INTO _strike;
    FOR _returned IN
        WITH returned AS (
            UPDATE messages SET
                state = waiting_state(has_turn, NULL), place = waiting_place(has_turn, NULL, rank),
                strikes = strikes + _strike
            WHERE pipe = ANY (_pipes) AND state = 'in_flight' AND place = _number
            RETURNING pipe, lane
        )
        SELECT pipe, array_agg(lane) AS lanes FROM returned WHERE lane <> '' GROUP BY pipe
    LOOP
        PERFORM line_up(_returned.pipe, _returned.lanes, clock());
    END LOOP;
    PERFORM announce(_pipes);
END $$;

CREATE FUNCTION apply_round(
    _request jsonb, _bodies bytea, _lease leases, OUT row_ids tid[], OUT ready_in jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := texts(_request -> 'pipes');
    _groups text[] := texts(_request -> 'groups');
    _arriving text[] := with_arrivals(texts(jsonb_path_query_array(_request, '$.claims[*].pipe')));
    _exclusive text[] := texts(_request -> 'exclusive') || _arriving;
    _expired bigint[] := '{}';
    _modes modes;
    _now float8;
    _number bigint;
    _pipe text;
    _probe record;
    _claim record;
BEGIN
    IF (_request -> 'recover')::boolean THEN
        _expired := ARRAY(
            SELECT number FROM leases
            WHERE id <> _lease.id AND is_runner <= _lease.is_runner AND expires_at < clock()
            FOR UPDATE SKIP LOCKED);
    END IF;
    IF (_request -> 'last')::boolean OR _expired <> '{}' THEN
        _pipes := _pipes || pipes_held_by(_expired || _lease.number);
    END IF;
    IF NOT _lease.is_runner AND _groups <> '{}' THEN
        _exclusive := _exclusive || pipes_with_groups();
    END IF;
    _modes := lock_pipes(_pipes, _exclusive);
    _now := clock();

    IF _request -> 'jobs' <> '{}' THEN
        PERFORM require_running(_request -> 'jobs');
    END IF;
    FOREACH _number IN ARRAY _expired LOOP
        PERFORM close_lease(_number, true);
    END LOOP;
    IF _request -> 'quantity' <> '0' THEN
        PERFORM add(_request, _bodies, NULL, _modes, _now);
    END IF;
    FOREACH _pipe IN ARRAY keys_of(_request -> 'settled') LOOP
        PERFORM settle(
            _pipe, _request -> 'settled' -> _pipe, _pipe = ANY (_modes.fair), _lease, _now);
    END LOOP;
    IF _groups <> '{}' THEN
        PERFORM complete(_groups, _modes, _now);
    END IF;
    FOREACH _pipe IN ARRAY _arriving LOOP
        PERFORM admit(_pipe, _pipe = ANY (_modes.ordered), _now);
    END LOOP;
    row_ids := '{}';
    ready_in := '{}';
    -- Most claims of a small round find nothing, and one query tells which.
    FOR _probe IN
        SELECT asked, pipe,
            (SELECT * FROM next_due(c.pipe)) AS next_due,
            (SELECT true FROM messages WHERE pipe = c.pipe AND state = 'ready' LIMIT 1) AS has_ready
        FROM (
            SELECT asked, asked ->> 'pipe' FROM jsonb_array_elements(_request -> 'claims') AS asked
        ) AS c (asked, pipe)
    LOOP
        _claim := claim(
            _probe.asked, _probe.has_ready, _probe.next_due, _probe.pipe = ANY (_arriving),
            _probe.pipe = ANY (_modes.fair), _lease, _now);
        row_ids := row_ids || _claim.row_ids;
        ready_in := ready_in || jsonb_strip_nulls(jsonb_build_object(_probe.pipe, _claim.ready_in));
    END LOOP;
END $$;

-- Replies null if the lease is lost.
CREATE FUNCTION exchange(_request jsonb, _bodies bytea, OUT reply json, OUT payload bytea)
LANGUAGE plpgsql AS $$
DECLARE
    _round bigint := _request -> 'number';
    _id text := _request -> 'lease' ->> 'id';
    _lease leases;
    _is_new boolean;
    _rows tid[];
    _ready_in jsonb := '{}';
    _facts json := '{}';
    _depths jsonb := '{}';
BEGIN
    IF _round = 1 THEN
        INSERT INTO leases (id, is_runner)
        VALUES (_id, (_request -> 'lease' -> 'is_runner')::boolean) ON CONFLICT DO NOTHING;
    END IF;
    SELECT * INTO _lease FROM leases WHERE id = _id FOR UPDATE;
    _is_new := _round > _lease.round;
    IF NOT FOUND THEN
        RETURN;
    ELSIF _round > _lease.round + 1 THEN
        -- A crash has undone a round, and what that claimed may be another's by now.
        PERFORM lock_pipes(pipes_held_by(ARRAY[_lease.number]), '{}');
        PERFORM close_lease(_lease.number, false);
        RETURN;
    ELSIF _is_new THEN
        _lease.round := _round;
        SELECT * INTO _rows, _ready_in FROM apply_round(_request, _bodies, _lease);
    ELSE
        -- A repeat moves nothing and gets the same claims, because it may as well be the first
        -- try, held up on its way until the runner had given up on it and gone on.
        _rows := ARRAY(
            SELECT ctid FROM messages
            WHERE pipe = ANY (texts(_request -> 'pipes')) AND state = 'in_flight'
                AND place = _lease.number AND claimed_in = _round);
    END IF;
    IF _rows <> '{}' THEN
        SELECT * INTO _facts, payload FROM describe(_rows);
    END IF;
    IF _is_new AND (_request -> 'last')::boolean THEN
        PERFORM close_lease(_lease.number, false);
        EXECUTE format('UNLISTEN %I', current_schema());
    END IF;
    IF _request -> 'watch' <> '{}' THEN
        _depths := depths(_request -> 'watch');
    END IF;
    IF _is_new AND _request -> 'tallies' <> '{}' THEN
        PERFORM add_tallies(_request -> 'tallies');
    END IF;
    IF _is_new AND _request -> 'entries' <> '[]' THEN
        PERFORM append_entries(_request -> 'entries', _bodies);
    END IF;
    IF _is_new AND _request -> 'writes' <> '[]' THEN
        PERFORM write_values(_request -> 'writes', _bodies);
    END IF;
    UPDATE leases SET
        round = _lease.round,
        expires_at = clock() + (_request -> 'lease' -> 'seconds')::float8,
        note = coalesce(CASE WHEN _is_new THEN slice(_bodies, _request -> 'note') END, note)
    WHERE id = _id;
    reply := json_build_object(
        'now', clock(), 'facts', _facts, 'depths', _depths, 'ready_in', _ready_in);
END $$;
