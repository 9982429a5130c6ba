-- Jobs. Whoever changes one holds the lock of its row.

-- Returns the additions that are to be queued: all but the first messages of known jobs.
CREATE FUNCTION open_jobs(_additions addition[], _now float8) RETURNS addition[]
LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := ARRAY(SELECT groups[1] FROM unnest(_additions) WHERE keep IS NOT NULL);
    _opened jsonb;
BEGIN
    PERFORM remove_jobs(array_agg(id) FILTER (WHERE expires_at <= _now))
    FROM jobs WHERE id = ANY (_ids);
    WITH opened AS (
        INSERT INTO jobs (id, keep)
        SELECT groups[1], keep FROM unnest(_additions) WHERE keep IS NOT NULL
        ON CONFLICT DO NOTHING RETURNING id
    )
    SELECT coalesce(jsonb_object_agg(id, true), '{}') INTO _opened FROM opened;
    RETURN ARRAY(
        SELECT given FROM unnest(_additions) AS given WHERE keep IS NULL OR _opened ? groups[1]);
END $$;

-- `_jobs` maps each to its new progress, or to an empty text.
CREATE FUNCTION require_running(_jobs jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _ids text[] := ARRAY(SELECT jsonb_object_keys(_jobs));
    _running text[];
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE expires_at IS NULL), '{}') INTO _running FROM (
        SELECT id, expires_at FROM jobs WHERE id = ANY (_ids) ORDER BY id FOR UPDATE
    ) AS locked;
    IF cardinality(_running) < cardinality(_ids) THEN
        RAISE restrict_violation USING MESSAGE = 'jobs have ended', DETAIL = (
            SELECT jsonb_agg(id) FROM (SELECT unnest(_ids) EXCEPT SELECT unnest(_running)) AS e (id));
    END IF;
    IF _jobs @? '$.* ? (@ != "")' THEN
        UPDATE jobs SET progress = _jobs ->> id WHERE id = ANY (_ids) AND _jobs ->> id <> '';
    END IF;
END $$;

-- Parks replies. Returns the other additions.
CREATE FUNCTION park_replies(_additions addition[], _bodies bytea, _now float8)
RETURNS addition[] LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO parts (group_id, path, sent_at, sizes, envelope)
    SELECT part_of, '', _now, sizes, substr(_bodies, start, size) FROM unnest(_additions)
    WHERE (SELECT expires_at IS NULL FROM jobs WHERE id = part_of);
    RETURN ARRAY(
        SELECT given FROM unnest(_additions) AS given WHERE NOT coalesce(is_job(part_of), false));
END $$;

CREATE FUNCTION is_job(_group text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN _group LIKE '%{job_suffix}';

-- Ends those that then count none. So a commit's additions are counted before its removals.
CREATE FUNCTION count_in_jobs(_groups text[], _changes integer[], _fault text) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _sums jsonb;
    _ids text[];
    _has_news boolean;
BEGIN
    SELECT jsonb_object_agg(id, change), array_agg(id) INTO _sums, _ids FROM (
        SELECT id, sum(change) AS change FROM unnest(_groups, _changes) AS given (id, change)
        WHERE is_job(id) GROUP BY id
    ) AS summed;
    IF _ids IS NULL THEN
        RETURN;
    END IF;
    WITH counted AS (
        UPDATE jobs SET
            pending = pending + (_sums -> id)::bigint,
            expires_at = CASE WHEN pending + (_sums -> id)::bigint = 0 THEN clock() + keep END,
            fault = greatest(fault, _fault)
        WHERE id = ANY (_ids) AND expires_at IS NULL RETURNING pending
    )
    SELECT bool_or(pending = 0 OR _fault <> '') INTO _has_news FROM counted;
    IF _has_news THEN
        PERFORM announce(ARRAY['{job_news}']);
    END IF;
END $$;

-- Fails the jobs that wait for any dead letter among these rows.
CREATE FUNCTION note_deaths(_rows tid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO job_deaths SELECT seq, job, pipe FROM messages, unnest(groups) AS job
    WHERE ctid = ANY (_rows) AND death IS NOT NULL AND is_job(job);
    IF FOUND THEN
        PERFORM announce(ARRAY['{job_news}']);
    END IF;
END $$;

CREATE FUNCTION cancel_jobs(_ids text[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    _running text[] := ARRAY(
        SELECT id FROM jobs WHERE id = ANY (_ids) AND expires_at IS NULL ORDER BY id FOR UPDATE);
BEGIN
    UPDATE jobs SET fault = 'cancelled', pending = 0, expires_at = clock() + keep
    WHERE id = ANY (_running);
    DELETE FROM parts WHERE group_id = ANY (_running);
    PERFORM announce(ARRAY['{job_news}']);
    RETURN cardinality(_running);
END $$;

CREATE FUNCTION remove_jobs(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    DELETE FROM jobs WHERE id = ANY (_ids);
    DELETE FROM parts WHERE group_id = ANY (_ids);
END $$;

CREATE FUNCTION forget_jobs(_ids text[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    _expired text[] := ARRAY(
        SELECT id FROM jobs WHERE expires_at <= (SELECT clock())
        ORDER BY expires_at LIMIT {expired_jobs} FOR UPDATE SKIP LOCKED);
BEGIN
    PERFORM remove_jobs(_ids || _expired);
    RETURN cardinality(_expired);
END $$;

-- The payload has the replies end to end, and each names its job.
CREATE FUNCTION read_jobs(_ids text[], _with_replies boolean, OUT reply json, OUT payload bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now float8 := clock();
    _jobs json;
    _done text[];
    _count bigint := 0;
BEGIN
    SELECT
        json_object_agg(id, json_build_array(pending, expires_at IS NOT NULL, fault, progress, (
            SELECT (
                SELECT json_build_array(pipe, death -> 'error', death -> 'traceback') FROM messages
                WHERE pipe = d.pipe AND state = 'dead' AND place = 0 AND seq = d.seq)
            FROM job_deaths AS d WHERE expires_at IS NULL AND job = jobs.id LIMIT 1))),
        array_agg(id) FILTER (WHERE expires_at IS NOT NULL AND fault = '')
    INTO _jobs, _done FROM jobs WHERE id = ANY (_ids) AND coalesce(expires_at > _now, true);
    IF _with_replies AND _done IS NOT NULL THEN
        SELECT coalesce(sum(quantity_of(sizes)), 0), string_agg(envelope, '') INTO _count, payload
        FROM parts WHERE group_id = ANY (_done);
    END IF;
    reply := json_build_array(coalesce(_jobs, '{}'), _count);
END $$;
