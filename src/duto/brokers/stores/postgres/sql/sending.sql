-- Adding messages.

CREATE OR REPLACE FUNCTION additions(_request jsonb) RETURNS addition[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_populate_recordset(NULL::addition, _request -> 'additions'));
END $$;

-- Takes the leading additions that fit in `_room`, or all. The outcome is as `screen` gives it.
CREATE OR REPLACE FUNCTION add(
    _request jsonb, _additions addition[], _bodies bytea, _room bigint, _ordered text[], _now float8
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _taken integer := cardinality(_additions);
    _firsts jsonb := '{}';
BEGIN
    IF _room IS NOT NULL OR (_request -> 'has_dedupe')::boolean THEN
        SELECT * INTO _additions, _taken, _firsts FROM screen(_additions, _room, _now);
    END IF;
    IF _request -> 'groups' <> '[]' THEN
        _additions := absorb(_additions, _bodies, _now);
    END IF;
    IF cardinality(_additions) > 0 THEN
        INSERT INTO messages
            (pipe, state, place, rank, due, sent_at, has_turn, id, key, dedupe, groups, envelope)
        SELECT
            pipe, waiting_state(turn, due), waiting_place(turn, due, rank), rank, due, _now, turn,
            id, key, dedupe, groups, substr(_bodies, start, size)
        FROM unnest(_additions) WITH ORDINALITY, LATERAL (
            SELECT
                due_after(delay, _now) AS due,
                CASE WHEN key IS NOT NULL AND pipe = ANY (_ordered) THEN false END AS turn
        ) AS derived
        ORDER BY ordinality;
        PERFORM give_turns(name, ARRAY(SELECT key FROM unnest(_additions) WHERE pipe = name))
        FROM unnest(_ordered) AS name;
        PERFORM announce(texts(_request -> 'targets'));
    END IF;
    RETURN jsonb_build_object('now', _now, 'taken', _taken, 'firsts', _firsts);
END $$;

-- Keeps a receipt, so that a repeat after a lost answer gets that answer and stores nothing.
CREATE OR REPLACE FUNCTION do_send(
    _request jsonb, _bodies bytea, OUT reply jsonb, OUT payload bytea
) LANGUAGE plpgsql AS $$
DECLARE
    _pipe text := _request -> 'targets' ->> 0;
    _token text := _request ->> 'token';
    _capacity bigint := _request ->> 'capacity';
    _exclusive text[] := texts(_request -> 'exclusive') || ('send ' || _token);
    _ordered text[];
    _room bigint;
    _now float8;
BEGIN
    PERFORM create_pipes(ARRAY[_pipe]);
    IF _capacity IS NOT NULL THEN
        -- Not the pipe's own lock: runners need not wait while a sender counts.
        _exclusive := _exclusive || ('room in ' || _pipe);
    END IF;
    _ordered := lock_pipes(ARRAY[_pipe], _exclusive);
    _now := clock();
    reply := recall('sent to ' || _pipe, _token, _now);
    IF reply IS NOT NULL THEN
        RETURN;
    END IF;
    IF _capacity IS NOT NULL THEN
        SELECT greatest(0, _capacity - count(*)) INTO _room FROM (
            SELECT FROM messages WHERE pipe = _pipe AND state < 'dead' LIMIT _capacity
        ) AS load;
    END IF;
    reply := add(_request, additions(_request), _bodies, _room, _ordered, _now);
    IF _request -> 'groups' <> '[]' THEN
        PERFORM complete(texts(_request -> 'groups'), _ordered, _now);
    END IF;
    IF reply -> 'taken' <> '0' THEN
        PERFORM remember(
            ARRAY[(_now + resend_seconds(), 'sent to ' || _pipe, _token, reply)::seen], _now);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION do_forward(
    _request jsonb, _bodies bytea, OUT reply jsonb, OUT payload bytea
) LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := texts(_request -> 'targets');
    _ordered text[];
    _now float8;
    _parcels integer[];
    _receipts seen[];
BEGIN
    PERFORM create_pipes(_pipes);
    _ordered := lock_pipes(_pipes, texts(_request -> 'exclusive'));
    _now := clock();
    SELECT array_agg(number), array_agg((_now + receipt_seconds(), scope, key, '')::seen)
    INTO _parcels, _receipts
    FROM jsonb_to_recordset(_request -> 'parcels') AS parcel (number integer, scope text, key text)
    WHERE recall(scope, key, _now) IS NULL;
    PERFORM add(
        _request,
        ARRAY(SELECT a FROM unnest(additions(_request)) AS a WHERE parcel = ANY (_parcels)),
        _bodies, NULL, _ordered, _now);
    PERFORM complete(texts(_request -> 'groups'), _ordered, _now);
    PERFORM remember(_receipts, _now);
END $$;

CREATE OR REPLACE FUNCTION do_create_pipes(
    _request jsonb, _bodies bytea, OUT reply jsonb, OUT payload bytea
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM create_pipes(texts(_request -> 'pipes'));
    reply := to_jsonb(store_id());
END $$;
