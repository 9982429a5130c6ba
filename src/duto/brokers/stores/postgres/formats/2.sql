-- Adds bundles, counts of messages, named values, jobs, and the oldest format that may write.

-- What is made here belongs to the store's owner, whoever upgrades it.
SELECT set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
WHERE oid = 'messages'::regclass;

-- Others queue behind this wait, so it is short. No round can start or renew a lease after it.
SET LOCAL lock_timeout = '2s';
LOCK leases, pipes, messages, records, parts;
DO $$ BEGIN
    IF EXISTS (SELECT FROM leases WHERE is_runner AND expires_at >= date_part('epoch', now())) THEN
        RAISE object_in_use USING MESSAGE = 'a runner of format 1 is live';
    END IF;
END $$;

-- Format 1's calls start in `dispatch`. One that has started, and waits for the tables above, comes
-- to `take_locks` before it moves anything. Its `arrive` still works, as triggers keep the counts.
CREATE OR REPLACE FUNCTION take_locks(_shared text[], _exclusive text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported
    USING MESSAGE = 'a newer Duto has brought this store to format 2. Upgrade Duto to use it';
END $$;
CREATE OR REPLACE FUNCTION dispatch(
    _operation text, _request jsonb, _bodies bytea, OUT reply text, OUT payload bytea
) LANGUAGE sql RETURN (take_locks(NULL, NULL)::text, NULL::bytea);

ALTER TABLE duto_format ADD oldest_writer integer;
GRANT SELECT ON duto_format TO PUBLIC;

ALTER TABLE records
    ADD count bigint NOT NULL DEFAULT 0, ADD version bigint NOT NULL DEFAULT 1,
    ADD expires_at float8;
-- Every hop rewrites its run's report.
ALTER TABLE records SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX records_by_expiry ON records (expires_at) WHERE expires_at IS NOT NULL;

-- A row with `sizes` is a bundle: `envelope` has its messages end to end, and its `id` is empty.
-- Each new row skips enough numbers for a bundle's messages, so no writer waits to get a run.
ALTER TABLE messages
    ADD quantity integer NOT NULL DEFAULT 1, ADD sizes bytea, ADD keys text[],
    ALTER seq SET INCREMENT BY 256;
ALTER TABLE messages ALTER sizes SET STORAGE PLAIN, ALTER keys SET STORAGE EXTERNAL;
ALTER TABLE parts ADD sizes bytea;
ALTER TABLE parts ALTER sizes SET STORAGE PLAIN;
ALTER TYPE addition
    ADD ATTRIBUTE sizes bytea, ADD ATTRIBUTE keys text[],
    ADD ATTRIBUTE keep float8,      -- set on a message that opens a job
    ADD ATTRIBUTE skipped integer;  -- for a piece: the messages before it in its bundle

-- A job's replies are rows of `parts`. A message's own job is the first of its groups.
CREATE TABLE jobs (
    keep float8 NOT NULL,
    expires_at float8,  -- null until it ends
    pending bigint NOT NULL DEFAULT 1,
    id text COLLATE "C" PRIMARY KEY,
    fault text NOT NULL DEFAULT '',
    progress text NOT NULL DEFAULT ''
) WITH (
    fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);
CREATE INDEX jobs_by_expiry ON jobs (expires_at) WHERE expires_at IS NOT NULL;
-- A row for each dead letter and each job that waits for it.
CREATE TABLE job_deaths (
    seq bigint NOT NULL, job text COLLATE "C" NOT NULL, pipe text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX job_deaths_by_job ON job_deaths (job);
CREATE INDEX job_deaths_by_seq ON job_deaths (seq);

-- A pipe's rows add up to its messages that are not dead. Each change is a new row, so that no
-- commit waits for another, at any isolation level.
CREATE TABLE loads (change bigint NOT NULL, pipe text COLLATE "C" NOT NULL) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false
);
CREATE INDEX loads_by_pipe ON loads (pipe) WITH (deduplicate_items = off);

-- With its owner's rights, so that a caller who sends in a transaction needs none on `loads`.
CREATE FUNCTION count_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_OP = 'UPDATE' THEN
        INSERT INTO loads VALUES (CASE NEW.state WHEN 'dead' THEN -1 ELSE 1 END, NEW.pipe);
    ELSE
        INSERT INTO loads
        SELECT sum(quantity) * CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END, pipe
        FROM changed WHERE state <> 'dead' GROUP BY pipe;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_added AFTER INSERT ON messages REFERENCING NEW TABLE AS changed
    EXECUTE FUNCTION count_change();
CREATE TRIGGER count_removed AFTER DELETE ON messages REFERENCING OLD TABLE AS changed
    EXECUTE FUNCTION count_change();
CREATE TRIGGER count_changed AFTER UPDATE OF death ON messages FOR EACH ROW
    WHEN ((OLD.state = 'dead') <> (NEW.state = 'dead'))
    EXECUTE FUNCTION count_change();
REVOKE EXECUTE ON FUNCTION count_change FROM PUBLIC;

DO $$
DECLARE
    _grant record;
    _pages bigint := pg_relation_size('messages') / current_setting('block_size')::integer + 1;
    _done bigint := 0;
BEGIN
    FOR _grant IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'messages'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON loads, jobs, job_deaths TO %s', _grant.privilege_type, _grant.grantee);
    END LOOP;
    FOR _page IN 0 .. _pages - 1 BY 2000 LOOP
        WITH counted AS (
            SELECT pipe, count(*) AS total, count(*) FILTER (WHERE state <> 'dead') AS load
            FROM messages WHERE ctid >= format('(%s,0)', _page)::tid
                AND ctid < format('(%s,0)', _page + 2000)::tid
            GROUP BY pipe
        ), kept AS (
            INSERT INTO loads SELECT load, pipe FROM counted
        )
        SELECT _done + coalesce(sum(total), 0) INTO _done FROM counted;
        RAISE INFO 'upgraded % of %', _done, _done * _pages / least(_pages, _page + 2000);
    END LOOP;
END $$;
