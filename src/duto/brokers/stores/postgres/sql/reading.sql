-- Looking at messages. A STABLE function sees one snapshot throughout.

-- Facts about the messages, and their envelopes end to end, a join's parts after its own.
-- By column, with marks only for those that have any, as JSON by row is slow to build.
CREATE OR REPLACE FUNCTION describe(_rows tid[], OUT facts json, OUT envelopes bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT
        json_strip_nulls(json_build_object(
            'pipes', array_agg(pipe), 'seqs', array_agg(seq), 'sent_at', array_agg(sent_at),
            'marks', json_object_agg(seq, marks) FILTER (WHERE marks IS NOT NULL))),
        string_agg(envelope, '')
    INTO facts, envelopes FROM (
        SELECT
            pipe, seq, sent_at,
            CASE WHEN attempts > 0 OR strikes > 0 OR alone OR revived OR has_parts OR state = 'dead'
            THEN json_build_object(
                'attempts', attempts, 'strikes', strikes, 'alone', alone, 'revived', revived,
                'death', death, 'parts_sent_at', CASE WHEN has_parts THEN ARRAY(
                    SELECT sent_at FROM parts WHERE group_id = id ORDER BY path, number) END
            ) END AS marks,
            CASE WHEN has_parts THEN envelope || (
                SELECT coalesce(string_agg(envelope, '' ORDER BY path, number), '')
                FROM parts WHERE group_id = id
            ) ELSE envelope END AS envelope
        FROM unnest(_rows) WITH ORDINALITY AS wanted (row_id, n), LATERAL (
            SELECT *, calls_join AND state = 'in_flight' AS has_parts
            FROM messages WHERE ctid = row_id OFFSET 0
        ) AS message
        ORDER BY n
    ) AS described;
END $$;

CREATE OR REPLACE FUNCTION count_state(
    _pipe text, _state state, _after float8, _until float8, _most bigint
) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM messages
        WHERE pipe = _pipe AND state = _state AND place > _after AND place <= _until LIMIT _most
    ) AS counted);
END $$;

-- `_limits` maps each pipe to the number at which counting a state may stop, or to null.
CREATE OR REPLACE FUNCTION depths(_limits jsonb, _now float8) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(pipe, jsonb_build_object(
            'ready', count_state(pipe, 'ready', '-inf', 'inf', most::bigint)
                + count_state(pipe, 'arriving', '-inf', 'inf', most::bigint)
                + count_state(pipe, 'delayed', '-inf', _now, most::bigint),
            'held', count_state(pipe, 'held', '-inf', 'inf', most::bigint),
            'delayed', count_state(pipe, 'delayed', _now, 'inf', most::bigint),
            'in_flight', count_state(pipe, 'in_flight', '-inf', 'inf', most::bigint),
            'dead', count_state(pipe, 'dead', '-inf', 'inf', most::bigint)
        )), '{}')
        FROM jsonb_each_text(_limits) AS limits (pipe, most));
END $$;

CREATE OR REPLACE FUNCTION do_depths(
    _request jsonb, _bodies bytea, OUT reply jsonb, OUT payload bytea
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM do_admit(_request, _bodies);
    reply := depths(_request -> 'limits', clock());
END $$;

-- The next messages of one state, in its order. `next` is null after the last page.
CREATE OR REPLACE FUNCTION page(_request jsonb, _until float8, OUT row_ids tid[], OUT next jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _pipe text := _request ->> 'pipe';
    _state state := _request ->> 'state';
    _place float8 := coalesce(_request -> 'after' ->> 0, '-inf');
    _seq bigint := coalesce(_request -> 'after' ->> 1, '0');
    _size bigint := 0;
    _row record;
BEGIN
    row_ids := '{}';
    FOR _row IN
        SELECT ctid, place, seq, octet_length(envelope) AS size FROM messages
        WHERE pipe = _pipe AND state = _state AND (place, seq) > (_place, _seq) AND place <= _until
        ORDER BY place, seq
    LOOP
        row_ids := row_ids || _row.ctid;
        _size := _size + _row.size;
        IF cardinality(row_ids) = 1000 OR _size > claim_bytes() THEN
            next := jsonb_build_array(_row.place, _row.seq);
            RETURN;
        END IF;
    END LOOP;
END $$;

-- Of the delayed messages, only those that are due.
CREATE OR REPLACE FUNCTION do_read(
    _request jsonb, _bodies bytea, OUT reply json, OUT payload bytea
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT json_build_object('facts', facts, 'next', next), envelopes INTO reply, payload
    FROM page(_request, CASE _request ->> 'state' WHEN 'delayed' THEN clock() ELSE 'inf' END),
        describe(row_ids);
END $$;
