-- Order by key. Of a key's messages one has the turn, and keeps it until it is removed.

-- Gives the turn of each key that nobody holds to its oldest message. An older one that commits
-- later waits like any other.
CREATE FUNCTION give_turns(_pipe text, _keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE messages SET
        has_turn = true,
        state = CASE state WHEN 'held' THEN waiting_state(true, due) ELSE state END,
        place = CASE state WHEN 'held' THEN waiting_place(true, due, rank) ELSE place END
    WHERE ctid = ANY (ARRAY(
        SELECT first.ctid
        FROM (SELECT DISTINCT unnest(_keys)) AS wanted (key), LATERAL (
            SELECT ctid, has_turn, state FROM messages
            WHERE pipe = _pipe AND key = wanted.key AND has_turn IS NOT NULL
            ORDER BY has_turn DESC, seq LIMIT 1
        ) AS first
        WHERE NOT first.has_turn AND first.state <> 'arriving'
    ));
END $$;

CREATE FUNCTION set_ordered(_pipe text, _ordered boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _has_turn boolean := CASE WHEN _ordered THEN false END;
    _batch record;
BEGIN
    PERFORM lock_pipes(ARRAY[_pipe], ARRAY[_pipe]);
    UPDATE pipes SET ordered = _ordered WHERE name = _pipe AND ordered <> _ordered;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    FOR _batch IN
        SELECT ctid FROM messages WHERE pipe = _pipe AND keys IS NOT NULL AND _ordered
    LOOP
        PERFORM cut(_batch.ctid, NULL);
        RAISE INFO 'still cutting';
    END LOOP;
    FOR _batch IN
        SELECT array_agg(ctid) AS rows, array_agg(key) AS keys, array_agg(lane) AS lanes FROM (
            SELECT ctid, key, lane, row_number() OVER (ORDER BY seq) / 10000 AS batch FROM messages
            WHERE pipe = _pipe AND key IS NOT NULL AND state <> 'arriving'
        ) AS keyed GROUP BY batch ORDER BY batch
    LOOP
        UPDATE messages SET
            has_turn = _has_turn,
            state = CASE WHEN state IN ('in_flight', 'dead') THEN state
                ELSE waiting_state(_has_turn, due) END,
            place = CASE WHEN state IN ('in_flight', 'dead') THEN place
                ELSE waiting_place(_has_turn, due, rank) END
        WHERE ctid = ANY (_batch.rows);
        PERFORM give_turns(_pipe, _batch.keys) WHERE _ordered;
        PERFORM line_up(_pipe, _batch.lanes, clock());
        -- The client gives up on a silent server.
        RAISE INFO 'still ordering';
    END LOOP;
    PERFORM announce(ARRAY[_pipe]);
END $$;
