-- An operation has a row in `operations` for good, and one in either `open_operations` or `settlements`.
-- The notes at the top of 0001_tables.sql and 0002_operations.sql apply here too.
--
-- A queue is nearly empty most of the time, and a plan made then would join it by walking its whole index, for as
-- long as a burst lasts. So a function looks rows up in a subquery of their own, with `offset 0` or `limit 1`.
-- Where an update or delete must join, it writes `= any (array[…])`, which an index serves but no walk can.

-- Format 1's rows are set aside. `migrate` converts them in batches, and then drops these two tables.
drop function write, read, claim_due, list, search, overview, facets;
drop function prune_fences, prune_holdbacks, compact_fence_tallies, prune_refusals, prune_operations;
drop type decision, new_operation, permit, fence, entry, settlement, side_effect;
drop index operations_by_id, operations_by_natural_key, operations_by_request_key, operations_by_purchase_order,
    operations_contested, states_due, states_by_facet, states_settled, states_disputed;
alter table operations rename to format_1_operations;
alter table states rename to format_1_states;
alter index operations_pkey rename to format_1_operations_pkey;

alter table fences rename to replay_keys;
alter index fences_pkey rename to replay_keys_pkey;
alter index fences_by_expiry rename to replay_keys_by_expiry;
alter table fence_tallies rename to replay_key_tallies;
update chores set name = 'replay_key_tallies' where name = 'fence_tallies';
alter table holdbacks rename to backoffs;
alter index holdbacks_pkey rename to backoffs_pkey;

-- What was staged. Written once, so its indexes cost nothing when the operation moves.
create table operations (
    key                uuid primary key,
    created_at         timestamptz not null,
    tenant             text collate "C" not null,
    id                 text collate "C" not null,
    principal          text collate "C" not null,
    seller             text collate "C" not null,
    tool               text collate "C" not null,
    account            text collate "C" not null, -- the request's account id, or '' if it has none
    natural_key        text collate "C" not null,
    purchase_order_ref text collate "C",
    folded_key         text collate "C" not null, -- the natural key as it is compared
    key_place          integer,        -- counts the purchases under that key. No two share one, so neither misses the other
    request_key_digest uuid,           -- null if no caller has seen the idempotency key, so none can reuse it
    binding            text not null,  -- JSON: what else staging fixed. See `whole_binding`
    secrets            bytea not null, -- sealed: the idempotency key and the seed of its other secrets
    request            bytea,          -- sealed: the frozen request; null once pruned
    request_secrets    bytea           -- sealed: the secrets in the request, such as bank details; null once pruned
) with (toast_tuple_target = 8160);

create unique index operations_by_id on operations (id, tenant);
create unique index operations_by_natural_key on operations (folded_key, tenant, seller, key_place);
create unique index operations_by_request_key on operations (request_key_digest) where request_key_digest is not null;
create index operations_by_purchase_order on operations (purchase_order_ref, key) where purchase_order_ref is not null;

-- What one commit added to a history. An operation's first few ride on its own row, if they are small.
-- The others are rows of the table `history`. Here `entries` is the same JSON, compressed.
create type history_part as (version integer, settles boolean, at timestamptz, entries bytea, evidence bytea);

-- Where each unsettled operation stands. Every change compares and raises the version.
--
-- Most operations settle within moments. While one is young, its state and due time are in no index, so
-- its moves are heap-only updates. `claim_operations` ends its youth, and from then on both are indexed.
-- A reason to wait ends it too, so that a wake-up never finds the row locked for that. A stop is never young.
create table open_operations (
    key          uuid primary key,
    due_at       timestamptz, -- when a worker should look; a claim moves it on without a new version
    young_until  timestamptz,
    queued_at    timestamptz
        generated always as (case when young_until is null or due_at < young_until then due_at end) stored,
    version      integer not null,
    disputed     boolean not null,
    is_stop      boolean not null default false,
    is_waiting_for_thaw boolean not null default false,
    tenant       text collate "C" not null,
    principal    text collate "C" not null,
    seller       text collate "C" not null,
    tool         text collate "C" not null,
    account      text collate "C" not null,
    state        text collate "C" not null,
    reason       text collate "C", -- why it waits, where there is more to say than its state
    listed_as    text collate "C" generated always as (case when young_until is null then state end) stored,
    media_buy_id text collate "C",
    document     text not null, -- JSON: the state machine's value
    continuation bytea,         -- sealed: the A2A Task and any resume input
    history      history_part[]
) with (
    toast_tuple_target = 8160,
    fillfactor = 50, -- room for a row's next versions on its own page
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 10000
);

