-- Lists and the overview. They never scan settled history.

-- The filters that facets answer. A null allows any.
create type scope as (tenants text[], seller text, tool text, state text, principal text, account text);

create function is_within(s scope, seller text, tool text, state text, principal text, account text) returns boolean
language sql immutable
return ((s).seller is null or seller = (s).seller) and ((s).tool is null or tool = (s).tool)
   and ((s).state is null or state = (s).state) and ((s).principal is null or principal = (s).principal)
   and ((s).account is null or account = (s).account);

-- The ranges of names that a scope's tenants fill. Tenant names are printable ASCII.
create function tenant_ranges(tenants text[]) returns table (first text, last text)
language sql immutable
begin atomic
    select distinct * from unnest(coalesce(tenants, '{""}'), coalesce(tenants, array[chr(127)]));
end;

create function settled_facets(within scope) returns setof facets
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
    select f.* from tenant_ranges(within.tenants) r join facets f on f.tenant between r.first and r.last
    where is_within(within, f.seller, f.tool, f.state, f.principal, f.account);
end
$$;

-- The distinct prefixes of open_operations_by_facet, found by skipping from each to the next.
create function open_facets(within scope)
returns table (tenant text, seller text, state text, tool text, principal text, account text)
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
    with recursive skip as (
        select r.last, f.* from tenant_ranges(within.tenants) r, lateral (
            select o.tenant, o.seller, o.listed_as, o.tool, o.principal, o.account from open_operations o
            where o.listed_as is not null and o.tenant between r.first and r.last
            order by 1, 2, 3, 4, 5, 6 limit 1) f
        union all
        select f.last, n.* from skip f, lateral (
            select o.tenant, o.seller, o.listed_as, o.tool, o.principal, o.account from open_operations o
            where o.listed_as is not null
              and (o.tenant, o.seller, o.listed_as, o.tool, o.principal, o.account, o.key)
                > (f.tenant, f.seller, f.listed_as, f.tool, f.principal, f.account, 'ffffffff-ffff-ffff-ffff-ffffffffffff')
            order by 1, 2, 3, 4, 5, 6 limit 1) n
        where n.tenant <= f.last)
    select f.tenant collate "default", f.seller collate "default", f.listed_as collate "default",
           f.tool collate "default", f.principal collate "default", f.account collate "default"
    from skip f where is_within(within, f.seller, f.tool, f.listed_as, f.principal, f.account);
end
$$;

-- The open operations that are not indexed by facet yet.
create function young_operations(within scope)
returns table (key uuid, tenant text, seller text, tool text, state text, due_at timestamptz)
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
    select o.key, o.tenant collate "default", o.seller collate "default", o.tool collate "default",
           o.state collate "default", o.due_at
    from open_operations o
    where o.young_until is not null and (within.tenants is null or o.tenant = any (within.tenants))
      and is_within(within, o.seller, o.tool, o.state, o.principal, o.account);
end
$$;

-- The open operations below a key: the `size` newest of each facet, and every young one.
-- `tools` and `states` narrow the scope to several of each, in one walk over the facets.
create function open_keys(within scope, below uuid, size integer, tools text[] default null, states text[] default null)
returns setof uuid
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
set enable_sort = off
as $$
begin
    -- The account is bounded from both sides, and sorted by, so that no other index can seem to give this order.
    return query
    select o.key from open_facets(within) f, lateral (
        select o.key from open_operations o
        where (o.tenant, o.seller, o.listed_as, o.tool, o.principal) = (f.tenant, f.seller, f.state, f.tool, f.principal)
          and o.account >= f.account and (o.account, o.key) < (f.account, below)
        order by o.account desc, o.key desc limit size) o
    where (f.tool = any (tools) and f.state = any (states)) is not false
    union all
    select y.key from young_operations(within) y
    where y.key < below and (y.tool = any (tools) and y.state = any (states)) is not false;
end
$$;

