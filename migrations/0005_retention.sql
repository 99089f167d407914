-- Retention. Every chore takes one bounded step, and returns whether another is worth taking now.

create function prune_replay_keys(margin interval, total integer) returns boolean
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
    places tid[] := array(select ctid from replay_keys where expires_at < now() - margin
                          order by expires_at limit total for update skip locked);
begin
    delete from replay_keys where ctid = any (places);
    return cardinality(places) = total;
end
$$;

create function prune_backoffs(margin interval, total integer) returns boolean
language plpgsql
set search_path from current
as $$
declare
    places tid[] := array(select ctid from backoffs where until < now() - margin limit total for update skip locked);
begin
    delete from backoffs where ctid = any (places);
    return cardinality(places) = total;
end
$$;

-- Merges a scope's tallies within cells of time about an eighth of their remaining life wide. A merged
-- tally takes the latest expiry, and the cells are nested, so the overcount never grows past the first cell.
create function compact_replay_key_tallies(total integer) returns boolean
language plpgsql
set search_path from current
set jit = off
as $$
declare
    taken bigint;
begin
    perform from chores where name = 'replay_key_tallies' for update skip locked;
    if not found then
        return false;
    end if;
    with cells as (
        select t.ctid as place, t.expires_at, width, floor(date_part('epoch', t.expires_at) / width) as cell, t.scope
        from replay_key_tallies t,
             power(2, floor(log(greatest(date_part('epoch', t.expires_at - now()) / 4, 1)) / log(2::float8))) width),
    chosen as (
        select * from (select *, count(*) over (partition by scope, width, cell) as company from cells) c
        where company > 1 or expires_at <= now() limit total),
    removed as (
        delete from replay_key_tallies t using chosen c where t.ctid = c.place returning t.*, c.width, c.cell),
    merged as (
        insert into replay_key_tallies (scope, is_nonce, expires_at, n)
        select scope, is_nonce, max(expires_at), sum(n) from removed where expires_at > now()
        group by scope, is_nonce, width, cell)
    select count(*) into taken from removed;
    return taken = total;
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
          and (select s.settled_at from settlements s where s.key = r.key) < now() - horizon
        for update skip locked));
    return found and cardinality(keys) = total;
end
$$;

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
    select coalesce(array_agg(key), '{}'), array_agg(settled_at) into keys, times
    from (select p.* from facets f, lateral (
              select s.settled_at, s.key from settlements s
              where s.facet = f.id and (s.settled_at, s.key) > (mark.at, mark.key) and s.settled_at < now() - age
              order by 1, 2 limit total) p
          order by 1, 2 limit total) page;
    again := array(select key from revisits where changed_at < now() - age order by changed_at limit total);
    is_full := total in (cardinality(keys), cardinality(again));

    -- A concurrent decision either commits before these locks and is seen, or after and finds the mark moved.
    perform from settlements where key = any (keys || again) order by key for no key update;
    update chores set at = times[cardinality(keys)], key = keys[cardinality(keys)]
    where name = 'operations' and cardinality(keys) > 0;
    with taken as (delete from revisits where key = any (again) and changed_at < now() - age returning key)
    select keys || array_agg(key) into keys from taken;

    -- One that is disputed or still has a question for its seller must change again, and that brings it back here.
    keys := array(select key from settlements where key = any (keys) and not disputed and due_at is null);
    update settlements s
    set result = null, latest = null, continuation = null,
        history = (select array_agg(row(h.version, h.settles, h.at, h.entries, null)::history_part) from unnest(s.history) h)
    where key = any (keys);
    update operations set request = null, request_secrets = null where key = any (keys) and request is not null;
    update history set evidence = null where key = any (keys) and evidence is not null;
    return is_full;
end
$$;
