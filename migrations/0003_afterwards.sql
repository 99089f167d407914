-- After settlement: the outbox's leases, delivery watches, and retention.
-- Tenant names are printable ASCII, so they all sort between '' and chr(127).
-- `is true` hides a condition from the indexes: a plan made while a table was empty could otherwise
-- take one that narrows only to a tenant or seller.

-- Where the PostgreSQL sink writes unless it is given another table. The ledger never reads or prunes it.
create table published_events (
    id         text collate "C" primary key,
    tenant     text collate "C" not null,
    type       text collate "C" not null,
    subject    text collate "C" not null,
    created_at timestamptz not null,
    event      json not null -- not jsonb, which refuses some strings that a seller may send
);

-- The tenants that have a due event, apart from `skipped`. An acknowledged event stays in the index
-- until the next vacuum, so the scan keeps to the gaps between the skipped tenants, who are the busy ones.
create function tenants_with_events(skipped text[]) returns setof text
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
declare
    previous text := '';
    bound text;
    head record;
begin
    for bound in select name from unnest(skipped || chr(127)) name order by name collate "C" loop
        loop
            select o.tenant, o.due_at into head from outbox o
            where o.due_at is not null and o.tenant > previous and o.tenant < bound
            order by o.tenant, o.due_at limit 1;
            exit when not found;
            previous := head.tenant;
            if head.due_at <= now() then
                return next previous;
            end if;
        end loop;
        previous := bound;
    end loop;
end
$$;

-- Leases a tenant's longest due events, from `since` on: at most `total`, and none after `bytes` are reached.
-- If a crash loses this commit the events are only handed out again, so it need not be synchronous.
create function claim_events(of_tenant text, token uuid, lasting interval, total integer, bytes integer, since timestamptz)
returns table (was_due timestamptz, seq bigint, id text, type text, attempts integer, body bytea)
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    return query
    update outbox o set due_at = now() + lasting, lease = token, attempts = o.attempts + 1
    from (select l.place, l.due_at, sum(l.size) over (rows unbounded preceding) - l.size as before
          from (select d.ctid as place, d.due_at, octet_length(d.body) as size from outbox d
                where d.tenant = of_tenant and d.due_at between coalesce(since, '-infinity') and now()
                order by d.due_at limit total
                for no key update skip locked) l) c
    where o.ctid = c.place and c.before < bytes
    returning c.due_at, o.seq, o.id collate "default", o.type collate "default", o.attempts, o.body;
end
$$;

-- Locks the events that are still under a lease, or those of them in `seqs`, and says where they are.
create function leased_events(of_tenant text, token uuid, seqs bigint[]) returns tid[]
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    perform commit_synchronously();
    return array(select o.ctid from outbox o
                 where o.lease = token and (o.tenant = of_tenant) is true and (seqs is null or o.seq = any (seqs))
                 for update);
end
$$;

-- Deletes the events that are still under a lease, and returns them without their bodies.
create function ack_events(of_tenant text, token uuid, seqs bigint[])
returns table (seq bigint, id text, type text, subject text, created_at timestamptz)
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
    places tid[] := leased_events(of_tenant, token, seqs);
begin
    return query
    delete from outbox o where o.ctid = any (places)
    returning o.seq, o.id collate "default", o.type collate "default", o.subject collate "default", o.created_at;
end
$$;

-- Acknowledges events and inserts them into a table. A table that is locked must not keep the pool's connections waiting.
create function move_events(of_tenant text, token uuid, seqs bigint[], bodies bytea[], target text) returns void
language plpgsql
set search_path from current
set lock_timeout = '1s'
set jit = off
as $$
begin
    execute format($sql$
        insert into %s (id, tenant, type, subject, created_at, event)
        select a.id, $1, a.type, a.subject, a.created_at, convert_from(e.body, 'UTF8')::json
        from ack_events($1, $2, $3) a join unnest($3, $4) e (seq, body) using (seq)$sql$, target::regclass)
    using of_tenant, token, seqs, bodies;
end
$$;

-- Extends a lease, or with no `lasting` gives its events back as if they had not been claimed.
create function hold_events(of_tenant text, token uuid, seqs bigint[], lasting interval) returns bigint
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
    places tid[] := leased_events(of_tenant, token, seqs);
begin
    if lasting is null then
        update outbox set due_at = now(), lease = null, attempts = attempts - 1 where ctid = any (places);
    else
        update outbox set due_at = now() + lasting where ctid = any (places);
    end if;
    return cardinality(places);
end
$$;

