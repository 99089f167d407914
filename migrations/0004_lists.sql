-- Lists and the overview. They read the indexes that the hot paths keep anyway, and never scan settled history.

-- The distinct prefixes of states_by_facet, found by skipping from each to the next. A null argument allows any.
create function facets(only_tenants text[], only_seller text, only_tool text, only_state text)
returns table (tenant text, seller text, tool text, state text)
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
as $$
begin
    return query
    select a.name collate "default", b.name collate "default", c.name collate "default", d.name collate "default"
    from (with recursive skip (name) as (
              select min(s.tenant) from states s where only_tenants is null
              union all
              select (select min(s.tenant) from states s where s.tenant > p.name) from skip p where p.name is not null)
          select name from skip where name is not null
          union select unnest(only_tenants)) a,
    lateral (with recursive skip (name) as (
                 select coalesce(only_seller, (select min(s.seller) from states s where s.tenant = a.name))
                 union all
                 select (select min(s.seller) from states s where s.tenant = a.name and s.seller > p.name)
                 from skip p where p.name is not null and only_seller is null)
             select name from skip where name is not null) b,
    lateral (with recursive skip (name) as (
                 select coalesce(only_tool, (select min(s.tool) from states s where (s.tenant, s.seller) = (a.name, b.name)))
                 union all
                 select (select min(s.tool) from states s where (s.tenant, s.seller) = (a.name, b.name) and s.tool > p.name)
                 from skip p where p.name is not null and only_tool is null)
             select name from skip where name is not null) c,
    lateral (with recursive skip (name) as (
                 select coalesce(only_state, (select min(s.state) from states s
                                              where (s.tenant, s.seller, s.tool) = (a.name, b.name, c.name)))
                 union all
                 select (select min(s.state) from states s
                         where (s.tenant, s.seller, s.tool) = (a.name, b.name, c.name) and s.state > p.name)
                 from skip p where p.name is not null and only_state is null)
             select name from skip where name is not null) d;
end
$$;

-- The keys of one page, newest first: by settlement if there is a range of it, else by staging.
-- The page starts below `below_key`, or with a range, below (`below_time`, `below_key`).
create function list(
    only_tenants text[], only_seller text, only_tool text, only_state text,
    only_natural_key text, only_media_buy text, only_purchase_order text, only_disputed boolean,
    settled_from timestamptz, below_time timestamptz, below_key uuid, size integer
)
returns table (key uuid, settled_at timestamptz)
language plpgsql stable
set search_path from current
set enable_seqscan = off
set enable_bitmapscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_incremental_sort = off
set enable_sort = on
set max_parallel_workers_per_gather = 0
set jit = off
as $$
declare
    ranged boolean := settled_from is not null;
    newest text := case when ranged then 's.settled_at desc, s.key desc' else 's.key desc' end;
    -- Each query is planned with its values, so the conditions on null arguments fold away.
    wanted text := '($1 is null or s.tenant = any ($1)) and ($2 is null or s.seller = $2)
        and ($3 is null or s.tool = $3) and ($4 is null or s.state = $4) and ($6 is null or s.media_buy_id = $6)
        and ($8 is null or s.disputed = $8)
        and case when $9 is null then s.key < $11 else s.settled_at >= $9 and (s.settled_at, s.key) < ($10, $11) end';
    -- The state is bounded from both sides, and sorted by, so that no other index can seem to give this order.
    in_facet text := format(
        'select s.key, %s as settled_at from states s
         where (s.tenant, s.seller, s.tool) = (f.tenant, f.seller, f.tool) and s.state >= f.state and %s
           and ($8 is null or not s.disputed)
         order by s.state desc, %s',
        case when ranged then 's.settled_at' else 'null::timestamptz' end,
        case when ranged then 's.settled_at is not null and (s.state, s.settled_at, s.key) < (f.state, $10, $11)'
             else '(s.state, s.key) < (f.state, $11)' end,
        newest);
    query text;
    few uuid[];
