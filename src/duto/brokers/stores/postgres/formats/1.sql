-- The stored format. A released migration never changes: add another.
-- Times are seconds since 1970 on the server's clock.

CREATE TABLE pipes (
    name text COLLATE "C" PRIMARY KEY,
    ordered boolean NOT NULL DEFAULT false,
    rate_spent_until float8 NOT NULL DEFAULT 0,
    processed bigint NOT NULL DEFAULT 0,
    dropped bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 20, vacuum_truncate = false);

-- Each state gives `messages.place` its own meaning.
CREATE TYPE state AS ENUM (
    'arriving',   -- 0; from a caller's transaction, with its key or dedupe key not yet examined
    'ready',      -- its rank
    'delayed',    -- when it is due
    'held',       -- 0
    'in_flight',  -- the lease's number
    'dead'        -- 0
);

-- A plain message has one index entry. Vacuum goes by the count of dead rows and not by their
-- share, since those at the head of a pipe slow claims however long the pipe is.
CREATE TABLE messages (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    place float8 NOT NULL,
    sent_at float8 NOT NULL,
    due float8,
    claimed_in bigint,                          -- the round, in case it is repeated
    state state NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    strikes integer NOT NULL DEFAULT 0,
    rank smallint NOT NULL,                     -- minus the priority
    alone boolean NOT NULL DEFAULT false,
    revived boolean NOT NULL DEFAULT false,     -- its ttl no longer applies
    calls_join boolean NOT NULL DEFAULT false,  -- its id names a group in `parts`
    has_turn boolean,                           -- null unless it is in line for its key
    pipe text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    dedupe text COLLATE "C",
    arriving_as text COLLATE "C",               -- its pipe and dedupe key, while it is arriving
    groups text[],
    death jsonb,
    envelope bytea NOT NULL,
    PRIMARY KEY (pipe, state, place, seq)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false,
    toast.vacuum_truncate = true
);
CREATE INDEX messages_by_key ON messages (pipe, key, has_turn DESC, seq)
    WHERE has_turn IS NOT NULL;
CREATE UNIQUE INDEX messages_arriving ON messages (arriving_as) WHERE arriving_as IS NOT NULL;

-- Each row has the message that waits to call the join.
CREATE TABLE groups (
    number bigint GENERATED ALWAYS AS IDENTITY,
    opened_at float8 NOT NULL,
    pending bigint NOT NULL DEFAULT 0,
    rank smallint NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    pipe text COLLATE "C" NOT NULL,
    trace text NOT NULL,
    key text,
    groups text[],
    envelope bytea NOT NULL
) WITH (
    fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);
CREATE INDEX groups_by_age ON groups (pipe, number);

CREATE TABLE parts (
    number bigint GENERATED ALWAYS AS IDENTITY,
    sent_at float8 NOT NULL,
    group_id text COLLATE "C" NOT NULL,
    path bytea NOT NULL,
    envelope bytea NOT NULL,
    PRIMARY KEY (group_id, number)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

-- Dedupe keys, whose scope is their pipe, and receipts, whose scope has a space in it.
CREATE TABLE seen (
    expires_at float8 NOT NULL,
    scope text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (scope, key)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX seen_by_expiry ON seen (expires_at);

CREATE TABLE leases (
    number bigint GENERATED ALWAYS AS IDENTITY,
    expires_at float8 NOT NULL DEFAULT 0,
    round bigint NOT NULL DEFAULT 0,
    is_runner boolean NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    note bytea
) WITH (fillfactor = 20, vacuum_truncate = false);

CREATE TABLE records (name text COLLATE "C" PRIMARY KEY, value bytea NOT NULL);

CREATE TABLE journals (
    ends_at bigint NOT NULL,  -- the journal's bytes so far, with this entry's
    written_at float8 NOT NULL,
    name text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (name, ends_at)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

-- Compressing would happen while locks are held.
ALTER TABLE messages ALTER envelope SET STORAGE EXTERNAL;
ALTER TABLE groups ALTER envelope SET STORAGE EXTERNAL;
ALTER TABLE parts ALTER envelope SET STORAGE EXTERNAL;
ALTER TABLE journals ALTER data SET STORAGE EXTERNAL;

-- A message on its way in. Its envelope is `size` bytes of the call's bodies, from `start`.
CREATE TYPE addition AS (
    start integer,
    size integer,
    pipe text,
    id text,
    rank smallint,
    delay float8,
    key text,
    dedupe text,
    groups text[],
    opens_trace text,  -- set on a message that opens a group
    part_of text,      -- set, with `path` in hex, on a message that has reached its join
    path text,
    parcel integer
);

-- A function and not a row, so that a caller whose snapshot is older than the store sees it.
DO $$ BEGIN
    EXECUTE format(
        'CREATE FUNCTION store_id() RETURNS text LANGUAGE sql STABLE '
        'RETURN current_database() || %L', ' ' || gen_random_uuid());
END $$;
