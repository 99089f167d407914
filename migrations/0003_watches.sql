-- Delivery watches.
-- The note on `is true` in 0003_outbox.sql applies here too.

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
        where n.tenant <= f.last),
    -- Only the facets with the newest first rows can reach the page. None of it is older than the last of those rows.
    heads as (
        select f.*, p.operation from facets f, lateral (
            select w.operation from watches w
            where (w.tenant, w.seller, coalesce(w.status, '')) = (f.tenant, f.seller, f.status) and w.operation < before
            order by w.operation desc limit 1) p
        where f.seller = coalesce(of_seller, f.seller) and f.status = coalesce(of_status, f.status)
        order by p.operation desc limit total)
    select p.* from heads f, lateral (
        select w.* from watches w
        where (w.tenant, w.seller, coalesce(w.status, '')) = (f.tenant, f.seller, f.status) and w.operation < before
          and w.operation >= coalesce((select h.operation from heads h order by 1 desc offset total - 1),
                                      '00000000-0000-0000-0000-000000000000')
        order by w.operation desc limit total) p
    order by p.operation desc limit total;
end
$$;