create index open_operations_young on open_operations (young_until) where young_until is not null;
create index open_operations_due on open_operations (tenant, seller, queued_at) where queued_at is not null;
-- The expression keeps the search for due stops from walking the index above.
create index open_operations_stops on open_operations (coalesce(queued_at, 'infinity')) where is_stop;
create index open_operations_by_facet on open_operations (tenant, seller, listed_as, tool, principal, account, key)
    where listed_as is not null;
create index open_operations_by_media_buy on open_operations (media_buy_id) where media_buy_id is not null;
create index open_operations_disputed on open_operations (tenant, key) where disputed;

-- A facet is one combination of the values that lists filter on. Its number stands for them in the
-- indexes of `settlements`. Two commits may add the same facet twice, which is harmless and spares them a wait.
create table facets (
    id        integer generated always as identity,
    tenant    text collate "C" not null,
    principal text collate "C" not null,
    seller    text collate "C" not null,
    tool      text collate "C" not null,
    account   text collate "C" not null,
    state     text collate "C" not null
);

create index facets_by_value on facets (tenant, seller, account, principal, tool, state) include (id);

create function add_facet(of_tenant text, of_principal text, of_seller text, of_tool text, of_account text, of_state text)
returns integer
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
declare
    facet integer;
begin
    select f.id into facet from facets f
    where (f.tenant, f.seller, f.account, f.principal, f.tool, f.state)
        = (of_tenant, of_seller, of_account, of_principal, of_tool, of_state);
    if not found then
        insert into facets (tenant, principal, seller, tool, account, state)
        values (of_tenant, of_principal, of_seller, of_tool, of_account, of_state) returning id into facet;
    end if;
    return facet;
end
$$;

-- How each settled operation ended. Only late evidence, a dispute or pruning changes a row.
create table settlements (
    key          uuid primary key,
    settled_at   timestamptz not null,
    due_at       timestamptz, -- when a worker should ask the seller about late evidence
    version      integer not null,
    facet        integer not null,
    disputed     boolean not null,
    tenant       text collate "C" not null,
    seller       text collate "C" not null,
    tool         text collate "C" not null,
    state        text collate "C" not null,
    media_buy_id text collate "C",
    document     text not null,
    continuation bytea,
    result       bytea, -- sealed: the winner's payload
    latest       bytea, -- sealed: later content for the same commitment
    history      history_part[]
) with (toast_tuple_target = 8160, autovacuum_vacuum_insert_scale_factor = 0.02);

-- The condition keeps a lookup by key alone from walking these, as it would before the table has statistics.
create index settlements_by_staging on settlements (facet, key) where facet is not null;
create index settlements_by_time on settlements (facet, settled_at, key) where facet is not null;
create index settlements_by_media_buy on settlements (media_buy_id) where media_buy_id is not null;
create index settlements_due on settlements (due_at) where due_at is not null;
create index settlements_disputed on settlements (tenant, key) where disputed;

-- Where every operation stands, for reading.
create view states as
select key, version, tenant, seller, tool, state, due_at, null::timestamptz as settled_at, disputed, media_buy_id,
       document, continuation, null::bytea as result, null::bytea as latest, history
from open_operations
union all
select key, version, tenant, seller, tool, state, due_at, settled_at, disputed, media_buy_id,
       document, continuation, result, latest, history
from settlements;

-- A binding as one JSON object: the members that have columns, and then the rest.
create function whole_binding(o operations) returns text
language sql stable
return left(json_build_object('tenant', o.tenant, 'id', o.id, 'principal', o.principal, 'seller', o.seller,
                              'tool', o.tool, 'natural_key', o.natural_key,
                              'purchase_order_ref', o.purchase_order_ref)::text, -1)
       || ',' || substr(o.binding, 2);

create function binding_of(operation uuid) returns text
language plpgsql stable
set search_path from current
set enable_seqscan = off
as $$
begin
    return (select whole_binding(o) from operations o where o.key = operation);
end
$$;

-- Reads the operations that exist among a batch, each asked for by its key or else by its tenant and id.
-- One that is still at its known version is left out. So are payloads that together pass `max_bytes`, and
-- `withheld` gives their size.
create function read_operations(
    keys uuid[], tenants text[], ids text[], with_requests boolean[], known_versions integer[], max_bytes integer
)
returns table (
    now timestamptz, key uuid, tenant text, id text, with_request boolean, binding text, secrets bytea,
    request_secrets bytea, request bytea, version integer, state text, due_at timestamptz, document text,
    continuation bytea, result bytea, latest bytea, refusals text, withheld integer
)
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    if ids is not null then
        keys := array(select coalesce(w.key, (select n.key from operations n where n.id = w.id and n.tenant = w.tenant))
                      from unnest(keys, tenants, ids) with ordinality w (key, tenant, id, place) order by w.place);
    end if;
    return query
    select clock_timestamp(), o.key, o.tenant collate "default", o.id collate "default", w.with_request,
           o.whole_binding collate "default", o.secrets, o.request_secrets,
           case when w.with_request and p.withheld is null then o.request end,
           s.version, s.state collate "default", s.due_at, s.document, s.continuation,
           case when p.withheld is null then s.result end, case when p.withheld is null then s.latest end,
           case when w.with_request then refusals_of(o.key) end, p.withheld
    from (select unnest(keys) as key, unnest(with_requests) as with_request, unnest(known_versions) as version) w,
    lateral (select * from states s where s.key = w.key and s.version > w.version limit 1) s,
    lateral (select o.*, whole_binding(o) from operations o where o.key = s.key offset 0) o,
    lateral (select case when size > max_bytes then size end as withheld
             from (select coalesce(case when w.with_request then octet_length(o.request) end, 0)
                          + coalesce(octet_length(s.result), 0) + coalesce(octet_length(s.latest), 0) as size) z) p;
