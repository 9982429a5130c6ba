-- Sends inside a caller's transaction, which may stay open for long and at any isolation level.
-- It only inserts rows, so that no runner ever waits for it. What depends on other messages, a
-- turn, a lane, a dedupe key or a replacement, is decided by whoever next reads the pipe.

-- Returns an outcome like that of `add`, or null if this is not the store that the caller means.
-- It is given bundles only if no message has a key or a dedupe key.
CREATE FUNCTION arrive(_request jsonb, _bodies bytea) RETURNS jsonb LANGUAGE plpgsql
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _additions addition[] := ARRAY(
        SELECT jsonb_populate_recordset(NULL::addition, _request -> 'additions'));
    _now float8 := clock();
BEGIN
    IF store_id() <> _request ->> 'store' THEN
        RETURN NULL;
    END IF;
    PERFORM check_format();
    -- Callers with the same dedupe key wait for each other here, as on any unique index.
    INSERT INTO messages (
        pipe, state, place, rank, due, sent_at, has_turn, id, key, dedupe, arriving_as,
        cost, debounce, groups, quantity, sizes, envelope)
    SELECT
        pipe,
        CASE WHEN is_plain THEN waiting_state(NULL, due) ELSE 'arriving' END,
        CASE WHEN is_plain THEN waiting_place(NULL, due, rank) ELSE 0 END,
        rank, due, _now, CASE WHEN key IS NOT NULL THEN false END,
        id, key, dedupe, pipe || ' ' || dedupe,
        cost, debounce, groups, quantity_of(sizes), sizes, substr(_bodies, start, size)
    FROM unnest(_additions) WITH ORDINALITY, LATERAL (
        SELECT due_after(delay, _now) AS due, key IS NULL AND dedupe IS NULL AS is_plain
    ) AS derived
    WHERE dedupe IS NULL OR recall(pipe, dedupe, _now) IS NULL
    ORDER BY ordinality
    ON CONFLICT (arriving_as) WHERE arriving_as IS NOT NULL DO NOTHING;
    IF (_request -> 'opens_jobs')::boolean THEN
        INSERT INTO jobs (id, keep) SELECT groups[1], keep FROM unnest(_additions)
        WHERE keep IS NOT NULL AND (dedupe IS NULL OR first_with(pipe, dedupe, _now) = id);
    END IF;
    PERFORM announce(texts(_request -> 'targets'));
    RETURN (
        SELECT jsonb_build_object('now', _now, 'taken', sum(quantity_of(sizes)), 'firsts', coalesce(
            jsonb_object_agg(ordinality - 1, coalesce(first_with(pipe, dedupe, _now), id))
                FILTER (WHERE dedupe IS NOT NULL), '{}'))
        FROM unnest(_additions) WITH ORDINALITY);
END $$;

CREATE FUNCTION with_arrivals(_pipes text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT name FROM unnest(_pipes) AS name
        WHERE (SELECT true FROM messages WHERE pipe = name AND state = 'arriving' LIMIT 1));
END $$;

-- A part at a time, so that a huge transaction holds the pipe's lock for no long time.
CREATE FUNCTION admit(_pipe text, _is_ordered boolean, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[];
    _keys text[];
    _debounced text[];
    _entries seen[];
BEGIN
    SELECT array_agg(ctid), array_agg(key), array_agg(key) FILTER (WHERE debounce IS NOT NULL)
    INTO _rows, _keys, _debounced FROM (
        SELECT ctid, key, debounce FROM messages WHERE pipe = _pipe AND state = 'arriving'
        ORDER BY place, seq LIMIT 5000
    ) AS oldest;
    WITH repeated AS (
        DELETE FROM messages WHERE ctid = ANY (_rows)
            AND dedupe IS NOT NULL AND recall(pipe, dedupe, sent_at) IS NOT NULL
        RETURNING groups[1] AS job
    )
    DELETE FROM jobs WHERE id = ANY (ARRAY(SELECT job FROM repeated));
    WITH admitted AS (
        UPDATE messages SET
            arriving_as = NULL,
            has_turn = CASE WHEN _is_ordered THEN has_turn END,
            state = waiting_state(has_turn OR NOT _is_ordered, due),
            place = waiting_place(has_turn OR NOT _is_ordered, due, rank)
        WHERE ctid = ANY (_rows) RETURNING sent_at, dedupe, id
    )
    SELECT array_agg((sent_at + {dedupe_seconds}, _pipe, dedupe, id)::seen) INTO _entries
    FROM admitted WHERE dedupe IS NOT NULL;
    PERFORM remember(_entries, _now);
    PERFORM keep_latest(_pipe, key, _now) FROM (SELECT DISTINCT unnest(_debounced)) AS keys (key);
    PERFORM give_turns(_pipe, _keys) WHERE _is_ordered;
END $$;

-- Returns whether there was anything to admit. If not, it needs only the right to read.
CREATE FUNCTION lock_and_admit(_pipes text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _arriving text[] := with_arrivals(_pipes);
    _modes modes := CASE WHEN _arriving <> '{}' THEN lock_pipes('{}', _arriving) END;
BEGIN
    PERFORM admit(pipe, pipe = ANY (_modes.ordered), clock()) FROM unnest(_arriving) AS pipe;
    RETURN FOUND;
END $$;
