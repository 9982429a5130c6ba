-- Leases. A round locks its lease's row first, so recovery never meets a commit in progress.

CREATE OR REPLACE FUNCTION enter_lease(_id text, _is_runner boolean, _round bigint) RETURNS leases
LANGUAGE plpgsql AS $$
DECLARE
    _lease leases;
BEGIN
    IF _round = 1 THEN
        INSERT INTO leases (id, is_runner) VALUES (_id, _is_runner) ON CONFLICT DO NOTHING;
    END IF;
    SELECT * INTO _lease FROM leases WHERE id = _id FOR UPDATE;
    RETURN _lease;
END $$;

CREATE OR REPLACE FUNCTION lock_expired(_own leases) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT number FROM leases
        WHERE id <> _own.id AND is_runner <= _own.is_runner AND expires_at < clock()
        FOR UPDATE SKIP LOCKED);
END $$;

CREATE OR REPLACE FUNCTION pipes_held_by(_leases bigint[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT name FROM pipes, unnest(_leases) AS lease WHERE (
            SELECT true FROM messages
            WHERE pipe = name AND state = 'in_flight' AND place = lease LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION close_lease(_number bigint, _has_expired boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _pipes text[] := pipes_held_by(ARRAY[_number]);
    _pipe text;
    _strike integer;
BEGIN
    DELETE FROM leases WHERE number = _number
    RETURNING (is_runner AND _has_expired)::integer INTO _strike;
    FOREACH _pipe IN ARRAY _pipes LOOP
        UPDATE messages SET
            state = waiting_state(has_turn, NULL), place = waiting_place(has_turn, NULL, rank),
            strikes = strikes + _strike
        WHERE pipe = _pipe AND state = 'in_flight' AND place = _number;
    END LOOP;
    PERFORM announce(_pipes);
END $$;
