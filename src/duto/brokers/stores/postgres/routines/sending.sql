-- Adding messages.

-- Takes the leading messages that fit in `_room`, or all. The outcome is as `screen` gives it.
CREATE FUNCTION add(_request jsonb, _bodies bytea, _room bigint, _modes modes, _now float8)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _additions addition[] := ARRAY(
        SELECT jsonb_populate_recordset(NULL::addition, _request -> 'additions'));
    _taken integer := _request -> 'quantity';
    _firsts jsonb := '{}';
    _pipe text;
BEGIN
    IF _room < _taken OR (_request -> 'has_dedupe')::boolean THEN
        SELECT * INTO _additions, _taken, _firsts FROM screen(_additions, _bodies, _room, _now);
    END IF;
    IF (_request -> 'opens_jobs')::boolean THEN
        _additions := open_jobs(_additions, _now);
    END IF;
    IF (_request -> 'has_replies')::boolean THEN
        _additions := park_replies(_additions, _bodies, _now);
    END IF;
    IF (_request -> 'adds_members')::boolean THEN
        _additions := add_to_groups(_additions, _bodies, _now);
    END IF;
    IF _modes.ordered <> '{}' OR _modes.fair <> '{}' THEN
        _additions := ARRAY(
            SELECT unnest(CASE WHEN keys IS NOT NULL AND pipe = ANY (_modes.ordered)
                    OR sizes IS NOT NULL AND pipe = ANY (_modes.fair)
                THEN ARRAY(SELECT pieces(given, _bodies, NULL)) ELSE ARRAY[given] END)
            FROM unnest(_additions) AS given);
    END IF;
    IF cardinality(_additions) > 0 THEN
        INSERT INTO messages (
            pipe, state, place, rank, due, sent_at, has_turn, id, key, dedupe, groups,
            quantity, sizes, keys, envelope, cost, debounce, lane)
        SELECT
            pipe, waiting_state(turn, due), waiting_place(turn, due, rank), rank, due, _now, turn,
            id, key, dedupe, groups, quantity_of(sizes), sizes, keys, substr(_bodies, start, size),
            cost, debounce, CASE WHEN pipe = ANY (_modes.fair) THEN lane_of(key) END
        FROM unnest(_additions) WITH ORDINALITY, LATERAL (
            SELECT
                due_after(delay, _now) AS due,
                CASE WHEN key IS NOT NULL AND pipe = ANY (_modes.ordered) THEN false END AS turn
        ) AS derived
        ORDER BY ordinality;
        IF (_request -> 'has_debounce')::boolean THEN
            PERFORM keep_latest(pipe, key, _now) FROM (
                SELECT DISTINCT pipe, key FROM unnest(_additions) WHERE debounce IS NOT NULL
            ) AS chains;
        END IF;
        FOREACH _pipe IN ARRAY _modes.ordered LOOP
            PERFORM give_turns(_pipe, ARRAY(SELECT key FROM unnest(_additions) WHERE pipe = _pipe));
        END LOOP;
        FOREACH _pipe IN ARRAY _modes.fair LOOP
            PERFORM line_up(
                _pipe, ARRAY(SELECT lane_of(key) FROM unnest(_additions) WHERE pipe = _pipe), _now);
        END LOOP;
        PERFORM announce(texts(_request -> 'targets'));
    END IF;
    RETURN jsonb_build_object('now', _now, 'taken', _taken, 'firsts', _firsts);
END $$;

-- A send is one parcel of additions, and a forward has one for each hop. Each parcel leaves a
-- receipt, so that a repeat stores nothing. That of a send holds its answer. If only some parcels
-- are repeats, nothing is stored and the answer lists the others, as a bundle may span parcels.
CREATE FUNCTION send(_request jsonb, _bodies bytea, OUT answer text) LANGUAGE plpgsql AS $$
DECLARE
    _modes modes := lock_pipes(texts(_request -> 'targets'), texts(_request -> 'exclusive'));
    _now float8 := clock();
    _room bigint := _request ->> 'capacity';
    _groups text[] := texts(_request -> 'groups');
    _new integer[];
BEGIN
    SELECT array_agg(number) FILTER (WHERE receipt IS NULL), max(receipt) INTO _new, answer
    FROM jsonb_to_recordset(_request -> 'parcels') AS parcel (number integer, scope text, key text),
        recall(scope, key, _now) AS receipt;
    IF _new IS NULL THEN
        RETURN;
    ELSIF cardinality(_new) < jsonb_array_length(_request -> 'parcels') THEN
        answer := to_json(_new);
        RETURN;
    ELSIF _room IS NOT NULL THEN
        _room := greatest(0, _room - load_of(_request -> 'targets' ->> 0));
    END IF;
    answer := add(_request, _bodies, _room, _modes, _now);
    IF _groups <> '{}' THEN
        PERFORM complete(_groups, _modes, _now);
    END IF;
    PERFORM remember(array_agg(CASE WHEN _request ? 'token'
        THEN (_now + {resend_seconds}, scope, key, answer)::seen
        ELSE (_now + {receipt_seconds}, scope, key, '')::seen END), _now)
    FROM jsonb_to_recordset(_request -> 'parcels') AS parcel (number integer, scope text, key text)
    WHERE _room IS NULL OR answer::jsonb -> 'taken' <> '0';
END $$;
