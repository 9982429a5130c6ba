-- Totals, journals and named values.

CREATE FUNCTION add_tallies(_tallies jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _pipe text;
BEGIN
    FOREACH _pipe IN ARRAY keys_of(_tallies) LOOP
        UPDATE pipes SET
            processed = processed + (_tallies -> _pipe -> 'processed')::bigint,
            dropped = dropped + (_tallies -> _pipe -> 'dropped')::bigint,
            failed = failed + (_tallies -> _pipe -> 'failed')::bigint
        WHERE name = _pipe;
    END LOOP;
END $$;

CREATE FUNCTION append_entries(_entries jsonb, _bodies bytea) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now float8 := clock();
    _entry jsonb;
    _name text;
    _data bytea;
    _ends_at bigint;
BEGIN
    -- The client sorts them by journal, which is the order of their locks.
    FOR _n IN 0 .. jsonb_array_length(_entries) - 1 LOOP
        _entry := _entries -> _n;
        _name := _entry ->> 'journal';
        _data := slice(_bodies, _entry -> 'data');
        PERFORM pg_advisory_xact_lock('messages'::regclass::integer, hashtext('journal ' || _name));
        INSERT INTO journals VALUES (
            greatest(octet_length(_data), 1) + coalesce(
                (SELECT ends_at FROM journals WHERE name = _name ORDER BY ends_at DESC LIMIT 1), 0),
            _now, _name, _data)
        RETURNING ends_at INTO _ends_at;
        DELETE FROM journals WHERE name = _name AND ends_at < (
            SELECT ends_at FROM journals
            WHERE name = _name AND ends_at > _ends_at - (_entry -> 'keep_bytes')::bigint
                AND written_at >= _now - (_entry -> 'keep_seconds')::float8
            ORDER BY ends_at LIMIT 1);
    END LOOP;
END $$;

-- A conflict undoes the whole commit. Also drops twice as many expired values as it writes.
CREATE FUNCTION write_values(_writes jsonb, _bodies bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _names text[] := texts(jsonb_path_query_array(_writes, '$[*].name'));
    _conflicts jsonb;
    _write record;
BEGIN
    -- Names share locks, since the server has room for only a few thousand.
    PERFORM take_locks('{}', array_agg(DISTINCT 'values ' || (hashtext(name) & 63)))
    FROM unnest(_names) AS name;
    DELETE FROM records WHERE name = ANY (_names) AND coalesce(expires_at <= clock(), false);
    SELECT jsonb_agg(DISTINCT name) INTO _conflicts
    FROM jsonb_to_recordset(_writes) AS write (name text, expect bigint)
    WHERE expect <> coalesce((SELECT version FROM records WHERE name = write.name), 0);
    IF _conflicts IS NOT NULL THEN
        RAISE restrict_violation USING MESSAGE = 'named values have changed', DETAIL = _conflicts;
    END IF;
    FOR _write IN
        SELECT * FROM jsonb_to_recordset(_writes)
            AS write (name text, data jsonb, add bigint, "delete" boolean, keep float8)
    LOOP
        IF _write."delete" THEN
            DELETE FROM records WHERE name = _write.name;
        ELSE
            INSERT INTO records AS stored (name, value, count, expires_at)
            VALUES (
                _write.name, coalesce(slice(_bodies, _write.data), ''), _write.add,
                clock() + _write.keep)
            ON CONFLICT (name) DO UPDATE SET
                value = coalesce(slice(_bodies, _write.data), stored.value),
                count = stored.count + _write.add,
                version = stored.version + 1,
                expires_at = excluded.expires_at;
        END IF;
    END LOOP;
    DELETE FROM records WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM records WHERE expires_at <= (SELECT clock())
        ORDER BY expires_at LIMIT 2 * cardinality(_names) FOR UPDATE SKIP LOCKED));
END $$;
