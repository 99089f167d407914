drop function write;
drop type settlement;

create type settlement as (key uuid, tenant text, seller text, state text);

-- Commits a batch of decisions, at most one per operation. Each is written whole or not at all: one
-- that cannot be is named in `refused`, with the matching entry of `reasons`. An empty list is null.
create function write(
    tolerance interval, first_decided timestamptz, last_decided timestamptz,
    staged new_operation[], firsts decision[], moves decision[], permits permit[], new_fences fence[],
    new_entries entry[], events event[], settlements settlement[], side_effects side_effect[], buys buy_write[],
    out now timestamptz, out refused uuid[], out reasons text[]
)
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
set enable_bitmapscan = off
set jit = off
set lock_timeout = '1s'
as $$
declare
    started timestamptz := clock_timestamp();
    synchronous text := commit_synchronously();
    written uuid[];
    fenced uuid[];
    lost uuid[];
begin
    -- A decision made by a stale clock, or a send to an account that is held back, must be made again.
    refused := '{}';
    if first_decided < started - tolerance or last_decided > started + tolerance then
        refused := array(select d.key from unnest(firsts || moves) d
                         where d.decided_at not between started - tolerance and started + tolerance);
    end if;
    if permits is not null then
        refused := refused || array(select p.key from unnest(permits) p join holdbacks h using (account)
                                    where h.until > started);
    end if;
    reasons := array_fill('moved'::text, array[cardinality(refused)]);

    if staged is not null then
        with inserted as (
            insert into operations (key, tenant, id, seller, natural_key, follows, request_key_digest,
                                    purchase_order_ref, created_at, binding, secrets, request)
            select * from unnest(staged) n
            where n.key <> all (refused)
              and (n.follows is null or not exists (
                  select from operations o
                  where o.contested and (o.natural_key, o.tenant, o.seller) = (n.natural_key, n.tenant, n.seller)))
            on conflict do nothing
            returning key)
        select array(select key from inserted) into written;

        if cardinality(written) < cardinality(staged) then
            lost := array(select key from unnest(staged) except select unnest(written || refused));
            refused := refused || lost;
            reasons := reasons || array_fill('taken'::text, array[cardinality(lost)]);

            -- A repeat is acknowledged on the strength of the stored row, which after a restart may be
            -- visible here and not yet on the standby. A row lock is logged, so this commit waits for both.
            perform from operations o, unnest(staged) n
            where n.key = any (lost) and (o.id, o.tenant) = (n.id, n.tenant)
            for key share of o;
        end if;

        insert into states (key, version, tenant, seller, tool, state, due_at, settled_at, disputed, media_buy_id, document)
        select d.key, 1, d.tenant, d.seller, d.tool, d.state, d.due_at, d.settled_at, d.disputed, d.media_buy_id, d.document
        from unnest(firsts) d where d.key <> all (refused);
    end if;

    if new_fences is not null then
        with inserted as (
            insert into fences (id, body, expires_at)
            select f.id, f.body, f.expires_at from unnest(new_fences) f where f.key <> all (refused)
            on conflict do nothing
            returning id)
        select array(select id from inserted) into fenced;

        -- A nonce counts once. A delivery key may come again, but only with the same body.
        if cardinality(fenced) < cardinality(new_fences) then
            select refused || array_agg(clash.key), reasons || array_agg(clash.reason) into refused, reasons
            from (select f.key, case when bool_or(f.body is null) then 'replayed' else 'rebound' end as reason
                  from unnest(new_fences) f
                  where f.id <> all (fenced) and f.key <> all (refused)
                    and (f.body is null or f.body <> (select e.body from fences e where e.id = f.id))
                  group by f.key) clash;
        end if;
    end if;

    if moves is not null then
        with updated as (
            update states s
            set version = s.version + 1, state = d.state, due_at = d.due_at, settled_at = d.settled_at,
                disputed = d.disputed, media_buy_id = d.media_buy_id, document = d.document,
                continuation = d.continuation, result = coalesce(d.result, s.result),
                latest = coalesce(d.latest, s.latest)
            from unnest(moves) d
            where s.key = d.key and s.version = d.version and d.key <> all (refused)
            returning s.key)
        select array(select key from updated) into written;

        if cardinality(written) < cardinality(moves) then
            lost := array(select key from unnest(moves) except select unnest(written || refused));
            refused := refused || lost;
            reasons := reasons || array_fill('moved'::text, array[cardinality(lost)]);
        end if;
    end if;

    if cardinality(fenced) > 0 then
        if cardinality(refused) > 0 then
            lost := array(select f.id from unnest(new_fences) f where f.key = any (refused) and f.id = any (fenced));
            delete from fences where id = any (lost);
            fenced := array(select unnest(fenced) except select unnest(lost));
        end if;
        insert into fence_tallies (scope, is_nonce, expires_at, n)
        select f.scope, f.body is null, max(f.expires_at), count(*) from unnest(new_fences) f
        where cardinality(fenced) = cardinality(new_fences) or f.id = any (fenced)
        group by 1, 2;
    end if;

    if new_entries is not null then
        insert into history (key, version, at, entries, evidence)
        select * from unnest(new_entries) e where e.key <> all (refused);
    end if;

    if events is not null then
        insert into outbox (created_at, due_at, tenant, id, type, subject, body)
        select started, started, e.tenant, e.id, e.type, e.subject, e.body
        from unnest(events) e where e.key <> all (refused);
    end if;

    if buys is not null then
        perform write_media_buys(buys, refused, started);
    end if;

    if settlements is not null then
        insert into settlement_tallies (hour, n, tenant, seller, state)
        select date_trunc('hour', started, 'UTC'), count(*), t.tenant, t.seller, t.state
        from unnest(settlements) t where t.key <> all (refused) group by 3, 4, 5;
    end if;

    if side_effects is not null then
        update operations o
        set request = coalesce(e.request, o.request),
            contested = coalesce(e.contested, o.contested),
            follows = case when e.contested is null then o.follows end
        from unnest(side_effects) e
        where o.key = e.key and e.key <> all (refused) and (e.request is not null or e.contested is not null);

        insert into holdbacks as h (account, until)
        select e.account, max(e.held_until) from unnest(side_effects) e
        where e.held_until is not null and e.key <> all (refused)
        group by 1 order by 1
        on conflict (account) do update set until = greatest(h.until, excluded.until);

        insert into revisits (key, changed_at)
        select e.key, started from unnest(side_effects) e, chores c
        where c.name = 'operations' and (e.was_settled_at, e.key) <= (c.at, c.key) and e.key <> all (refused)
        on conflict (key) do update set changed_at = excluded.changed_at;
    end if;

    now := clock_timestamp();
end
$$;
