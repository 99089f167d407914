-- What lies around an operation and decides whether it may be sent: lines of writes, and freezes.

-- One line for each media buy, creative or other thing that has been written to, by a digest of its name.
-- Every commit for a write in a line compares the line's version, and raises it if it changes anything here.
create table lines (
    id       uuid primary key,
    version  integer not null,
    document text not null -- JSON
) with (fillfactor = 80);

-- The writes that later ones in their line must wait for.
create table line_blockers (
    line  uuid not null,
    place bigint not null,
    key   uuid not null,
    primary key (line, place, key)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- A null `document` leaves the line as it is. `blocks` is null unless it changes.
create type line_write as (key uuid, line uuid, version integer, document text, place bigint, blocks boolean);

-- Locks the lines of some decisions, and gives the keys of those whose line has moved.
create function lock_lines(writes line_write[]) returns uuid[]
language plpgsql
as $$
begin
    return array(select w.key from unnest(writes) w
                 where w.version <> coalesce((select l.version from lines l where l.id = w.line for update), 0));
end
$$;

create function write_lines(writes line_write[], refused uuid[]) returns void
language plpgsql
as $$
begin
    -- Of two that start one line, the second fails here and decides again.
    insert into lines (id, version, document)
    select w.line, 1, w.document from unnest(writes) w
    where w.version = 0 and w.document is not null and w.key <> all (refused);

    update lines l set version = l.version + 1, document = w.document from unnest(writes) w
    where l.id = any (array[w.line]) and w.version > 0 and w.document is not null and w.key <> all (refused);

    insert into line_blockers (line, place, key)
    select w.line, w.place, w.key from unnest(writes) w where w.blocks and w.key <> all (refused);

    delete from line_blockers b using unnest(writes) w
    where b.line = any (array[w.line]) and b.place = any (array[w.place]) and (b.key = w.key) is true
      and not w.blocks and w.key <> all (refused);

    -- The first in line is woken: its turn has come, or a stop has superseded it.
    -- If its row is locked, it is deciding just now, and will see that the line has moved.
    if found then
        update open_operations set due_at = now() where ctid = any (array(
            select o.ctid from unnest(writes) w,
            lateral (select b.key from line_blockers b where b.line = w.line order by b.place limit 1) b,
            lateral (select ctid from open_operations where key = b.key and state <> 'dispatching'
                     for no key update skip locked) o
            where not w.blocks and w.key <> all (refused)));
    end if;
end
$$;

-- The most specific row decides. The tenant '*' and the seller '' stand for all.
create table freezes (
    tenant    text collate "C" not null,
    seller    text collate "C" not null,
    is_frozen boolean not null,
    frozen_at timestamptz not null default now(),
    frozen_by text,
    note      text,
    primary key (tenant, seller)
);

-- A dump carries this row's text, and loading it writes the row in another transaction than the one that it names.
create table origin (written_by text not null);
insert into origin values (pg_current_xact_id()::xid::text);

create function is_from_dump() returns boolean
language plpgsql stable
set search_path from current
as $$
begin
    return not exists (select from origin where xmin::text = written_by);
end
$$;

create function is_frozen(of_tenant text, of_seller text) returns boolean
language sql stable
return coalesce((select f.is_frozen from freezes f where f.tenant in (of_tenant, '*') and f.seller in (of_seller, '')
                 order by f.tenant = '*', f.seller = '' limit 1), false);

-- A commit that grants permits holds this lock shared, so a freeze waits for those that did not see it.
create function freeze_lock() returns bigint
language sql stable
return 'freezes'::regclass::bigint + (x'61646370'::bigint << 32);

create function set_freeze(of_tenant text, of_seller text, frozen boolean, principal text, why text) returns void
language plpgsql
set search_path from current
as $$
begin
    perform commit_synchronously(), pg_advisory_xact_lock(freeze_lock());
    -- A freeze takes back the thaws within it. A thaw takes back everything within it.
    delete from freezes f
    where of_tenant in (f.tenant, '*') and of_seller in (f.seller, '')
      and (not frozen or not f.is_frozen or (f.tenant, f.seller) = (of_tenant, of_seller));
    if frozen or is_frozen(of_tenant, of_seller) then
        insert into freezes (tenant, seller, is_frozen, frozen_by, note) values (of_tenant, of_seller, frozen, principal, why);
    end if;
    -- A write that is on the wire or claimed just now meets the thaw in its own next commit.
    if not frozen then
        update open_operations set due_at = now() where ctid = any (array(
            select o.ctid from open_operations o
            where of_tenant in (o.tenant, '*') and of_seller in (o.seller, '') and o.is_waiting_for_thaw
            for no key update skip locked));
    end if;
end
$$;

create function list_freezes(only_tenants text[]) returns text
language plpgsql stable
set search_path from current
as $$
begin
    return to_json(array(
        select json_build_object(
            'tenant', t.name, 'seller', nullif(f.seller, ''), 'frozen_at', f.frozen_at, 'frozen_by', f.frozen_by, 'note', f.note,
            'thawed_sellers', array(select e.seller from freezes e
                                    where e.tenant = t.name and f.seller = '' and not e.is_frozen order by 1))
        from (select * from freezes where is_frozen
              union all
              select '*', '', true, now(), null, 'The database has come from a backup.' where is_from_dump()) f,
             unnest(coalesce(only_tenants, array[f.tenant])) t (name)
        where f.tenant = t.name
           or f.tenant = '*' and not exists (select from freezes e where (e.tenant, e.seller) = (t.name, ''))
        order by t.name, f.seller))::text;
end
$$;

-- The owners of buys that are not operation `of_id`'s. At an endpoint that tenants share, another tenant's count too.
-- The `limit` keeps the planner from starting at `operations`, which it would walk whole.
create function other_owners(of_id text, of_tenant text, of_seller text, buys text[], shared_endpoint uuid)
returns table (media_buy_id text, owner_id text)
language sql stable
begin atomic
    select m.media_buy_id, case when m.tenant = of_tenant then o.id end
    from media_buys m, lateral (select o.id from operations o where o.key = m.owner limit 1) o
    where m.media_buy_id = any (buys) and (m.seller = of_seller) is true
      and case when m.tenant = of_tenant then o.id <> of_id else m.endpoint = shared_endpoint end;
end;

-- An operation whose surroundings are wanted. `lines` are those that it is in, and `buys` those whose owners matter.
create type center as (
    id text, tenant text, seller text, account uuid, held_key text, lines uuid[], place bigint, buys text[],
    shared_endpoint uuid);

-- Everything that a decision may rely on, as JSON, for each operation in turn.
create function around(centers center[]) returns setof text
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
    is_restored boolean := is_from_dump();
    has_freezes boolean := exists (select from freezes);
begin
    return query
    select json_build_object(
        'holders', array(
            select json_build_object(
                'key', o.key, 'id', o.id, 'place', o.key_place, 'version', s.version, 'document', s.document,
                'is_canceled', exists (select from media_buys m where m.media_buy_id = s.media_buy_id
                                       and ((m.owner, m.status) = (o.key, 'canceled')) is true))
            from operations o, lateral (select * from states s where s.key = o.key limit 1) s
            where o.folded_key = c.held_key and ((o.tenant, o.seller) = (c.tenant, c.seller)) is true
              and o.key_place is not null and o.id <> c.id),
        'lines', array(
            select json_build_object(
                'version', coalesce(l.version, 0), 'document', coalesce(l.document, '{}'),
                'ahead', (select (select o.id from operations o where o.key = b.key) from line_blockers b
                          where b.line = w.id and b.place < coalesce(c.place, 9223372036854775807)
                          order by b.place desc limit 1))
            from unnest(c.lines) with ordinality w (id, n)
            left join lateral (select * from lines l where l.id = w.id offset 0) l on true order by w.n),
        'owned', array(select json_build_array(media_buy_id, owner_id)
                       from other_owners(c.id, c.tenant, c.seller, c.buys, c.shared_endpoint)),
        'is_frozen', is_restored or has_freezes and is_frozen(c.tenant, c.seller),
        'backoff_until', (select b.until from backoffs b where b.account = c.account))::text
    from unnest(centers) with ordinality c order by c.ordinality;
end
$$;
