-- What only the console reads: why operations wait, what lists can be filtered by, and who has logged out.

-- An operation that goes straight through has no reason, so this costs its moves nothing.
create index open_operations_by_reason on open_operations (tenant, reason, seller, key) where reason is not null;

-- How many open operations wait for each reason, by tenant and seller. No count goes past `cap`.
create function waits(tenants text[], cap integer) returns table (tenant text, reason text, seller text, count bigint)
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set enable_sort = off
set jit = off
as $$
begin
    return query
    with recursive skip as (
        select r.last, f.* from tenant_ranges(tenants) r, lateral (
            select o.tenant, o.reason, o.seller from open_operations o
            where o.reason is not null and o.tenant between r.first and r.last order by 1, 2, 3 limit 1) f
        union all
        select f.last, n.* from skip f, lateral (
            select o.tenant, o.reason, o.seller from open_operations o
            where o.reason is not null
              and (o.tenant, o.reason, o.seller, o.key) > (f.tenant, f.reason, f.seller, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
            order by 1, 2, 3 limit 1) n
        where n.tenant <= f.last)
    select f.tenant collate "default", f.reason collate "default", f.seller collate "default",
           (select count(*) from (select from open_operations o
                                  where (o.tenant, o.reason, o.seller) = (f.tenant, f.reason, f.seller)
                                  order by o.key limit cap) l)
    from skip f;
end
$$;

-- The `size` oldest open operations that wait for one reason.
create function waiting(tenants text[], for_reason text, size integer) returns setof listed
language sql stable
set search_path from current
set jit = off
begin atomic
    select o.key, null::timestamptz, octet_length(o.document) from waits(tenants, 0) w, lateral (
        select o.key, o.document from open_operations o where (o.tenant, o.reason, o.seller) = (w.tenant, w.reason, w.seller)
        order by o.key limit size) o
    where w.reason = for_reason order by o.key limit size;
end;

-- The values that these tenants' operations have in each column that lists filter on, as JSON.
create function choices(tenants text[], cap integer) returns text
language plpgsql stable
set search_path from current
set enable_seqscan = off
set jit = off
as $$
declare
    within scope := row(tenants, null, null, null, null, null);
begin
    return (
    with seen as materialized (
        select f.tenant, f.seller, f.tool, f.principal, f.account from settled_facets(within) f
        union all
        select f.tenant, f.seller, f.tool, f.principal, f.account from open_facets(within) f
        union all
        select o.tenant, o.seller, o.tool, o.principal, o.account from open_operations o
        where o.young_until is not null and (tenants is null or o.tenant = any (tenants)))
    select json_build_object(
        'tenants', array(select tenant from seen group by 1 order by 1 limit cap),
        'sellers', array(select seller from seen group by 1 order by 1 limit cap),
        'tools', array(select tool from seen group by 1 order by 1 limit cap),
        'principals', array(select principal from seen group by 1 order by 1 limit cap),
        'accounts', array(select account from seen where account <> '' group by 1 order by 1 limit cap))::text);
end
$$;

-- Sessions that have been logged out, until they would have expired.
create table logouts (
    session    uuid primary key,
    expires_at timestamptz not null
);
