-- Who may change what. Every commit takes its locks in this order, so none deadlocks:
--
-- 1. Its own lease's row, then those of expired leases, skipping any that are busy.
-- 2. The rows of pipes that it creates, by name.
-- 3. The locks of all the pipes that it touches, at once. Commits that only add, claim and settle
--    plain messages share a pipe's lock. One that decides by what else is there holds it alone:
--    for turns, dedupe keys, debouncing, a rate, a limit, or the groups that its join waits for.
-- 4. The rows of jobs, by id.
-- 5. The rows of pipes whose totals it adds to, in jsonb's order of keys; then journals, by name;
--    then named values.
--
-- A caller's own transaction takes none of these: see arrivals.sql.

CREATE FUNCTION take_locks(_shared text[], _exclusive text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _store integer := 'messages'::regclass::oid::integer;
BEGIN
    PERFORM CASE WHEN name = ANY (_exclusive)
        THEN pg_advisory_xact_lock(_store, hashtext(name))
        ELSE pg_advisory_xact_lock_shared(_store, hashtext(name)) END
    FROM unnest(_shared || _exclusive) AS name ORDER BY hashtext(name), name <> ALL (_exclusive);
END $$;

-- Creates and locks the pipes. Returns those that are ordered or fair, which cannot change meanwhile.
CREATE FUNCTION lock_pipes(_pipes text[], _exclusive text[]) RETURNS modes LANGUAGE plpgsql AS $$
DECLARE
    _names text[] := _pipes || _exclusive;
    _modes modes;
    _known text[];
BEGIN
    SELECT array_agg(name), _exclusive || array_agg(name) FILTER (WHERE ordered OR fair)
    INTO _known, _exclusive FROM pipes WHERE name = ANY (_names);
    IF NOT _pipes <@ coalesce(_known, '{}') THEN
        INSERT INTO pipes (name)
        SELECT wanted FROM unnest(_pipes) AS wanted WHERE (wanted = ANY (_known)) IS NOT TRUE
        ORDER BY wanted ON CONFLICT DO NOTHING;
    END IF;
    IF random() < 0.1 THEN
        PERFORM merge_load(name) FROM unnest(_pipes) AS name
        WHERE (SELECT true FROM loads WHERE pipe = name OFFSET 16 LIMIT 1);
    END IF;
    PERFORM take_locks(_pipes, _exclusive);
    SELECT
        coalesce(array_agg(name) FILTER (WHERE ordered), '{}'),
        coalesce(array_agg(name) FILTER (WHERE fair), '{}')
    INTO _modes FROM pipes WHERE name = ANY (_names) AND (ordered OR fair);
    IF NOT _modes.ordered || _modes.fair <@ _exclusive THEN
        RAISE serialization_failure USING MESSAGE = 'a pipe became ordered or fair meanwhile';
    END IF;
    RETURN _modes;
END $$;
