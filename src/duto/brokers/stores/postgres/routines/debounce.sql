-- Messages that a later one of their key may replace. Whoever replaces one holds the pipe's lock
-- alone. A new one is added like any delayed message, and the older ones then go.

CREATE FUNCTION debounced(_pipe text, _key text) RETURNS tid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ctid FROM messages
        WHERE pipe || ' ' || key = _pipe || ' ' || _key AND debounce IS NOT NULL ORDER BY seq);
END $$;

-- Keeps only the key's latest. The caller then gives the key's turn, if the pipe is ordered.
CREATE FUNCTION keep_latest(_pipe text, _key text, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[] := debounced(_pipe, _key);
    _latest tid := _rows[cardinality(_rows)];
    _seqs bigint[];
    _since float8;
    _lanes text[];
    _last bigint;
    _ahead bigint;
BEGIN
    IF cardinality(_rows) < 2 THEN
        RETURN;
    END IF;
    WITH replaced AS (
        DELETE FROM messages WHERE ctid = ANY (_rows) AND ctid <> _latest
        RETURNING seq, coalesce(debounced_since, sent_at) AS since, lane
    )
    SELECT array_agg(seq), min(since), array_agg(lane) FILTER (WHERE lane <> '')
    INTO _seqs, _since, _lanes FROM replaced;
    -- It takes the earliest place that passes no other message of an ordered key.
    _last := (SELECT seq FROM messages WHERE ctid = _latest);
    _ahead := (
        SELECT seq FROM messages
        WHERE pipe = _pipe AND key = _key AND has_turn IS NOT NULL AND NOT has_turn AND seq < _last
        ORDER BY has_turn, seq DESC LIMIT 1);
    UPDATE messages SET
        seq = least(seq, (SELECT min(n) FROM unnest(_seqs) AS n WHERE n > coalesce(_ahead, 0))),
        debounced_since = least(debounced_since, _since),
        due = CASE WHEN due IS NOT NULL THEN least(due, _since + {longest_debounce} * debounce) END,
        place = CASE state WHEN 'delayed' THEN least(due, _since + {longest_debounce} * debounce)
            ELSE place END
    WHERE ctid = _latest;
    PERFORM line_up(_pipe, _lanes, _now);
END $$;
