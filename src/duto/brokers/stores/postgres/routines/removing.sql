-- Taking messages away, and bringing dead letters back.

-- A hop only uncounts its input. Any other removal discards the groups that wait for it.
CREATE FUNCTION remove(_pipe text, _rows tid[], _is_hop boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _keys text[];
    _called text[];
    _groups text[];
    _changes integer[];
BEGIN
    WITH gone AS (
        DELETE FROM messages WHERE ctid = ANY (_rows)
        RETURNING has_turn, key, calls_join, id, groups, quantity
    )
    SELECT
        array_agg(key) FILTER (WHERE has_turn), array_agg(id) FILTER (WHERE calls_join),
        array_agg(group_id) FILTER (WHERE group_id IS NOT NULL),
        array_agg(-quantity) FILTER (WHERE group_id IS NOT NULL)
    INTO _keys, _called, _groups, _changes FROM gone LEFT JOIN unnest(groups) AS group_id ON true
    WHERE has_turn OR calls_join OR groups IS NOT NULL;
    IF _keys <> '{}' THEN
        PERFORM give_turns(_pipe, _keys);
    END IF;
    IF _called <> '{}' THEN
        DELETE FROM parts WHERE group_id = ANY (_called);
    END IF;
    IF _groups <> '{}' AND _is_hop THEN
        PERFORM count_members(_groups, _changes);
    ELSIF _groups <> '{}' THEN
        PERFORM count_in_jobs(_groups, _changes, 'lost'), discard(_groups);
    END IF;
END $$;

-- Removes or revives the chosen messages of one page. A revived one may get a new envelope.
CREATE FUNCTION sweep(_request jsonb, _corrected bytea) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _pipe text := _request ->> 'pipe';
    _ids jsonb := nullif(_request -> 'ids', 'null');
    _revive boolean := _request -> 'revive';
    _rows tid[];
    _next jsonb;
    _count bigint;
    _lanes text[];
    _message record;
BEGIN
    PERFORM take_locks('{}', pipes_with_groups() || _pipe);
    SELECT * INTO _rows, _next FROM page(_request, 'inf');
    _rows := _rows || ARRAY(
        SELECT unnest(cut_out(ctid, _ids)) FROM messages
        WHERE ctid = ANY (_rows) AND quantity > 1 AND (_request -> 'names_messages')::boolean);
    SELECT array_agg(ctid), coalesce(sum(quantity), 0) INTO _rows, _count FROM messages
    WHERE ctid = ANY (_rows) AND (_ids IS NULL OR quantity = 1 AND _ids ? id OR EXISTS (
        SELECT FROM unnest(CASE WHEN _revive THEN groups ELSE groups[1:1] END) AS job
        WHERE is_job(job) AND _ids ? job));
    _lanes := lanes_of(_rows);
    IF _request ->> 'state' = 'dead' THEN
        DELETE FROM job_deaths
        WHERE seq = ANY (ARRAY(SELECT seq FROM messages WHERE ctid = ANY (_rows)));
    END IF;
    IF _revive THEN
        FOR _message IN
            SELECT DISTINCT key FROM messages WHERE ctid = ANY (_rows) AND has_turn IS NOT NULL
        LOOP
            -- The state is compared as text, which leaves only the key's index to use.
            UPDATE messages SET revived = true
            WHERE pipe = _pipe AND key = _message.key AND has_turn = false
                AND state::text = 'held' AND NOT revived;
        END LOOP;
        UPDATE messages SET
            state = waiting_state(has_turn, NULL), place = waiting_place(has_turn, NULL, rank),
            attempts = 0, strikes = 0, alone = false, revived = true, death = NULL,
            envelope = coalesce(_corrected, envelope)
        WHERE ctid = ANY (_rows);
    ELSE
        FOR _message IN
            SELECT id, dedupe FROM messages WHERE ctid = ANY (_rows) AND dedupe IS NOT NULL
        LOOP
            DELETE FROM seen WHERE scope = _pipe AND key = _message.dedupe AND value = _message.id;
        END LOOP;
        PERFORM remove(_pipe, _rows, false);
    END IF;
    PERFORM line_up(_pipe, _lanes, clock()) WHERE _lanes <> '{}';
    PERFORM announce(ARRAY[_pipe]) WHERE _rows <> '{}';
    RETURN jsonb_build_object('count', _count, 'next', _next);
END $$;
