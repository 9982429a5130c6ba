-- Looking at messages.

-- Sorts the messages of a claim, before their numbers do.
CREATE FUNCTION claimed_as(_state state, _dealt integer, _rank smallint) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN CASE _state WHEN 'in_flight' THEN coalesce(_dealt, _rank) END;

-- Facts about the messages, and their envelopes end to end, a join's parts after its own.
-- By column, with marks only for those that have any, as JSON by row is slow to build.
CREATE FUNCTION describe(_rows tid[], OUT facts json, OUT envelopes bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _has_parts boolean;
BEGIN
    -- Envelopes are fetched only after each sort, which would otherwise write them all to disk.
    SELECT
        json_strip_nulls(json_build_object(
            'pipes', array_agg(pipe), 'seqs', array_agg(seq), 'sent_at', array_agg(sent_at),
            'marks', json_object_agg(seq, marks) FILTER (WHERE marks IS NOT NULL))),
        string_agg(framed(sizes, envelope), ''), bool_or(has_parts)
    INTO facts, envelopes, _has_parts FROM (
        SELECT
            pipe, seq, sent_at, sizes, envelope, has_parts,
            CASE WHEN attempts > 0 OR strikes > 0 OR alone OR revived OR has_parts OR state = 'dead'
                OR keys IS NOT NULL
            THEN json_build_object(
                'attempts', attempts, 'strikes', strikes, 'alone', alone, 'revived', revived,
                'death', death, 'keys', keys, 'parts_sent_at', CASE WHEN has_parts THEN ARRAY(
                    SELECT sent_at FROM parts WHERE group_id = id ORDER BY path, number) END
            ) END AS marks
        FROM messages, LATERAL (SELECT calls_join AND state = 'in_flight') AS derived (has_parts)
        WHERE ctid = ANY (_rows) ORDER BY place, claimed_as(state, dealt, rank), seq
    ) AS described;
    IF _has_parts THEN
        SELECT string_agg(framed(sizes, envelope), '') INTO envelopes FROM (
            SELECT piece.sizes, piece.envelope FROM messages, LATERAL (
                SELECT NULL, NULL, messages.sizes, messages.envelope
                UNION ALL SELECT path, number, parts.sizes, parts.envelope FROM parts
                WHERE group_id = id AND calls_join AND state = 'in_flight'
            ) AS piece (path, number, sizes, envelope)
            WHERE ctid = ANY (_rows)
            ORDER BY place, claimed_as(state, dealt, rank), seq, path NULLS FIRST, number
        ) AS pieces;
    END IF;
END $$;

-- The next messages of one state, in its order. `next` is null after the last page.
CREATE FUNCTION page(_request jsonb, _until float8, OUT row_ids tid[], OUT next jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _pipe text := _request ->> 'pipe';
    _state state := _request ->> 'state';
    _place float8 := coalesce(_request -> 'after' ->> 0, '-inf');
    _seq bigint := coalesce(_request -> 'after' ->> 1, '0');
    _size bigint := 0;
    _count integer := 0;
    _row record;
BEGIN
    row_ids := '{}';
    FOR _row IN
        SELECT ctid, place, seq, quantity, octet_length(envelope) AS size FROM messages
        WHERE pipe = _pipe AND state = _state AND (place, seq) > (_place, _seq) AND place <= _until
        ORDER BY place, seq
    LOOP
        row_ids := row_ids || _row.ctid;
        _size := _size + _row.size;
        _count := _count + _row.quantity;
        IF _count >= 1000 OR _size > {claim_bytes} THEN
            next := jsonb_build_array(_row.place, _row.seq + _row.quantity - 1);
            RETURN;
        END IF;
    END LOOP;
END $$;

-- Of the delayed messages, only those that are due, or else only those that are `not_due`.
CREATE FUNCTION read_page(_request jsonb, OUT reply json, OUT payload bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _until float8 := CASE _request ->> 'state' WHEN 'delayed' THEN clock() ELSE 'inf' END;
BEGIN
    IF _request ->> 'state' = 'not_due' THEN
        _request := _request || jsonb_build_object('state', 'delayed', 'after', coalesce(
            nullif(_request -> 'after', 'null'), jsonb_build_array(clock(), 1::bigint << 62)));
    END IF;
    SELECT json_build_object('facts', facts, 'next', next), envelopes INTO reply, payload
    FROM page(_request, _until), describe(row_ids);
END $$;