-- The `size` newest settled operations: by settlement if there is a range of it, else by staging.
-- Only the facets with the newest first rows can reach the page, and each leaves a place to every one ahead of it.
create function settled_keys(within scope, settled_from timestamptz, below_time timestamptz, below uuid, size integer)
returns setof uuid
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
set enable_sort = off
set enable_incremental_sort = off
as $$
begin
    if settled_from is null then
        return query
        select s.key
        from (select f.id, row_number() over (order by s.key desc) - 1 as ahead
              from settled_facets(within) f, lateral (
                  select s.key from settlements s where s.facet >= f.id and (s.facet, s.key) < (f.id, below)
                  order by s.facet desc, s.key desc limit 1) s
              order by s.key desc limit size) f,
        lateral (select s.key from settlements s where s.facet >= f.id and (s.facet, s.key) < (f.id, below)
                 order by s.facet desc, s.key desc limit size - f.ahead) s
        order by s.key desc limit size;
    else
        return query
        select s.key
        from (select f.id, row_number() over (order by s.settled_at desc, s.key desc) - 1 as ahead
              from settled_facets(within) f, lateral (
                  select s.settled_at, s.key from settlements s
                  where s.facet >= f.id and (s.facet, s.settled_at, s.key) < (f.id, below_time, below)
                  order by s.facet desc, s.settled_at desc, s.key desc limit 1) s
              where s.settled_at >= settled_from order by s.settled_at desc, s.key desc limit size) f,
        lateral (select s.settled_at, s.key from settlements s
                 where s.facet >= f.id and (s.facet, s.settled_at, s.key) < (f.id, below_time, below)
                 order by s.facet desc, s.settled_at desc, s.key desc limit size - f.ahead) s
        where s.settled_at >= settled_from order by s.settled_at desc, s.key desc limit size;
    end if;
end
$$;

-- An operation on a page, with about how many bytes it takes to load.
create type listed as (key uuid, settled_at timestamptz, bytes integer);

create function stored_bytes(document text, result bytea, latest bytea) returns integer
language sql immutable
return octet_length(document) + coalesce(octet_length(result), 0) + coalesce(octet_length(latest), 0);

-- One page, newest first: by settlement if there is a range of it, else by staging. The page starts
-- below `below_key`, or with a range, below (`below_time`, `below_key`).
--
-- The narrowest index at hand gives candidates, and every filter is then checked on their rows.
create function list(
    within scope, only_natural_key text, only_media_buy text, only_purchase_order text, only_disputed boolean,
    settled_from timestamptz, below_time timestamptz, below_key uuid, size integer
)
returns setof listed
language plpgsql stable
set search_path from current
set enable_seqscan = off
set enable_bitmapscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_incremental_sort = off
set max_parallel_workers_per_gather = 0
set jit = off
as $$
declare
    ranged boolean := settled_from is not null;
    -- It is planned with its values, so the conditions on null arguments fold away.
    page_of text := '
        select array(
            select row(c.key, s.settled_at, s.bytes)::listed
            from (select * from (%s) c (key) where $6 is not null or c.key < $8 order by 1 desc offset 0) c,
            lateral (select * from operations o where o.key = c.key
                       and (($1).tenants is null or o.tenant = any (($1).tenants))
                       and ($2 is null or o.folded_key = $2) and ($4 is null or o.purchase_order_ref = $4) offset 0) o,
            lateral (select s.state, s.settled_at, s.disputed, s.media_buy_id,
                            stored_bytes(s.document, s.result, s.latest) as bytes
                     from states s where s.key = o.key limit 1) s
            where is_within($1, o.seller, o.tool, s.state, o.principal, o.account)
              and ($3 is null or s.media_buy_id = $3) and ($5 is null or s.disputed = $5)
              and ($6 is null or s.settled_at >= $6 and (s.settled_at, c.key) < ($7, $8))
            order by ' || case when ranged then 's.settled_at desc, ' else '' end || 'c.key desc limit $9)';
    sources text[];
    source text;
    -- How many to take from the facets. Some of them may be disputes that the page leaves out.
    enough integer := size;
    keys uuid[];
    page listed[];
begin
    if only_media_buy is not null then
        sources := array['select key from states where media_buy_id = $3'];
    elsif only_disputed then
        sources := array['select key from states where disputed'];
    elsif only_natural_key is not null then
        sources := array['select key from operations where folded_key = $2'];
    elsif only_purchase_order is not null then
        -- A blanket order is walked until the page is full, which is long if few of its operations pass the
        -- other filters. So if few operations at all pass those, they are the ones to walk.
        if exists (select from operations o where o.purchase_order_ref = only_purchase_order offset 2000) then
            keys := array(
                select s.key from settled_facets(within) f,
                lateral (select s.key from settlements s where s.facet = f.id offset 0) s
                union all
                select open_keys(within, 'ffffffff-ffff-ffff-ffff-ffffffffffff', 5000) where not ranged
                limit 5000);
        end if;
        sources := array[case when cardinality(keys) < 5000 then 'select unnest($10)'
                              else 'select key from operations where purchase_order_ref = $4' end];
    else
        if not only_disputed then
            enough := size + (select count(*) from states s where s.disputed);
        end if;
        sources := array['select settled_keys($1, $6, $7, $8, $11) union all select open_keys($1, $8, $11) where $6 is null'];
        -- Where many facets pass, the newest operations are likely to, and are quicker to try first.
        if not ranged and exists (select from settled_facets(within) offset 200) then
            sources := 'select key from operations where key < $8 order by key desc limit 4 * $9 + 1000'::text || sources;
        end if;
    end if;

    foreach source in array sources loop
        execute format(page_of, source) into page
        using within, only_natural_key, only_media_buy, only_purchase_order, only_disputed,
              settled_from, below_time, below_key, size, keys, enough;
        exit when cardinality(page) = size;
    end loop;
    return query select * from unnest(page);
