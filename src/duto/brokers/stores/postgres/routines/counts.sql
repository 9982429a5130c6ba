-- How many messages a pipe has. A STABLE function sees one snapshot throughout.

CREATE FUNCTION load_of(_pipe text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(change), 0) FROM loads WHERE pipe = _pipe);
END $$;

-- Replaces a pipe's changes by their sum, leaving those that another commit is merging.
CREATE FUNCTION merge_load(_pipe text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH merged AS (
        DELETE FROM loads WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM loads WHERE pipe = _pipe LIMIT 50000 FOR UPDATE SKIP LOCKED))
        RETURNING change
    )
    INSERT INTO loads SELECT sum(change), _pipe FROM merged HAVING sum(change) <> 0;
END $$;

CREATE FUNCTION count_state(
    _pipe text, _state state, _most bigint, _after float8 = '-inf', _until float8 = 'inf'
) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(quantity), 0) FROM (
        SELECT quantity FROM messages
        WHERE pipe = _pipe AND state = _state AND place > _after AND place <= _until LIMIT _most
    ) AS counted);
END $$;

-- `_limits` maps each pipe to the number at which counting a state may stop, or to null.
CREATE FUNCTION depths(_limits jsonb, _now float8 = clock()) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(pipe, jsonb_build_object(
            'held', held, 'delayed', delayed, 'in_flight', in_flight,
            'dead', count_state(pipe, 'dead', most),
            -- The ready ones are the rest of the load, unless a count stopped early.
            'ready', CASE WHEN greatest(held, delayed, in_flight) >= most
                THEN count_state(pipe, 'ready', most) + count_state(pipe, 'arriving', most)
                    + count_state(pipe, 'delayed', most, _until => _now)
                ELSE load_of(pipe) - held - delayed - in_flight END
        )), '{}')
        FROM (SELECT key, value::bigint FROM jsonb_each_text(_limits)) AS limits (pipe, most),
            count_state(pipe, 'held', most) AS held,
            count_state(pipe, 'delayed', most, _after => _now) AS delayed,
            count_state(pipe, 'in_flight', most) AS in_flight);
END $$;
