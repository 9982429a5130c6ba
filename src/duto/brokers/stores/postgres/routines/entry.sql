-- The ways in. Every routine's name ends with a digest of this folder, so versions stand side by
-- side. Format 1's own routines serve until the upgrade.

-- The commit comes before the answer is sent, so a client that freezes holds no lock. No setting
-- outlives the call, so a pooler may hand the connection on.
CREATE PROCEDURE call(
    _operation text, _request text, _bodies bytea, OUT reply text, OUT payload bytea
) LANGUAGE plpgsql AS $$
DECLARE
    _parsed jsonb := _request;
BEGIN
    -- What is read after waiting for a lock must be current.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF _parsed -> 'needs_sync' = 'false' THEN
        SET LOCAL synchronous_commit = off;
    ELSIF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SELECT * INTO reply, payload FROM {schema}.dispatch(_operation, _parsed, _bodies);
    COMMIT;
END $$;

-- A queue swings between empty and huge faster than statistics follow, and a plan made for an
-- empty table reads all of it. So each statement is left one good plan, whatever they say.
CREATE FUNCTION dispatch(
    _operation text, _request jsonb, _bodies bytea, OUT reply text, OUT payload bytea
) LANGUAGE plpgsql
SET search_path FROM CURRENT
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET max_parallel_workers_per_gather = 0
SET extra_float_digits = 1 SET lock_timeout = '10s' AS $$
BEGIN
    PERFORM check_format();
    CASE _operation
    WHEN 'exchange' THEN SELECT * INTO reply, payload FROM exchange(_request, _bodies);
    WHEN 'read' THEN SELECT * INTO reply, payload FROM read_page(_request);
    WHEN 'send', 'forward' THEN reply := send(_request, _bodies);
    WHEN 'jobs' THEN
        SELECT * INTO reply, payload
        FROM read_jobs(texts(_request -> 'ids'), (_request -> 'with_replies')::boolean);
    WHEN 'cancel_jobs' THEN reply := cancel_jobs(texts(_request -> 'ids'));
    WHEN 'forget_jobs' THEN reply := forget_jobs(texts(_request -> 'ids'));
    WHEN 'sweep' THEN reply := sweep(_request, NULL);
    WHEN 'correct' THEN reply := sweep(_request, _bodies);
    WHEN 'discard_groups' THEN reply := to_json(discard_oldest(_request ->> 'pipe'));
    WHEN 'admit' THEN reply := to_json(lock_and_admit(texts(_request -> 'pipes')));
    WHEN 'write' THEN PERFORM write_values(_request -> 'writes', _bodies);
    WHEN 'write_records' THEN  -- Meant for format 1, and overtaken by the upgrade.
        PERFORM write_values(jsonb_agg(jsonb_build_object(
            'name', key, 'data', value, 'add', 0, 'delete', value = 'null')), _bodies)
        FROM jsonb_each(_request);
    WHEN 'set_ordered' THEN
        PERFORM set_ordered(_request ->> 'pipe', (_request -> 'ordered')::boolean);
    WHEN 'set_fair' THEN PERFORM set_fair(_request ->> 'pipe', (_request -> 'fair')::boolean);
    WHEN 'depths' THEN
        PERFORM lock_and_admit(texts(_request -> 'pipes'));
        reply := depths(_request -> 'limits');
    WHEN 'create_pipes' THEN
        PERFORM lock_pipes(texts(_request -> 'pipes'), '{}');
        reply := to_json(store_id());
    END CASE;
END $$;

-- An upgrade locks this table, so the answer holds until the commit.
CREATE FUNCTION check_format() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT max(coalesce(oldest_writer, version)) FROM duto_format) > {own_format} THEN
        RAISE feature_not_supported
        USING MESSAGE = 'a newer Duto has upgraded this store. Upgrade Duto to use it';
    END IF;
END $$;

-- Drops all but the five latest versions. A client that finds its own gone installs it again.
DO $$
DECLARE
    _schema oid := quote_ident(current_schema())::regnamespace;
    _stale text := (
        SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = _schema AND split_part(proname, '_', -1) IN (
            SELECT split_part(proname, '_', -1) FROM pg_proc
            WHERE pronamespace = _schema AND starts_with(proname, 'dispatch_')
            ORDER BY oid DESC OFFSET 5));
BEGIN
    IF _stale IS NOT NULL THEN
        EXECUTE 'DROP ROUTINE ' || _stale;
    END IF;
END $$;
