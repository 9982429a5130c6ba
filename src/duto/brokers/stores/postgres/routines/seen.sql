-- Dedupe keys and receipts. Whoever writes a scope holds its lock alone.

CREATE FUNCTION recall(_scope text, _key text, _now float8) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Not in the condition, where it would invite the index by expiry.
    RETURN (SELECT CASE WHEN expires_at > _now THEN value END FROM seen
            WHERE scope = _scope AND key = _key);
END $$;

-- The id of the message that has this dedupe key, if any has.
CREATE FUNCTION first_with(_pipe text, _dedupe text, _now float8) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        recall(_pipe, _dedupe, _now),
        (SELECT id FROM messages WHERE arriving_as = _pipe || ' ' || _dedupe));
END $$;

-- Also drops twice as many expired entries, so that the table shrinks with no sweeper.
CREATE FUNCTION remember(_entries seen[], _now float8) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO seen SELECT * FROM unnest(_entries) ON CONFLICT (scope, key)
    DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at;
    DELETE FROM seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM seen WHERE expires_at <= _now
        ORDER BY expires_at LIMIT 2 * cardinality(_entries) FOR UPDATE SKIP LOCKED));
END $$;

-- Takes the leading messages that fit in `_room`, and leaves out the duplicates among them.
-- A debounced message that replaces one needs no room.
-- `firsts` maps the position of each duplicate to the id of the first with its key.
CREATE FUNCTION screen(
    _additions addition[], _bodies bytea, _room bigint, _now float8,
    OUT fresh addition[], OUT taken integer, OUT firsts jsonb
) LANGUAGE plpgsql AS $$
BEGIN
    WITH judged AS (
        SELECT addition, n, quantity_of((addition).sizes) AS quantity,
        CASE WHEN (addition).dedupe IS NOT NULL THEN coalesce(
            first_with((addition).pipe, (addition).dedupe, _now),
            CASE WHEN row_number() OVER twins > 1 THEN first_value((addition).id) OVER twins END
        ) END AS first,
        CASE WHEN (addition).debounce IS NULL THEN false
            ELSE row_number() OVER chain > 1 OR debounced((addition).pipe, (addition).key) <> '{}'
        END AS replaces
        FROM (SELECT unnest(_additions), generate_subscripts(_additions, 1)) AS given (addition, n)
        WINDOW twins AS (PARTITION BY (addition).pipe, (addition).dedupe ORDER BY n),
            chain AS (PARTITION BY (addition).key, (addition).debounce IS NULL ORDER BY n)
    ), counted AS (
        SELECT *, sum(quantity) OVER so_far - 1 AS position, greatest(
            0, sum(quantity) FILTER (WHERE first IS NULL AND NOT replaces) OVER so_far - _room
        ) AS excess
        FROM judged WINDOW so_far AS (ORDER BY n)
    )
    SELECT
        coalesce(array_agg(CASE WHEN excess = 0 THEN addition ELSE (
            SELECT pieces(addition, _bodies, ARRAY[quantity - excess::integer]) LIMIT 1
        ) END ORDER BY n) FILTER (WHERE first IS NULL), '{}'),
        coalesce(sum(quantity - excess), 0),
        coalesce(jsonb_object_agg(position, first) FILTER (WHERE first IS NOT NULL), '{}')
    INTO fresh, taken, firsts FROM counted WHERE excess < quantity;
    PERFORM remember(array_agg((_now + {dedupe_seconds}, pipe, dedupe, id)::seen), _now)
    FROM unnest(fresh) WHERE dedupe IS NOT NULL;
END $$;
