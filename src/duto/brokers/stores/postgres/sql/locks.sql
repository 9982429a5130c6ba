-- Who may change what. Every commit takes its locks in this order, so none deadlocks:
--
-- 1. Its own lease's row, then those of expired leases, skipping any that are busy.
-- 2. The rows of pipes that it creates, by name.
-- 3. The locks of all the pipes that it touches, at once. Commits that only add, claim and settle
--    plain messages share a pipe's lock. One that decides by what else is there holds it alone:
--    for turns, dedupe keys, a rate, or the groups that the pipe's join waits for.
-- 4. The rows of pipes whose totals it adds to, by name, and then the locks of journals.
--
-- A caller's own transaction takes none of these: see arrivals.sql.

CREATE OR REPLACE FUNCTION take_locks(_shared text[], _exclusive text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _store integer := 'messages'::regclass::oid::integer;
    _lock record;
BEGIN
    FOR _lock IN
        SELECT hashtext(name) AS key, bool_or(name = ANY (_exclusive)) AS is_exclusive
        FROM unnest(_shared || _exclusive) AS name GROUP BY 1 ORDER BY 1
    LOOP
        IF _lock.is_exclusive THEN
            PERFORM pg_advisory_xact_lock(_store, _lock.key);
        ELSE
            PERFORM pg_advisory_xact_lock_shared(_store, _lock.key);
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION create_pipes(_pipes text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pipes (name)
    SELECT wanted FROM unnest(_pipes) AS wanted
    WHERE (SELECT true FROM pipes WHERE name = wanted) IS NULL
    ORDER BY wanted ON CONFLICT DO NOTHING;
END $$;

-- Returns those of the pipes that are ordered, which cannot change while they are locked.
CREATE OR REPLACE FUNCTION lock_pipes(_shared text[], _exclusive text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := _shared || _exclusive;
    _ordered text[] := ARRAY(SELECT name FROM pipes WHERE name = ANY (_pipes) AND ordered);
BEGIN
    _exclusive := _exclusive || _ordered;
    PERFORM take_locks(_shared, _exclusive);
    _ordered := ARRAY(SELECT name FROM pipes WHERE name = ANY (_pipes) AND ordered);
    IF NOT _ordered <@ _exclusive THEN
        RAISE serialization_failure USING MESSAGE = 'a pipe became ordered meanwhile';
    END IF;
    RETURN _ordered;
END $$;
