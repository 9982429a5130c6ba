-- Totals, journals and records.

CREATE OR REPLACE FUNCTION add_tallies(_tallies jsonb) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION append_entries(_entries jsonb, _bodies bytea, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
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

CREATE OR REPLACE FUNCTION do_write_records(
    _request jsonb, _bodies bytea, OUT reply jsonb, OUT payload bytea
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_locks('{}', ARRAY['all records']);
    DELETE FROM records WHERE _request -> name = 'null';
    INSERT INTO records
    SELECT key, slice(_bodies, value) FROM jsonb_each(_request) WHERE value <> 'null'
    ON CONFLICT (name) DO UPDATE SET value = excluded.value;
END $$;
