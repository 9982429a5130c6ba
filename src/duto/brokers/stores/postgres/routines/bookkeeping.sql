-- Totals, journals and named values.

CREATE FUNCTION add_tallies(_tallies jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _tally record;
BEGIN
    FOR _tally IN SELECT key, value FROM jsonb_each(_tallies) ORDER BY key LOOP
        UPDATE pipes SET
            processed = processed + (_tally.value -> 'processed')::bigint,
            dropped = dropped + (_tally.value -> 'dropped')::bigint,
            failed = failed + (_tally.value -> 'failed')::bigint
        WHERE name = _tally.key;
    END LOOP;
END $$;

CREATE FUNCTION append_entries(_entries jsonb, _bodies bytea) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now float8 := clock();
    _entry record;
    _data bytea;
    _ends_at bigint;
    _oldest_kept bigint;
BEGIN
    PERFORM take_locks('{}', ARRAY(
        SELECT DISTINCT 'journal ' || (entry ->> 'journal')
        FROM jsonb_array_elements(_entries) AS entry));
    FOR _entry IN
        SELECT * FROM jsonb_to_recordset(_entries)
            AS entry (journal text, data jsonb, keep_seconds float8, keep_bytes bigint)
    LOOP
        _data := slice(_bodies, _entry.data);
        _ends_at := greatest(octet_length(_data), 1) + coalesce((
            SELECT ends_at FROM journals WHERE name = _entry.journal ORDER BY ends_at DESC LIMIT 1
        ), 0);
        INSERT INTO journals VALUES (_ends_at, _now, _entry.journal, _data);
        SELECT ends_at INTO _oldest_kept FROM journals
        WHERE name = _entry.journal AND ends_at > _ends_at - _entry.keep_bytes
            AND written_at >= _now - _entry.keep_seconds
        ORDER BY ends_at LIMIT 1;
        DELETE FROM journals WHERE name = _entry.journal AND ends_at < _oldest_kept;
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
