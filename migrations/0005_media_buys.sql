-- Media buys, and the watch on each. The note on `is true` in 0003_outbox.sql applies here too.

drop function sellers_with_watches, due_watches, claim_watches, record_watches, list_watches;

-- Every media buy that the ledger has heard of. It needs nothing that pruning takes from its owner.
create table media_buys (
    owner        uuid not null, -- the operation that bought it
    endpoint     uuid not null, -- the digest of the URL that it was bought at, where alone its id means this buy
    created_at   timestamptz not null,
    due_at       timestamptz,   -- when the watch next asks the seller; null once it is over
    checked_at   timestamptz,
    version      integer not null default 0, -- raised by the watch alone
    media_buy_id text collate "C" not null,
    seller       text collate "C" not null,
    tenant       text collate "C" not null,
    status       text collate "C", -- for lists
    document     text not null,    -- JSON: its terms, status and delivery as of the last check
    -- JSON: what completed writes have said of it since. A write appends without reading, so it never waits for a check.
    changes      text[]
) with (autovacuum_vacuum_scale_factor = 0.05);

insert into media_buys (owner, endpoint, created_at, due_at, checked_at, version, media_buy_id, seller, tenant, status, document)
select w.operation, substring(o.binding from '"endpoint": ?"([0-9a-f-]{36})"')::uuid, w.created_at, w.due_at, w.checked_at,
       w.version, w.media_buy_id, w.seller, w.tenant, w.status,
       jsonb_strip_nulls(coalesce(w.document, '{}')::jsonb - 'currency' || jsonb_build_object(
           'status', w.status, 'budget', jsonb_build_object('currency', w.document::jsonb -> 'currency')))::text
from watches w join format_1_operations o on o.key = w.operation;

drop table watches;

alter table media_buys add primary key (media_buy_id, seller, tenant);
create index media_buys_due on media_buys (tenant, seller, due_at) where due_at is not null;
create index media_buys_by_facet on media_buys (tenant, seller, coalesce(status, ''), owner);

-- What the decision of operation `key` does to one media buy: 'own', 'disown' or 'update'.
create type buy_write as (
    key uuid, kind text, media_buy_id text, seller text, tenant text, endpoint uuid, watch_at timestamptz,
    status text, facts text, is_shared boolean);

-- The part of a commit that concerns media buys. It runs under its caller's settings.
-- Returns the operations that would own a buy that has another owner. Such a buy is left as it is.
create function write_media_buys(buys buy_write[], refused uuid[], started timestamptz) returns uuid[]
language plpgsql
as $$
declare
    inserted bigint;
    buy buy_write;
    taken uuid[] := '{}';
begin
    insert into media_buys (owner, endpoint, created_at, due_at, media_buy_id, seller, tenant, status, document)
    select b.key, b.endpoint, started, b.watch_at, b.media_buy_id, b.seller, b.tenant, b.status, b.facts
    from unnest(buys) b where b.kind = 'own' and b.key <> all (refused)
    on conflict do nothing;
    get diagnostics inserted = row_count;
    if inserted = cardinality(buys) then
        return taken;
    end if;

    foreach buy in array buys loop
        continue when buy.key = any (refused);
        if buy.kind = 'disown' then
            delete from media_buys m
            where m.media_buy_id = buy.media_buy_id
              and ((m.seller, m.tenant, m.owner) = (buy.seller, buy.tenant, buy.key)) is true;
            continue;
        end if;
        -- An owner that names its buy again says more about it, as a change does.
        update media_buys m
        set changes = m.changes || buy.facts, status = coalesce(buy.status, m.status), due_at = least(m.due_at, buy.watch_at)
        where m.media_buy_id = buy.media_buy_id
          and ((m.seller, m.tenant) = (buy.seller, buy.tenant)
               and (buy.kind = 'update' or m.owner = buy.key and m.created_at <> started)) is true;
        if buy.kind = 'own' and exists (
            select from media_buys m
            where m.media_buy_id = buy.media_buy_id
              and ((m.seller, m.tenant) = (buy.seller, buy.tenant) and m.owner <> buy.key) is true) then
            taken := taken || buy.key;
        end if;
    end loop;
    return taken;
end
$$;

-- The same outside any operation's commit.
create function amend_media_buys(buys buy_write[]) returns void
language plpgsql
set search_path from current
set enable_seqscan = off
as $$
begin
    perform commit_synchronously(), write_media_buys(buys, '{}', now());
end
$$;

-- Commits a seller's notice about a buy, with its event, unless its replay key has been used. Says whether it did.
create function record_notice(buys buy_write[], events new_event[], replay_key uuid, scope uuid, expires_at timestamptz)
returns boolean
language plpgsql
set search_path from current
as $$
begin
    insert into replay_keys (id, body, expires_at) values (replay_key, replay_key, record_notice.expires_at)
    on conflict do nothing;
    if not found then
        return false;
    end if;
    insert into replay_key_tallies (scope, is_nonce, expires_at, n) values (record_notice.scope, false, record_notice.expires_at, 1);
    perform add_events(events), amend_media_buys(buys);
    return true;
end
$$;

-- Every tenant's rows for some ids at some sellers.
create function read_media_buys(sellers text[], ids text[]) returns setof media_buys
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    return query select m.* from media_buys m where m.media_buy_id = any (ids) and (m.seller = any (sellers)) is true;
end
$$;

