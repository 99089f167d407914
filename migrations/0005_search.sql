-- Search by any part of an operation's names: its id, natural key, purchase order, task and media buys.
--
-- A commit only appends the names that are new, as one row of a queue with no index. A chore packs the
-- queue into blocks, each with a signature that rules most searches out. A search reads both.

-- Some of an operation's names, folded, one to a line.
create type search_names as (key uuid, tenant text, names text);

create table search_queue (
    id    bigint generated always as identity (cache 64),
    batch search_names[] not null
) with (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- A block's operations are in the order of their tenants.
create table search_blocks (
    id           bigint generated always as identity primary key,
    first_tenant text collate "C" not null,
    last_tenant  text collate "C" not null,
    signature    bit(8192) not null, -- one bit is set for each run of four bytes in `names`
    keys         uuid[] not null,
    tenants      text[] not null,
    names        text collate "C" not null -- each operation's, with a tab between operations
);

alter table search_blocks alter signature set storage plain, alter names set storage external;

-- The head of the queue, once it holds at least `fewest` entries. It stops soon after `most`.
create function queued_names(fewest integer, most integer) returns table (id bigint, key uuid, tenant text, names text)
language plpgsql stable
set search_path from current
set jit = off
as $$
declare
    queued record;
    ids bigint[] := '{}';
    total integer := 0;
begin
    for queued in select q.id, cardinality(q.batch) as size from search_queue q limit most loop
        ids := ids || queued.id;
        total := total + queued.size;
        exit when total >= most;
    end loop;
    if total >= fewest then
        return query select q.id, n.* from search_queue q, unnest(q.batch) n where q.id in (select unnest(ids));
    end if;
end
$$;

-- The signature is in hex, and the keys and tenants are separated by tabs too.
create type search_block as (first_tenant text, last_tenant text, signature text, keys text, tenants text, names text);

-- Replaces rows of the queue with their blocks, unless another worker is doing so or has taken any of them.
create function pack_names(ids bigint[], blocks search_block[]) returns void
language plpgsql
set search_path from current
set jit = off
as $$
begin
    if pg_try_advisory_xact_lock('search_queue'::regclass::oid::bigint) then
        if (select count(*) from search_queue where id in (select unnest(ids))) = cardinality(ids) then
            delete from search_queue where id in (select unnest(ids));
            insert into search_blocks (first_tenant, last_tenant, signature, keys, tenants, names)
            select b.first_tenant, b.last_tenant, ('x' || b.signature)::bit(8192),
                   string_to_array(b.keys, E'\t')::uuid[], string_to_array(b.tenants, E'\t'), b.names
            from unnest(blocks) b;
        end if;
    end if;
end
$$;

-- The operations that have `wanted` as their id, natural key, purchase order or media buy, and then those with
-- `part` in a name. Each group is newest first. `mask` is the signature of `part`, in hex.
create function search(only_tenants text[], wanted text, part text, mask text, size integer) returns setof listed
language plpgsql stable
set search_path from current
set enable_seqscan = off
set jit = off
as $$
declare
    top constant uuid := 'ffffffff-ffff-ffff-ffff-ffffffffffff';
    within scope := row(only_tenants, null, null, null, null, null);
    bits bit(8192) := ('x' || mask)::bit(8192);
    -- A signature rules out few blocks for so short a part, so only the newest are read.
    oldest bigint := case when octet_length(part) < 5 then (select max(id) from search_blocks) - 2000 else 0 end;
    whole uuid[];
    partial uuid[];
begin
    whole := array(
        select o.key from operations o where o.id = wanted and (only_tenants is null or o.tenant = any (only_tenants))
        union select l.key from list(within, part, null, null, null, null, null, top, size) l
        union select l.key from list(within, null, wanted, null, null, null, null, top, size) l
        union select l.key from list(within, null, null, wanted, null, null, null, top, size) l);
    partial := array(
        (select distinct n.key from search_queue q, unnest(q.batch) n
         where strpos(n.names collate "C", part) > 0 and (only_tenants is null or n.tenant = any (only_tenants))
         order by 1 desc limit size)
        union
        -- An operation that learned its names at different times is in several blocks.
        (select n.key
         from (select * from (
                   select b.keys, b.tenants, b.names from search_blocks b
                   where b.id > oldest and b.signature & bits = bits
                     and (only_tenants is null
                          or exists (select from unnest(only_tenants) t where t between b.first_tenant and b.last_tenant))
                   order by b.id desc offset 0) b
               where strpos(b.names, part) > 0 offset 0) b,
         unnest(b.keys, b.tenants, string_to_array(b.names, E'\t')) n (key, tenant, names)
         where strpos(n.names, part) > 0 and (only_tenants is null or n.tenant = any (only_tenants))
         limit 4 * size));
    return query
    select f.key, s.settled_at, s.bytes
    from (select k as key, k = any (whole) as is_whole from (select distinct unnest(whole || partial)) u (k)
          order by 2 desc, 1 desc limit size) f,
    lateral (select s.settled_at, stored_bytes(s.document, s.result, s.latest) as bytes
             from states s where s.key = f.key limit 1) s
    order by f.is_whole desc, f.key desc;
end
$$;
