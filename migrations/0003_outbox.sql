-- The outbox's leases.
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
create function move_events(of_tenant text, token uuid, seqs bigint[], bodies bytea[], target text) returns bigint
language plpgsql
set search_path from current
set lock_timeout = '1s'
set jit = off
as $$
declare
    moved bigint;
begin
    execute format($sql$
        insert into %s (id, tenant, type, subject, created_at, event)
        select a.id, $1, a.type, a.subject, a.created_at, convert_from(e.body, 'UTF8')::json
        from ack_events($1, $2, $3) a join unnest($3, $4) e (seq, body) using (seq)$sql$, target::regclass)
    using of_tenant, token, seqs, bodies;
    get diagnostics moved = row_count;
    return moved;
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
