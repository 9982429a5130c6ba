-- Groups that wait for a join. Whoever changes one holds the lock of the join's pipe alone.

CREATE FUNCTION count_members(_groups text[], _changes integer[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _sums jsonb := (
        SELECT jsonb_object_agg(id, change) FROM (
            SELECT id, sum(change) AS change FROM unnest(_groups, _changes) AS given (id, change)
            WHERE NOT is_job(id) GROUP BY id
        ) AS summed);
BEGIN
    IF _sums IS NOT NULL THEN
        UPDATE groups SET pending = pending + (_sums -> id)::bigint WHERE id = ANY (_groups);
    END IF;
    PERFORM count_in_jobs(_groups, _changes, '');
END $$;

-- Opens groups, parks parts and counts members. Returns the additions that are to be queued.
CREATE FUNCTION add_to_groups(_additions addition[], _bodies bytea, _now float8)
RETURNS addition[] LANGUAGE plpgsql AS $$
DECLARE
    _outer text[];
    _queued addition[];
BEGIN
    WITH opened AS (
        INSERT INTO groups (id, pipe, trace, opened_at, rank, key, groups, envelope)
        SELECT id, pipe, opens_trace, _now, rank, key, groups, substr(_bodies, start, size)
        FROM unnest(_additions) WITH ORDINALITY WHERE opens_trace IS NOT NULL ORDER BY ordinality
        ON CONFLICT DO NOTHING RETURNING groups
    )
    SELECT ARRAY(SELECT unnest(groups) FROM opened) INTO _outer;
    INSERT INTO parts (group_id, path, sent_at, sizes, envelope)
    SELECT part_of, decode(path, 'hex'), _now, sizes, substr(_bodies, start, size)
    FROM unnest(_additions) WHERE (SELECT true FROM groups WHERE id = part_of);
    _queued := ARRAY(
        SELECT addition FROM unnest(_additions) AS addition
        WHERE opens_trace IS NULL AND (SELECT true FROM groups WHERE id = part_of) IS NULL);
    PERFORM count_members(array_agg(id), array_agg(change)) FROM (
        SELECT unnest(_outer), 1
        UNION ALL SELECT unnest(groups), quantity_of(sizes) FROM unnest(_queued) WHERE keep IS NULL
    ) AS members (id, change);
    RETURN _queued;
END $$;

-- Queues the waiting message of each of these groups that counts no member.
CREATE FUNCTION complete(_groups text[], _modes modes, _now float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _join record;
BEGIN
    FOR _join IN
        WITH closed AS (
            DELETE FROM groups WHERE id = ANY (_groups) AND pending = 0
            RETURNING *,
                CASE WHEN key IS NOT NULL AND pipe = ANY (_modes.ordered) THEN false END AS turn,
                CASE WHEN pipe = ANY (_modes.fair) THEN lane_of(key) END AS lane
        ), queued AS (
            INSERT INTO messages (
                pipe, state, place, rank, sent_at, calls_join,
                has_turn, lane, id, key, groups, envelope)
            SELECT
                pipe, waiting_state(turn, NULL), waiting_place(turn, NULL, rank), rank, _now, true,
                turn, lane, id, key, groups, envelope
            FROM closed ORDER BY number RETURNING pipe, key, has_turn, lane
        )
        SELECT pipe, array_agg(key) FILTER (WHERE NOT has_turn) AS keys,
            array_agg(lane) FILTER (WHERE lane IS NOT NULL) AS lanes
        FROM queued GROUP BY pipe
    LOOP
        PERFORM give_turns(_join.pipe, _join.keys), announce(ARRAY[_join.pipe]);
        PERFORM line_up(_join.pipe, _join.lanes, _now);
    END LOOP;
END $$;

-- What a commit locks if it may discard groups, as it cannot know how far they nest.
CREATE FUNCTION pipes_with_groups() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT name FROM pipes WHERE (SELECT true FROM groups WHERE pipe = name LIMIT 1));
END $$;

-- Removes groups that can never be whole, and in turn those that wait for them.
CREATE FUNCTION discard(_groups text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WHILE cardinality(_groups) > 0 LOOP
        -- Held already, unless a pipe's first group opened while this commit waited for its locks.
        PERFORM take_locks('{}', ARRAY(SELECT DISTINCT pipe FROM groups WHERE id = ANY (_groups)));
        WITH closed AS (
            DELETE FROM groups WHERE id = ANY (_groups) RETURNING id, groups
        ), emptied AS (
            DELETE FROM parts WHERE group_id = ANY (ARRAY(SELECT id FROM closed))
        )
        SELECT ARRAY(SELECT unnest(groups) FROM closed) INTO _groups;
        PERFORM count_in_jobs(_groups, array_fill(-1, ARRAY[cardinality(_groups)]), 'lost');
    END LOOP;
END $$;

-- Returns whether there was any group to discard.
CREATE FUNCTION discard_oldest(_pipe text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_locks('{}', pipes_with_groups());
    PERFORM discard(array_agg(id))
    FROM (SELECT id FROM groups WHERE pipe = _pipe ORDER BY number LIMIT 500) AS oldest
    HAVING count(*) > 0;
    RETURN FOUND;
END $$;
