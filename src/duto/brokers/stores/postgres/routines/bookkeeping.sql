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

-- A conflict undoes the whole commit. Also drops twice as many expired values as it adds.
CREATE FUNCTION write_values(_writes jsonb, _bodies bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now float8;
    _locks text[] := '{}';
    _conflicts jsonb;
    _write jsonb;
    _data bytea;
    _added integer := 0;
BEGIN
    -- Names share locks, since the server has room for only a few thousand.
    FOR _n IN 0 .. jsonb_array_length(_writes) - 1 LOOP
        _locks := _locks || ('values ' || (hashtext(_writes -> _n ->> 'name') & 63));
    END LOOP;
    PERFORM take_locks('{}', _locks);
    _now := clock();
    IF _writes @? '$[*].expect ? (@ != null)' THEN
        SELECT jsonb_agg(DISTINCT name) INTO _conflicts
        FROM jsonb_to_recordset(_writes) AS write (name text, expect bigint)
        WHERE expect <> coalesce((
            SELECT version FROM records WHERE name = write.name AND coalesce(expires_at > _now, true)
        ), 0);
    END IF;
    IF _conflicts IS NOT NULL THEN
        RAISE restrict_violation USING MESSAGE = 'named values have changed', DETAIL = _conflicts;
    END IF;
    FOR _n IN 0 .. jsonb_array_length(_writes) - 1 LOOP
        _write := _writes -> _n;
        _data := slice(_bodies, _write -> 'data');
        IF (_write -> 'delete')::boolean THEN
            DELETE FROM records WHERE name = _write ->> 'name';
            CONTINUE;
        END IF;
        UPDATE records SET
            value = coalesce(_data, value), count = count + (_write -> 'add')::bigint,
            version = version + 1, expires_at = _now + (_write ->> 'keep')::float8
        WHERE name = _write ->> 'name' AND coalesce(expires_at > _now, true);
        CONTINUE WHEN FOUND;
        DELETE FROM records WHERE name = _write ->> 'name';
        INSERT INTO records (name, value, count, expires_at) VALUES (
            _write ->> 'name', coalesce(_data, ''), (_write -> 'add')::bigint,
            _now + (_write ->> 'keep')::float8);
        _added := _added + 1;
    END LOOP;
    IF _added > 0 THEN
        DELETE FROM records WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM records WHERE expires_at <= _now
            ORDER BY expires_at LIMIT 2 * _added FOR UPDATE SKIP LOCKED));
    END IF;
END $$;