begin
    -- A blanket order is walked until the page is full, which is long if few of its operations pass the
    -- other filters. So if few operations at all pass those, they are the ones to walk.
    if only_purchase_order is not null and not ranged and coalesce(only_seller, only_tool, only_state) is not null
       and exists (select from operations o where o.purchase_order_ref = only_purchase_order offset 2000) then
        few := array(
            select s.key from facets(only_tenants, only_seller, only_tool, only_state) f,
            lateral (select s.key from states s
                     where (s.tenant, s.seller, s.tool, s.state) = (f.tenant, f.seller, f.tool, f.state) offset 0) s
            limit 5000);
    end if;

    if only_media_buy is not null or only_disputed or cardinality(few) < 5000 then
        query := format(
            'with found as materialized (select s.key, s.settled_at from states s where %s and %s)
             select s.key, s.settled_at from found s
             where $5 is null and $7 is null or exists (
                 select from operations o
                 where o.key = s.key and ($5 is null or o.natural_key = $5) and ($7 is null or o.purchase_order_ref = $7))
             order by %s limit $12',
            case when only_media_buy is not null then 'true' when only_disputed then 's.disputed' else 's.key = any ($13)' end,
            wanted, newest);
    elsif only_natural_key is not null or only_purchase_order is not null then
        query := format(
            'select o.key, s.settled_at
             from (select o.key from operations o
                   where ($5 is null or o.natural_key = $5) and ($7 is null or o.purchase_order_ref = $7)
                     and ($9 is not null or o.key < $11)
                   order by o.key desc offset 0) o,
             lateral (select * from states s where s.key = o.key offset 0) s
             where %s
             order by %s limit $12',
            wanted, case when ranged then newest else 'o.key desc' end);
    elsif not ranged and only_tenants is null and coalesce(only_seller, only_tool, only_state) is null then
        query := format('select s.key, s.settled_at from states s where %s order by %s limit $12', wanted, newest);
    else
        -- The planner takes every facet for an average one, and would sort a large one whole.
        perform set_config('enable_sort', 'off', true);
        -- Only the facets with the newest first rows can reach the page, and each leaves a place to every one ahead of it.
        query := format(
            'select s.key, s.settled_at
             from (select f.*, row_number() over (order by %2$s) - 1 as ahead
                   from facets($1, $2, $3, $4) f, lateral (%1$s limit 1) s
                   where $9 is null or s.settled_at >= $9 order by %2$s limit $12) f,
             lateral (%1$s limit $12 - f.ahead) s
             where $9 is null or s.settled_at >= $9
             order by %2$s limit $12',
            in_facet, newest);
    end if;
    return query execute query using only_tenants, only_seller, only_tool, only_state, only_natural_key,
        only_media_buy, only_purchase_order, only_disputed, settled_from, below_time, below_key, size, few;
end
$$;

-- The keys of the newest operations that have `wanted` as their id, natural key, purchase order or media buy.
create function search(only_tenants text[], wanted text, size integer) returns table (key uuid)
language plpgsql stable
set search_path from current
set enable_seqscan = off
set jit = off
as $$
declare
    top constant uuid := 'ffffffff-ffff-ffff-ffff-ffffffffffff';
begin
    return query
    select o.key from operations o where o.id = wanted and (only_tenants is null or o.tenant = any (only_tenants))
    union select l.key from list(only_tenants, null, null, null, wanted, null, null, null, null, null, top, size) l
    union select l.key from list(only_tenants, null, null, null, null, wanted, null, null, null, null, top, size) l
    union select l.key from list(only_tenants, null, null, null, null, null, wanted, null, null, null, top, size) l
    order by 1 desc limit size;
end
$$;

-- What is open, late, disputed or unpublished, as JSON. No one count goes past `cap`.
create function overview(only_tenants text[], settled_states text[], cap integer)
returns text
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_incremental_sort = off
set max_parallel_workers_per_gather = 0
set jit = off
as $$
begin
    return (
    with recursive
    facet as materialized (select * from facets(only_tenants, null, null, null)),
    queue as (
        select f.tenant, f.seller, f.state, sum(n.count) as count, min(o.key::text) as oldest
        from facet f,
        lateral (select count(*) from (
            select from states s where (s.tenant, s.seller, s.tool, s.state) = (f.tenant, f.seller, f.tool, f.state)
            limit cap) l) n,
        lateral (select s.key from states s
                 where (s.tenant, s.seller, s.tool) = (f.tenant, f.seller, f.tool) and s.state >= f.state
                 order by s.state, s.key limit 1) o
        where f.state <> all (settled_states)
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
        from (select f.tenant collate "C", f.seller collate "C",
                     (select min(s.due_at) from states s
                      where (s.tenant, s.seller) = (f.tenant, f.seller) and s.due_at <= now()) as due_at,
                     null::bigint as disputed, null::numeric as completed, null::numeric as without_effect
              from (select distinct tenant, seller from facet) f
              union all
              select t.tenant, d.seller, null, 1, null, null
              from (select distinct tenant from facet) t,
              lateral (select s.seller from states s where s.disputed and s.tenant = t.tenant limit cap) d
              union all
              select tenant, seller, null, null, completed, without_effect from tally where hour is null) parts
        group by 1, 2),
    -- The outbox has no index by age. Its oldest event is among the first by sequence or by due time.
    outbox_of as (
        select (select count(*) from (select from outbox o where o.tenant = t.tenant and o.due_at is not null limit cap) l) as waiting,
               (select count(*) from (select from outbox o where o.tenant = t.tenant and o.due_at is null limit cap) l) as dead,
               (select min(l.created_at)
                from ((select o.created_at, o.due_at from outbox o where o.tenant = t.tenant order by o.seq limit 200)
                      union all
                      (select o.created_at, o.due_at from outbox o where o.tenant = t.tenant and o.due_at is not null
                       order by o.due_at limit 50)) l
                where l.due_at is not null) as oldest
        from (select distinct tenant from facet) t)
    select json_build_object(
        'now', now(),
        'queues', array(select row_to_json(q) from queue q),
        'sellers', array(select row_to_json(s) from seller s order by s.tenant, s.seller),
        'hours', array(
            select json_build_object('hour', h.hour, 'completed', h.completed, 'without_effect', h.without_effect)
            from tally h where h.hour is not null
            order by h.hour),
        'outbox', (
            select json_build_object(
                'waiting', coalesce(sum(waiting), 0), 'dead', coalesce(sum(dead), 0),
                'oldest', min(oldest))
            from outbox_of),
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