end
$$;

-- Claims due operations for `lease`, sharing `total` evenly among sellers. A seller gets at most
-- `share`, less what the worker already has in hand for it, so a slow seller delays no other.
--
-- Unless it `sweeps`, it passes over youths that ended long ago, which are nearly all dead index entries.
-- A row of nulls says that more youths have ended than it could see to, and due work may be behind them.
create function claim_operations(
    lease interval, total integer, share integer, known_states text[], sweeps boolean,
    busy_tenants text[], busy_sellers text[], busy_counts integer[]
)
returns table (key uuid, tenant text, seller text)
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
declare
    horizon timestamptz := case when sweeps then '-infinity' else now() - interval '2 seconds' end;
    places tid[] := array(select o.ctid from open_operations o where o.young_until between horizon and now()
                          order by o.young_until limit 2000 for no key update skip locked);
begin
    update open_operations set young_until = null where ctid = any (places);
    if cardinality(places) = 2000 then
        return next;
    end if;

    -- Stops go first, and whatever their seller's share.
    places := array(select o.ctid from open_operations o
                    where o.is_stop and coalesce(o.queued_at, 'infinity') <= now() and o.state = any (known_states)
                    order by coalesce(o.queued_at, 'infinity') limit total for no key update skip locked);
    if places <> '{}' then
        return query
        update open_operations o set due_at = now() + lease, young_until = null where o.ctid = any (places)
        returning o.key, o.tenant collate "default", o.seller collate "default";
        total := total - cardinality(places);
    end if;

    return query
    with recursive queues as (
        (select o.tenant, o.seller, o.queued_at from open_operations o where o.queued_at is not null
         order by o.tenant, o.seller, o.queued_at limit 1)
        union all
        select n.* from queues q, lateral (
            select o.tenant, o.seller, o.queued_at from open_operations o
            where o.queued_at is not null and (o.tenant, o.seller) > (q.tenant, q.seller)
            order by o.tenant, o.seller, o.queued_at limit 1) n),
    busy as (select * from unnest(busy_tenants, busy_sellers, busy_counts) b (tenant, seller, n)),
    due as (
        select d.key, q.tenant, q.seller, d.queued_at as due_at, false as is_settled
        from queues q left join busy b on (b.tenant, b.seller) = (q.tenant, q.seller),
        lateral (select o.key, o.queued_at from open_operations o
                 where (o.tenant, o.seller) = (q.tenant, q.seller) and o.queued_at <= now()
                   and o.state = any (known_states)
                 order by o.queued_at
                 limit greatest(least(share - coalesce(b.n, 0), total), 0)
                 for no key update skip locked) d
        where q.queued_at <= now()
        union all
        select * from (
            select s.key, s.tenant, s.seller, s.due_at, true from settlements s
            where s.due_at <= now() and s.state = any (known_states)
              and not exists (select from busy b where (b.tenant, b.seller) = (s.tenant, s.seller) and b.n >= share)
            order by s.due_at limit total
            for no key update skip locked) d),
    chosen as (
        select * from (
            select d.key, d.is_settled,
                   row_number() over (partition by d.tenant, d.seller order by d.due_at) + coalesce(b.n, 0) as place
            from due d left join busy b on (b.tenant, b.seller) = (d.tenant, d.seller)) d
        where d.place <= share order by d.place limit total),
    unsettled as (
        update open_operations o set due_at = now() + lease, young_until = null
        from chosen c where o.key = any (array[c.key]) and not c.is_settled
        returning o.key, o.tenant, o.seller),
    settled as (
        update settlements s set due_at = now() + lease
        from chosen c where s.key = any (array[c.key]) and c.is_settled
        returning s.key, s.tenant, s.seller)
    select c.key, c.tenant collate "default", c.seller collate "default"
    from (table unsettled union all table settled) c;
end
$$;