end
$$;

-- What is open, late, disputed or unpublished, as JSON. No one facet's count goes past `cap`.
create function overview(only_tenants text[], cap integer) returns text
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
set enable_incremental_sort = off
set max_parallel_workers_per_gather = 0
as $$
declare
    within scope := row(only_tenants, null, null, null, null, null);
begin
    return (
    with
    young as materialized (select * from young_operations(within)),
    queue as materialized (
        select tenant, seller, state, sum(count) as count, min(oldest::text collate "C") as oldest
        from (select f.tenant, f.seller, f.state, n.count, n.oldest
              from open_facets(within) f, lateral (
                  select count(*), (array_agg(l.key))[1] as oldest
                  from (select o.key from open_operations o
                        where (o.tenant, o.seller, o.listed_as, o.tool, o.principal)
                            = (f.tenant, f.seller, f.state, f.tool, f.principal)
                          and o.account between f.account and f.account
                        order by o.account, o.key limit cap) l) n
              union all
              select y.tenant, y.seller, y.state, 1, y.key from young y) parts
        group by 1, 2, 3),
    -- One row for each hour, with no tenant, and one for each seller, with no hour.
    tally as materialized (
        select t.hour, t.tenant, t.seller, coalesce(sum(t.n) filter (where t.state = 'completed'), 0) as completed,
               coalesce(sum(t.n) filter (where t.state <> 'completed'), 0) as without_effect
        from settlement_tallies t
        where t.hour > now() - interval '24 hours' and (only_tenants is null or t.tenant = any (only_tenants))
        group by grouping sets ((t.hour), (t.tenant, t.seller))),
    seller as (
        select tenant, seller, min(due_at) as overdue_since, coalesce(sum(disputed), 0) as disputed,
               coalesce(sum(completed), 0) as completed, coalesce(sum(without_effect), 0) as without_effect
        from (select q.tenant collate "C", q.seller collate "C",
                     (select min(o.queued_at) from open_operations o
                      where (o.tenant, o.seller) = (q.tenant, q.seller) and o.queued_at <= now()) as due_at,
                     null::bigint as disputed, null::numeric as completed, null::numeric as without_effect
              from (select distinct tenant, seller from queue) q
              union all
              select tenant, seller, due_at, null, null, null from young where due_at <= now()
              union all
              (select tenant, seller, due_at, null, null, null from settlements where due_at <= now() limit cap)
              union all
              select tenant, seller, null, null, null, null from settled_facets(within)
              union all
              (select s.tenant, s.seller, null, 1, null, null from tenant_ranges(only_tenants) r,
               lateral (select * from states s where s.disputed and s.tenant between r.first and r.last limit cap) s)
              union all
              select tenant, seller, null, null, completed, without_effect from tally where hour is null) parts
        where only_tenants is null or tenant = any (only_tenants)
        group by 1, 2)
    select json_build_object(
        'now', now(),
        'queues', array(select row_to_json(q) from queue q),
        'sellers', array(select row_to_json(s) from seller s order by s.tenant, s.seller),
        'hours', array(
            select json_build_object('hour', h.hour, 'completed', h.completed, 'without_effect', h.without_effect)
            from tally h where h.hour is not null
            order by h.hour),
        'outbox', (select json_build_object('waiting', coalesce(sum(o.waiting), 0), 'dead', coalesce(sum(o.dead), 0),
                                            'oldest', min(o.oldest))
                   from outbox_summary(only_tenants, cap) o),
        'key_moves', array(
            select json_build_object('tenant', k.tenant, 'seller', k.seller, 'from', k.moved_from, 'to', k.location,
                                     'at', min(k.first_seen_at))
            from seller_keys k
            where k.moved_from is not null and k.first_seen_at > now() - interval '7 days'
              and (only_tenants is null or k.tenant = any (only_tenants))
            group by k.tenant, k.seller, k.moved_from, k.location
            order by min(k.first_seen_at) desc limit 100))::text);
end
$$;
