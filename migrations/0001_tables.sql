-- Identifiers are compared as bytes, so every indexed text column has the "C" collation.
-- A column described as sealed holds AES-256-GCM ciphertext under a ledger key, bound to its row.
-- There are no foreign keys: one function writes an operation's rows together, and none is ever deleted.

-- What was staged. Written once, so its many indexes cost nothing when the operation moves.
create table operations (
    key                uuid primary key,
    tenant             text collate "C" not null,
    id                 text collate "C" not null,
    seller             text collate "C" not null,
    natural_key        text collate "C" not null,
    -- A purchase holds its natural key by holding a place in that key's chain: the nil uuid for the
    -- first, else the key of the completed purchase that it comes after. Null holds nothing.
    follows            uuid,
    -- Settled without effect but disputed: it blocks its natural key until the dispute is reviewed.
    contested          boolean not null default false,
    request_key_digest uuid not null,
    purchase_order_ref text collate "C",
    created_at         timestamptz not null,
    binding            text not null,  -- JSON: who may move it, and where it goes
    secrets            bytea not null, -- sealed: the idempotency key and the seed of its other secrets
    request            bytea           -- sealed: the frozen request; null once pruned
) with (toast_tuple_target = 8160);

create unique index operations_by_id on operations (id, tenant);
create unique index operations_by_natural_key on operations (natural_key, tenant, seller, follows);
create unique index operations_by_request_key on operations (request_key_digest);
create index operations_by_purchase_order on operations (purchase_order_ref, key) where purchase_order_ref is not null;
create index operations_contested on operations (natural_key, tenant, seller) where contested;

-- Where each operation stands. Every change compares and raises the version.
create table states (
    key          uuid primary key,
    due_at       timestamptz, -- when a worker should look; a claim moves it on without a new version
    settled_at   timestamptz,
    version      integer not null,
    disputed     boolean not null,
    tenant       text collate "C" not null,
    seller       text collate "C" not null,
    tool         text collate "C" not null,
    state        text collate "C" not null,
    media_buy_id text collate "C",
    document     text not null, -- JSON: the state machine's value
    continuation bytea,         -- sealed: the A2A Task and any resume input
    result       bytea,         -- sealed: the winner's payload
    latest       bytea          -- sealed: later content for the same commitment
) with (
    toast_tuple_target = 8160,
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 10000
);

create index states_due on states (tenant, seller, due_at) where due_at is not null;
-- Lists skip from one distinct prefix to the next, so these two serve every mix of their filters.
create index states_by_facet on states (tenant, seller, tool, state, key);
create index states_settled on states (tenant, seller, tool, state, settled_at, key) where settled_at is not null;
create index states_by_media_buy on states (media_buy_id) where media_buy_id is not null;
create index states_disputed on states (tenant, key) where disputed;

-- Who said what, when, in which bytes. Insert-only, until pruning drops the evidence.
create table history (
    key      uuid not null,
    at       timestamptz not null,
    version  integer not null,
    entries  text not null, -- JSON
    evidence bytea,         -- sealed: the seller's exact bytes
    primary key (key, version)
) with (toast_tuple_target = 8160);

-- Events that no consumer has acknowledged. An acknowledgement deletes the row.
create table outbox (
    seq        bigint generated always as identity (cache 64),
    created_at timestamptz not null,
    due_at     timestamptz, -- a lease moves it to the lease's end; null is a dead letter
    lease      uuid,
    attempts   integer not null default 0,
    tenant     text collate "C" not null,
    id         text collate "C" not null,
    type       text collate "C" not null,
    subject    text collate "C" not null,
    last_error text,
    body       bytea not null, -- sealed: the CloudEvent
    primary key (tenant, seq)
) with (
    toast_tuple_target = 8160,
    fillfactor = 50, -- a claim rewrites the row, and on the same page that logs only what changed
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 10000
);

create index outbox_due on outbox (tenant, due_at) where due_at is not null;
create index outbox_dead on outbox (tenant, seq) where due_at is null;
create index outbox_leased on outbox (lease) where lease is not null;

-- Signature nonces and webhook delivery keys, as digests that include their tenant and seller.
create table fences (
    id         uuid primary key,
    body       uuid, -- for a delivery key, the digest of the body that it is bound to
    expires_at timestamptz not null
) with (autovacuum_vacuum_scale_factor = 0.05);

create index fences_by_expiry on fences (expires_at);

-- Tallies are appended, so that no two commits wait on one counter, and a chore adds them up.
create table fence_tallies (
    scope      uuid not null,
    is_nonce   boolean not null,
    expires_at timestamptz not null,
    n          bigint not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

create table settlement_tallies (
    hour   timestamptz not null,
    n      bigint not null,
    tenant text collate "C" not null,
    seller text collate "C" not null,
    state  text collate "C" not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

create index settlement_tallies_by_hour on settlement_tallies (hour);

-- Accounts that a seller has asked us to leave alone, by the digest of tenant, seller and account.
create table holdbacks (
    account uuid primary key,
    until   timestamptz not null
);

-- Refused callbacks: one row per operation and reason, however many arrive.
create table refusals (
    key     uuid not null,
    reason  text collate "C" not null,
    n       bigint not null,
    last_at timestamptz not null,
    primary key (key, reason)
);

-- Every key that has signed a callback, and where it was published.
create table seller_keys (
    tenant        text collate "C" not null,
    seller        text collate "C" not null,
    key_id        text collate "C" not null,
    location      text collate "C" not null,
    moved_from    text,
    first_seen_at timestamptz not null default now(),
    primary key (tenant, seller, key_id, location)
);

-- One delivery watch per media buy. It needs nothing that pruning takes from its operation.
create table watches (
    operation    uuid not null,
    created_at   timestamptz not null,
    due_at       timestamptz, -- null once the buy has ended
    checked_at   timestamptz,
    version      integer not null default 0,
    media_buy_id text collate "C" not null,
    tenant       text collate "C" not null,
    seller       text collate "C" not null,
    status       text collate "C",
    document     text, -- JSON: totals, and the rest of what the seller last showed
    primary key (media_buy_id, tenant, seller)
) with (autovacuum_vacuum_scale_factor = 0.05);

create index watches_due on watches (tenant, seller, due_at) where due_at is not null;
create index watches_by_facet on watches (tenant, seller, coalesce(status, ''), operation);

-- How far each chore has come. A worker locks a chore's row for a step, and the others pass it by.
create table chores (
    name text primary key,
    at   timestamptz not null default '-infinity',
    key  uuid not null default '00000000-0000-0000-0000-000000000000'
) with (fillfactor = 10);

insert into chores (name) values ('fence_tallies'), ('settlement_tallies'), ('refusals'), ('operations');

-- Operations that changed after pruning had passed them: late evidence, or a dispute that was closed.
create table revisits (
    key        uuid primary key,
    changed_at timestamptz not null
);

create index revisits_by_age on revisits (changed_at);
