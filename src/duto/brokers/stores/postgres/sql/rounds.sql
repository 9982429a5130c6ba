-- A round of a runner or a receiver.

CREATE OR REPLACE FUNCTION apply_round(
    _request jsonb, _bodies bytea, _lease leases, OUT row_ids tid[], OUT ready_in jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := texts(_request -> 'pipes');
    _arriving text[] := with_arrivals(texts(jsonb_path_query_array(_request, '$.claims[*].pipe')));
    _exclusive text[] := texts(_request -> 'exclusive') || _arriving;
    _is_last boolean := _request -> 'last';
    _expired bigint[] := '{}';
    _ordered text[];
    _now float8;
    _claim record;
BEGIN
    IF (_request -> 'recover')::boolean THEN
        _expired := lock_expired(_lease);
    END IF;
    PERFORM create_pipes(_pipes);
    IF _is_last OR _expired <> '{}' THEN
        _pipes := _pipes || pipes_held_by(_expired || _lease.number);
    END IF;
    IF NOT _lease.is_runner AND _request -> 'groups' <> '[]' THEN
        _exclusive := _exclusive || pipes_with_groups();
    END IF;
    _ordered := lock_pipes(_pipes, _exclusive);
    _now := clock();

    PERFORM close_lease(number, true) FROM unnest(_expired) AS number;
    IF _request -> 'additions' <> '[]' THEN
        PERFORM add(_request, additions(_request), _bodies, NULL, _ordered, _now);
    END IF;
    PERFORM settle(key, value, _lease, _now) FROM jsonb_each(_request -> 'settled');
    IF _request -> 'groups' <> '[]' THEN
        PERFORM complete(texts(_request -> 'groups'), _ordered, _now);
    END IF;
    PERFORM admit(pipe, pipe = ANY (_ordered), _now) FROM unnest(_arriving) AS pipe;
    row_ids := '{}';
    ready_in := '{}';
    FOR _claim IN
        SELECT pipe, outcome.*
        FROM jsonb_to_recordset(_request -> 'claims') AS c (pipe text, "limit" bigint, rate float8),
            claim(pipe, "limit", rate, _lease, _now) AS outcome
    LOOP
        row_ids := row_ids || _claim.row_ids;
        ready_in := ready_in || jsonb_strip_nulls(jsonb_build_object(_claim.pipe, _claim.ready_in));
    END LOOP;
END $$;

-- Replies null if the lease is lost.
CREATE OR REPLACE FUNCTION do_exchange(
    _request jsonb, _bodies bytea, OUT reply json, OUT payload bytea
) LANGUAGE plpgsql AS $$
DECLARE
    _round bigint := _request -> 'number';
    _lease leases := enter_lease(
        _request -> 'lease' ->> 'id', (_request -> 'lease' -> 'is_runner')::boolean, _round);
    _is_new boolean := _round > _lease.round;
    _rows tid[];
    _ready_in jsonb := '{}';
    _facts json;
    _depths jsonb;
BEGIN
    IF _lease.id IS NULL THEN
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
                AND place = _lease.number AND claimed_in = _round
            ORDER BY rank, seq);
    END IF;
    SELECT * INTO _facts, payload FROM describe(_rows);
    IF _is_new AND (_request -> 'last')::boolean THEN
        PERFORM close_lease(_lease.number, false);
        EXECUTE format('UNLISTEN %I', current_schema());
    END IF;
    _depths := depths(_request -> 'watch', clock());
    IF _is_new THEN
        PERFORM add_tallies(_request -> 'tallies');
        IF _request -> 'entries' <> '[]' THEN
            PERFORM append_entries(_request -> 'entries', _bodies, clock());
        END IF;
    END IF;
    UPDATE leases SET
        round = _lease.round,
        expires_at = clock() + (_request -> 'lease' -> 'seconds')::float8,
        note = coalesce(CASE WHEN _is_new THEN slice(_bodies, _request -> 'note') END, note)
    WHERE id = _lease.id;
    reply := json_build_object(
        'now', clock(), 'facts', _facts, 'depths', _depths, 'ready_in', _ready_in);
END $$;