-- Puts refused events back for a second, doubling to five minutes, or makes dead letters of them. Returns the ids of those.
create function refuse_events(of_tenant text, token uuid, seqs bigint[], errors text[], max_attempts integer)
returns setof text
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
    places tid[] := leased_events(of_tenant, token, seqs);
begin
    return query
    with refused as (
        update outbox o
        set lease = null, last_error = errors[array_position(seqs, o.seq)],
            due_at = case when o.attempts < max_attempts then
                now() + make_interval(secs => least(2 ^ least(o.attempts - 1, 16), 300) * (0.9 + random() / 10)) end
        where o.ctid = any (places)
        returning o.id, o.due_at)
    select r.id collate "default" from refused r where r.due_at is null;
end
$$;

-- A page of the outbox in the order of `seq`. Null `tenants` means all.
create function list_events(tenants text[], dead_only boolean, after_seq bigint, total integer)
returns table (
    seq bigint, id text, tenant text, type text, subject text, attempts integer,
    due_at timestamptz, created_at timestamptz, last_error text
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
    if tenants is null then
        with recursive names as (
            select min(o.tenant) as name from outbox o
            union all
            select (select min(o.tenant) from outbox o where o.tenant > n.name) from names n where n.name is not null)
        select array_agg(name) into tenants from names;
    end if;
    return query
    select e.seq, e.id collate "default", e.tenant collate "default", e.type collate "default",
           e.subject collate "default", e.attempts, e.due_at, e.created_at, e.last_error
    from (select distinct unnest(tenants) as name) t, lateral (
        (select o.* from outbox o where dead_only and o.tenant = t.name and o.seq > after_seq and o.due_at is null
         order by o.seq limit total)
        union all
        (select o.* from outbox o where not dead_only and o.tenant = t.name and o.seq > after_seq
         order by o.seq limit total)) e
    order by e.seq limit total;
end
$$;

-- The sellers that have a due watch, the longest waiting first.
create function sellers_with_watches() returns table (tenant text, seller text)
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
    return query
    with recursive queues as (
        (select w.tenant, w.seller, w.due_at from watches w where w.due_at is not null
         order by w.tenant, w.seller, w.due_at limit 1)
        union all
        select n.* from queues q, lateral (
            select w.tenant, w.seller, w.due_at from watches w
            where w.due_at is not null and (w.tenant, w.seller) > (q.tenant, q.seller)
            order by w.tenant, w.seller, w.due_at limit 1) n)
    select q.tenant collate "default", q.seller collate "default" from queues q
    where q.due_at <= now() order by q.due_at;
end
$$;

-- A seller's longest due watches, each with its operation's binding. It claims nothing.
create function due_watches(of_tenant text, of_seller text, total integer)
returns table (media_buy_id text, version integer, binding text)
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
    return query
    select w.media_buy_id collate "default", w.version, (select o.binding from operations o where o.key = w.operation)
    from watches w
    where (w.tenant, w.seller) = (of_tenant, of_seller) and w.due_at <= now()
    order by w.due_at limit total;
end
$$;

-- Leases the watches that are still at these versions. The new version fences whoever held them before.
create function claim_watches(of_tenant text, of_seller text, ids text[], versions integer[], lasting interval)
returns table (
    media_buy_id text, version integer, operation uuid, operation_id text, created_at timestamptz,
    checked_at timestamptz, status text, document text
)
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    return query
    update watches w set due_at = now() + lasting, version = w.version + 1
    from (select l.place from unnest(ids, versions) u (id, version), lateral (
              select d.ctid as place from watches d
              where d.media_buy_id = u.id
                and ((d.tenant, d.seller, d.version) = (of_tenant, of_seller, u.version) and d.due_at <= now()) is true
              for no key update skip locked) l) c
    where w.ctid = c.place
    returning w.media_buy_id collate "default", w.version, w.operation,
              (select o.id collate "default" from operations o where o.key = w.operation),
              w.created_at, w.checked_at, w.status collate "default", w.document;
end
$$;

-- Stores the watches that are still at these versions, each with its event if it has one. Returns how many events
-- that was. A round's conclusion raises the version, so that a late renewal of its lease finds nothing.
create function record_watches(
    of_tenant text, of_seller text, ids text[], versions integer[], due_ats timestamptz[], checked_ats timestamptz[],
    statuses text[], documents text[], event_type text, event_ids text[], event_bodies bytea[], concludes boolean
) returns bigint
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
    events bigint;
begin
    perform commit_synchronously();
    with recorded as (
        update watches w
        set due_at = u.due_at, checked_at = u.checked_at, status = u.status, document = u.document,
            version = w.version + concludes::integer
        from unnest(ids, versions, due_ats, checked_ats, statuses, documents, event_ids, event_bodies)
             u (id, version, due_at, checked_at, status, document, event_id, event_body), lateral (
                 select d.ctid as place from watches d
                 where d.media_buy_id = u.id and ((d.tenant, d.seller) = (of_tenant, of_seller)) is true
                 offset 0) l
        where w.ctid = l.place and w.version = u.version
        returning u.id, u.event_id, u.event_body)
    insert into outbox (created_at, due_at, tenant, id, type, subject, body)
    select now(), now(), of_tenant, r.event_id, event_type, r.id, r.event_body
    from recorded r where r.event_id is not null;
    get diagnostics events = row_count;
    return events;
end
$$;

-- A page of watches, newest purchase first. It skips from one tenant, seller and status to the next.
create function list_watches(tenants text[], of_seller text, of_status text, before uuid, total integer)
returns setof watches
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
    return query
    with recursive facets as (
        select r.last, f.*
        from (select distinct * from unnest(coalesce(tenants, '{""}'), coalesce(tenants, array[chr(127)]))) r (first, last),
        lateral (select w.tenant, w.seller, coalesce(w.status, '') as status from watches w
                 where w.tenant between r.first and r.last order by 1, 2, 3 limit 1) f
        union all
        select f.last, n.* from facets f, lateral (
            select w.tenant, w.seller, coalesce(w.status, '') from watches w
            where (w.tenant, w.seller, coalesce(w.status, '')) > (f.tenant, f.seller, f.status)
            order by 1, 2, 3 limit 1) n
        where n.tenant <= f.last)
    select p.* from facets f, lateral (
        select w.* from watches w
        where (w.tenant, w.seller, coalesce(w.status, '')) = (f.tenant, f.seller, f.status) and w.operation < before
        order by w.operation desc limit total) p
    where f.seller = coalesce(of_seller, f.seller) and f.status = coalesce(of_status, f.status)
    order by p.operation desc limit total;
end
$$;

-- How far each chore has come. A worker locks a chore's row for a step, and the others pass it by.
-- Every chore takes one bounded step, and returns whether another is worth taking now.
create table chores (
    name text primary key,
    at   timestamptz not null default '-infinity',
    key  uuid not null default '00000000-0000-0000-0000-000000000000'
) with (fillfactor = 10);

insert into chores (name) values ('fence_tallies'), ('settlement_tallies'), ('refusals'), ('operations');

create function prune_fences(margin interval, total integer) returns boolean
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
    places tid[] := array(select ctid from fences where expires_at < now() - margin
                          order by expires_at limit total for update skip locked);
begin
    delete from fences where ctid = any (places);
    return cardinality(places) = total;
end
$$;

create function prune_holdbacks(margin interval, total integer) returns boolean
language plpgsql
set search_path from current
as $$
declare
    places tid[] := array(select ctid from holdbacks where until < now() - margin limit total for update skip locked);
begin
    delete from holdbacks where ctid = any (places);
    return cardinality(places) = total;
end
$$;

-- Merges a scope's tallies within cells of time about an eighth of their remaining life wide. A merged
-- tally takes the latest expiry, and the cells are nested, so the overcount never grows past the first cell.
create function compact_fence_tallies(total integer) returns boolean
language plpgsql
set search_path from current
set jit = off
as $$
declare
    taken bigint;
begin
    perform from chores where name = 'fence_tallies' for update skip locked;
    if not found then
        return false;
    end if;
    with cells as (
        select t.ctid as place, t.expires_at, width, floor(date_part('epoch', t.expires_at) / width) as cell, t.scope
        from fence_tallies t,
             power(2, floor(log(greatest(date_part('epoch', t.expires_at - now()) / 4, 1)) / log(2::float8))) width),
    chosen as (
        select * from (select *, count(*) over (partition by scope, width, cell) as company from cells) c
        where company > 1 or expires_at <= now() limit total),
    removed as (
        delete from fence_tallies t using chosen c where t.ctid = c.place returning t.*, c.width, c.cell),
    merged as (
        insert into fence_tallies (scope, is_nonce, expires_at, n)
        select scope, is_nonce, max(expires_at), sum(n) from removed where expires_at > now()
        group by scope, is_nonce, width, cell)
    select count(*) into taken from removed;
    return taken = total;
end
$$;

-- Leaves one tally per hour, tenant, seller and state. The hours before the last are visited once.
create function compact_settlement_tallies(total integer) returns boolean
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
    since timestamptz;
    places tid[];
    seen bigint;
    reached timestamptz;
begin
    select at into since from chores where name = 'settlement_tallies' for update skip locked;
    if not found then
        return false;
    end if;
    select array_agg(place) filter (where company > 1), count(*), least(max(hour), now() - interval '2 hours')
    into places, seen, reached
    from (select place, hour, count(*) over (partition by hour, tenant, seller, state) as company
          from (select ctid as place, * from settlement_tallies where hour >= since order by hour limit total) t) c;
    with removed as (delete from settlement_tallies where ctid = any (places) returning *)
    insert into settlement_tallies (hour, n, tenant, seller, state)
    select hour, sum(n), tenant, seller, state from removed group by hour, tenant, seller, state;
    reached := date_trunc('hour', reached, 'UTC');
    update chores set at = reached where name = 'settlement_tallies' and at < reached;
    return seen = total and (places is not null or reached > since);
end
$$;

-- Goes round the refusal counts a page at a time, and drops those of routes that are closed and have been quiet as long.
create function prune_refusals(horizon interval, total integer) returns boolean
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
    previous uuid;
    keys uuid[];
    reached uuid;
begin
    select key into previous from chores where name = 'refusals' for update skip locked;
    if not found then
        return false;
    end if;
    keys := array(select key from refusals where key > previous order by key limit total);
    reached := coalesce(keys[total], '00000000-0000-0000-0000-000000000000');
    update chores set key = reached where name = 'refusals' and key <> reached;
    delete from refusals where ctid = any (array(
        select r.ctid from refusals r
        where r.key = any (keys) and r.last_at < now() - horizon
          and (select s.settled_at from states s where s.key = r.key) < now() - horizon
        for update skip locked));
    return found and cardinality(keys) = total;
end
$$;

-- Operations that changed after pruning had passed them: late evidence, or a dispute that was closed.
create table revisits (
    key        uuid primary key,
    changed_at timestamptz not null
);

create index revisits_by_age on revisits (changed_at);

create function revisit() returns trigger
language plpgsql
set search_path from current
as $$
begin
    insert into revisits (key, changed_at)
    select new.key, now() from chores c where c.name = 'operations' and (new.settled_at, new.key) <= (c.at, c.key)
    on conflict (key) do update set changed_at = excluded.changed_at;
    return null;
end
$$;

create trigger revisit after update on states for each row
when (old.settled_at is not null and new.version <> old.version) execute function revisit();

-- Drops the payloads of operations settled more than `age` ago, in the order of settlement, and of those due a revisit.
create function prune_operations(age interval, total integer) returns boolean
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
set lock_timeout = '500ms'
as $$
declare
    mark chores;
    keys uuid[];
    times timestamptz[];
    again uuid[];
    is_full boolean;
begin
    select * into mark from chores where name = 'operations' for update skip locked;
    if not found then
        return false;
    end if;
    with recursive facets as (
        (select s.tenant, s.seller, s.tool, s.state from states s where s.settled_at is not null
         order by 1, 2, 3, 4, s.settled_at limit 1)
        union all
        select n.* from facets f, lateral (
            select s.tenant, s.seller, s.tool, s.state from states s
            where s.settled_at is not null and (s.tenant, s.seller, s.tool, s.state) > (f.tenant, f.seller, f.tool, f.state)
            order by 1, 2, 3, 4, s.settled_at limit 1) n)
    select coalesce(array_agg(key), '{}'), array_agg(settled_at) into keys, times
    from (select p.* from facets f, lateral (
              select s.settled_at, s.key from states s
              where (s.tenant, s.seller, s.tool, s.state) = (f.tenant, f.seller, f.tool, f.state)
                and (s.settled_at, s.key) > (mark.at, mark.key) and s.settled_at < now() - age
              order by 1, 2 limit total) p
          order by 1, 2 limit total) page;
    again := array(select key from revisits where changed_at < now() - age order by changed_at limit total);
    is_full := total in (cardinality(keys), cardinality(again));

    -- A concurrent decision either commits before these locks and is seen, or after and finds the mark moved.
    perform from states where key = any (keys || again) order by key for no key update;
    update chores set at = times[cardinality(keys)], key = keys[cardinality(keys)]
    where name = 'operations' and cardinality(keys) > 0;
    with taken as (delete from revisits where key = any (again) and changed_at < now() - age returning key)
    select keys || array_agg(key) into keys from taken;

    -- One that is disputed or still has an errand must change again, and that brings it back here.
    keys := array(select key from states where key = any (keys) and not disputed and due_at is null);
    update states set result = null, latest = null, continuation = null
    where key = any (keys) and num_nonnulls(result, latest, continuation) > 0;
    update operations set request = null where key = any (keys) and request is not null;
    update history set evidence = null where key = any (keys) and evidence is not null;
    return is_full;
end
$$;
