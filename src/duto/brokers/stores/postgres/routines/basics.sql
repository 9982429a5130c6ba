-- Small expressions that the other files share.
--
-- Starting a query costs a small commit more than running it. So in all of these files a plain
-- expression or a loop is preferred to a query, and an IF to a query that would find nothing.

CREATE FUNCTION clock() RETURNS float8 LANGUAGE sql RETURN date_part('epoch', clock_timestamp());

CREATE FUNCTION texts(_list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _texts text[] := '{}';
BEGIN
    FOR _n IN 0 .. jsonb_array_length(_list) - 1 LOOP
        _texts := _texts || (_list ->> _n);
    END LOOP;
    RETURN _texts;
END $$;

CREATE FUNCTION keys_of(_map jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN texts(jsonb_path_query_array(_map, '$.keyvalue().key'));

-- The bytes that a request refers to with a start and a size.
CREATE FUNCTION slice(_bodies bytea, _span jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN substr(_bodies, (_span ->> 0)::integer, (_span ->> 1)::integer);

CREATE FUNCTION due_after(_delay float8, _now float8) RETURNS float8
LANGUAGE sql IMMUTABLE RETURN CASE WHEN _delay > 0 THEN _now + _delay END;

CREATE FUNCTION waiting_state(_has_turn boolean, _due float8) RETURNS state
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN NOT _has_turn THEN 'held'::state WHEN _due IS NULL THEN 'ready' ELSE 'delayed' END;

CREATE FUNCTION waiting_place(_has_turn boolean, _due float8, _rank smallint)
RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN CASE WHEN NOT _has_turn THEN 0 ELSE coalesce(_due, _rank) END;

CREATE FUNCTION cause_of_death(_error text, _traceback text) RETURNS jsonb LANGUAGE sql
RETURN jsonb_build_object('error', _error, 'traceback', _traceback, 'died_at', clock());

-- Tells listeners, at the commit, that these pipes have changed.
CREATE FUNCTION announce(_pipes text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _pipe text;
BEGIN
    FOREACH _pipe IN ARRAY _pipes LOOP
        PERFORM pg_notify(current_schema(), _pipe);
    END LOOP;
END $$;
