-- The one way in for Duto's own connections: `call('send', ...)` runs `do_send` and commits.

-- A queue swings between empty and huge faster than statistics follow, and a plan made for an
-- empty table reads all of it. So each statement is left one good plan, whatever they say.
CREATE OR REPLACE FUNCTION dispatch(
    _operation text, _request jsonb, _bodies bytea, OUT reply text, OUT payload bytea
) LANGUAGE plpgsql
SET search_path FROM CURRENT
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET max_parallel_workers_per_gather = 0
SET extra_float_digits = 1 SET lock_timeout = '10s' AS $$
BEGIN
    EXECUTE format('SELECT * FROM %I($1, $2)', 'do_' || _operation)
    INTO reply, payload USING _request, _bodies;
END $$;

-- The commit comes before the answer is sent, so a client that freezes holds no lock. No setting
-- outlives the call, so a pooler may hand the connection on.
CREATE OR REPLACE PROCEDURE call(
    _operation text, _request text, _bodies bytea, OUT reply text, OUT payload bytea
) LANGUAGE plpgsql AS $$
BEGIN
    -- What is read after waiting for a lock must be current.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT * INTO reply, payload FROM {schema}.dispatch(_operation, _request::jsonb, _bodies);
    COMMIT;
END $$;