-- A page of media buys, newest purchase first. It skips from one tenant, seller and status to the next.
create function list_media_buys(tenants text[], of_seller text, of_status text, before uuid, before_id text, total integer)
returns setof media_buys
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
        lateral (select m.tenant, m.seller, coalesce(m.status, '') as status from media_buys m
                 where m.tenant between r.first and r.last order by 1, 2, 3 limit 1) f
        union all
        select f.last, n.* from facets f, lateral (
            select m.tenant, m.seller, coalesce(m.status, '') from media_buys m
            where (m.tenant, m.seller, coalesce(m.status, '')) > (f.tenant, f.seller, f.status)
            order by 1, 2, 3 limit 1) n
        where n.tenant <= f.last),
    -- Only the facets with the newest first rows can reach the page. None of it is older than the last of those rows.
    heads as (
        select f.*, p.owner from facets f, lateral (
            select m.owner from media_buys m
            where (m.tenant, m.seller, coalesce(m.status, '')) = (f.tenant, f.seller, f.status)
              and m.owner <= before and (m.owner < before or m.media_buy_id < before_id) is true
            order by m.owner desc limit 1) p
        where f.seller = coalesce(of_seller, f.seller) and f.status = coalesce(of_status, f.status)
        order by p.owner desc limit total)
    select p.* from heads f, lateral (
        select m.* from media_buys m
        where (m.tenant, m.seller, coalesce(m.status, '')) = (f.tenant, f.seller, f.status)
          and m.owner <= before and (m.owner < before or m.media_buy_id < before_id) is true
          and m.owner >= coalesce((select h.owner from heads h order by 1 desc offset total - 1 limit 1),
                                  '00000000-0000-0000-0000-000000000000')
        order by m.owner desc fetch first (total) rows with ties) p
    order by p.owner desc, p.media_buy_id desc limit total;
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
        (select m.tenant, m.seller, m.due_at from media_buys m where m.due_at is not null
         order by m.tenant, m.seller, m.due_at limit 1)
        union all
        select n.* from queues q, lateral (
            select m.tenant, m.seller, m.due_at from media_buys m
            where m.due_at is not null and (m.tenant, m.seller) > (q.tenant, q.seller)
            order by m.tenant, m.seller, m.due_at limit 1) n)
    select q.tenant collate "default", q.seller collate "default" from queues q
    where q.due_at <= now() order by q.due_at;
end
$$;

-- A seller's longest due watches. It claims nothing.
create function due_watches(of_tenant text, of_seller text, total integer) returns setof media_buys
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
    select m.* from media_buys m where (m.tenant, m.seller) = (of_tenant, of_seller) and m.due_at <= now()
    order by m.due_at limit total;
end
$$;

-- Leases the watches that are still at these versions. A claim raises the version, which fences whoever held them
-- before. A renewal leaves it.
create function lease_watches(of_tenant text, of_seller text, ids text[], versions integer[], lasting interval, claims boolean)
returns setof media_buys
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
    update media_buys m set due_at = now() + lasting, version = m.version + claims::integer
    from (select l.place from unnest(ids, versions) u (id, version), lateral (
              select d.ctid as place from media_buys d
              where d.media_buy_id = u.id
                and ((d.tenant, d.seller, d.version) = (of_tenant, of_seller, u.version) and (d.due_at <= now() or not claims)) is true
              for no key update skip locked) l) c
    where m.ctid = c.place
    returning m.*;
end
$$;

-- One watch after a check. `folded` counts the entries of `changes` that its document has taken in.
create type checked_buy as (
    media_buy_id text, owner uuid, version integer, folded integer, due_at timestamptz, checked_at timestamptz,
    status text, document text, account text, currency text, spend_growth numeric);
create type buy_event as (media_buy_id text, id text, type text, body bytea);

-- Stores the watches that are still at these versions, with their events, and returns their ids. One that a write
-- changed during the check is due again at `soon`. The version rises, so that a late renewal finds nothing.
create function record_watches(of_tenant text, of_seller text, soon timestamptz, checked checked_buy[], events buy_event[])
returns text[]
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
    buy checked_buy;
    recorded text[] := '{}';
begin
    perform commit_synchronously();
    foreach buy in array checked loop
        update media_buys m
        set version = m.version + 1, checked_at = buy.checked_at, document = buy.document,
            changes = nullif(m.changes[buy.folded + 1:], '{}'),
            status = case when cardinality(m.changes) > buy.folded then m.status else buy.status end,
            due_at = case when cardinality(m.changes) > buy.folded then least(buy.due_at, soon) else buy.due_at end
        where m.media_buy_id = buy.media_buy_id
          and ((m.seller, m.tenant, m.owner, m.version) = (of_seller, of_tenant, buy.owner, buy.version)) is true;
        if found then
            recorded := recorded || buy.media_buy_id;
            if buy.spend_growth <> 0 then
                perform add_spend(of_tenant, of_seller, buy.account, buy.currency, buy.spend_growth);
            end if;
        end if;
    end loop;

    perform add_events(array(select (of_tenant, null, e.id, e.type, e.media_buy_id, e.body)::new_event
                             from unnest(events) e where e.media_buy_id = any (recorded)));
    return recorded;
end
$$;
