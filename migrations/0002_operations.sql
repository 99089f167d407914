-- The hot paths are functions because a function keeps its plans behind a transaction-mode pooler.
-- Their settings pin those plans to index lookups, even when the tables were empty at planning time.

-- Makes this transaction's commit wait for the disk and any synchronous standby, whatever the default.
create function commit_synchronously() returns text
language sql
return case when current_setting('synchronous_commit') not in ('on', 'remote_apply')
            then set_config('synchronous_commit', 'on', true) end;

-- Commits a batch of decisions, at most one per operation, sorted by key. Each is written whole or
-- not at all: one that cannot be is named in `refused`, with the matching entry of `reasons`.
create function write(
    tolerance interval,
    -- One entry per decision. Version 0 is a new operation.
    keys uuid[], versions integer[], decided_ats timestamptz[], sending_accounts uuid[],
    tenants text[], sellers text[], tools text[], new_states text[], due_ats timestamptz[],
    settled_ats timestamptz[], settles boolean[], disputeds boolean[], media_buy_ids text[],
    documents text[], continuations bytea[], results bytea[], latests bytea[],
    entry_lists text[], evidences bytea[], watch_ats timestamptz[], watch_statuses text[],
    -- One per new operation.
    new_keys uuid[], new_tenants text[], new_ids text[], new_sellers text[], new_natural_keys text[],
    new_follows uuid[], new_request_keys uuid[], new_purchase_orders text[], new_created_ats timestamptz[],
    new_bindings text[], new_secrets bytea[], new_requests bytea[],
    -- One per nonce or delivery key, sorted by id.
    fence_keys uuid[], fence_ids uuid[], fence_bodies uuid[], fence_scopes uuid[], fence_expiries timestamptz[],
    -- One per event.
    event_keys uuid[], event_tenants text[], event_ids text[], event_types text[], event_subjects text[],
    event_bodies bytea[],
    -- One per decision with a rare side effect; null leaves things as they are.
    rare_keys uuid[], rare_requests bytea[], rare_contesteds boolean[], rare_accounts uuid[],
    rare_held_untils timestamptz[],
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
    written uuid[];
    fenced uuid[] := '{}';
    lost uuid[];
begin
    reasons := array[commit_synchronously()];

    -- A decision made by a stale clock, or a send to an account that is held back, must be made again.
    refused := array(
        select d.key
        from (select unnest(keys) as key, unnest(decided_ats) as at, unnest(sending_accounts) as account) d
        where d.at not between started - tolerance and started + tolerance
           or d.account is not null
              and (select h.until from holdbacks h where h.account = d.account) > started);
    reasons := array_fill('moved'::text, array[cardinality(refused)]);

    if cardinality(new_keys) > 0 then
        with inserted as (
            insert into operations (key, tenant, id, seller, natural_key, follows, request_key_digest,
                                    purchase_order_ref, created_at, binding, secrets, request)
            select *
            from (select unnest(new_keys) as key, unnest(new_tenants) as tenant, unnest(new_ids),
                         unnest(new_sellers) as seller, unnest(new_natural_keys) as natural_key,
                         unnest(new_follows) as follows, unnest(new_request_keys), unnest(new_purchase_orders),
                         unnest(new_created_ats), unnest(new_bindings), unnest(new_secrets), unnest(new_requests)) n
            where n.key <> all (refused)
              and (n.follows is null or not exists (
                  select from operations o
                  where o.contested and (o.natural_key, o.tenant, o.seller) = (n.natural_key, n.tenant, n.seller)))
            on conflict do nothing
            returning key)
        select coalesce(array_agg(key), '{}') into written from inserted;

        if cardinality(written) < cardinality(new_keys) then
            lost := array(select unnest(new_keys) except select unnest(written || refused));
            refused := refused || lost;
            reasons := reasons || array_fill('taken'::text, array[cardinality(lost)]);

            -- A repeat is acknowledged on the strength of the stored row, which after a restart may be
            -- visible here and not yet on the standby. A row lock is logged, so this commit waits for both.
            perform from operations o, unnest(new_keys, new_ids, new_tenants) n (key, id, tenant)
            where n.key = any (lost) and (o.id, o.tenant) = (n.id, n.tenant)
            for key share of o;
        end if;

        insert into states (key, version, tenant, seller, tool, state, due_at, settled_at, disputed, media_buy_id, document)
        select *
        from (select unnest(keys) as key, unnest(versions) + 1 as version, unnest(tenants), unnest(sellers),
                     unnest(tools), unnest(new_states), unnest(due_ats), unnest(settled_ats), unnest(disputeds),
                     unnest(media_buy_ids), unnest(documents)) d
        where d.version = 1 and d.key <> all (refused);
    end if;

    if cardinality(fence_ids) > 0 then
        with inserted as (
            insert into fences (id, body, expires_at)
            select f.id, f.body, f.expires_at
            from (select unnest(fence_keys) as key, unnest(fence_ids) as id, unnest(fence_bodies) as body,
                         unnest(fence_expiries) as expires_at) f
            where f.key <> all (refused)
            on conflict do nothing
            returning id)
        select coalesce(array_agg(id), '{}') into fenced from inserted;

        -- A nonce counts once. A delivery key may come again, but only with the same body.
        if cardinality(fenced) < cardinality(fence_ids) then
            select refused || array_agg(clash.key), reasons || array_agg(clash.reason) into refused, reasons
            from (select f.key, case when bool_or(f.body is null) then 'replayed' else 'rebound' end as reason
                  from (select unnest(fence_keys) as key, unnest(fence_ids) as id, unnest(fence_bodies) as body) f
                  where f.id <> all (fenced) and f.key <> all (refused)
                    and (f.body is null or f.body <> (select e.body from fences e where e.id = f.id))
                  group by f.key) clash;
        end if;
    end if;

    if cardinality(keys) > cardinality(new_keys) then
        with updated as (
            update states s
            set version = s.version + 1, state = d.state, due_at = d.due_at, settled_at = d.settled_at,
                disputed = d.disputed, media_buy_id = d.media_buy_id, document = d.document,
                continuation = d.continuation, result = coalesce(d.result, s.result),
                latest = coalesce(d.latest, s.latest)
            from (select unnest(keys) as key, unnest(versions) as version, unnest(new_states) as state,
                         unnest(due_ats) as due_at, unnest(settled_ats) as settled_at,
                         unnest(disputeds) as disputed, unnest(media_buy_ids) as media_buy_id,
                         unnest(documents) as document, unnest(continuations) as continuation,
                         unnest(results) as result, unnest(latests) as latest) d
            where s.key = d.key and s.version = d.version and d.version > 0 and d.key <> all (refused)
            returning s.key)
        select coalesce(array_agg(key), '{}') into written from updated;

        if cardinality(written) < cardinality(keys) - cardinality(new_keys) then
            lost := array(select unnest(keys) except select unnest(written || new_keys || refused));
            refused := refused || lost;
            reasons := reasons || array_fill('moved'::text, array[cardinality(lost)]);
        end if;
    end if;

    if cardinality(fenced) > 0 then
        if cardinality(refused) > 0 then
            lost := array(select f.id from unnest(fence_keys, fence_ids) f (key, id)
                          where f.key = any (refused) and f.id = any (fenced));
            delete from fences where id = any (lost);
            fenced := array(select unnest(fenced) except select unnest(lost));
        end if;
        insert into fence_tallies (scope, is_nonce, expires_at, n)
        select f.scope, f.body is null, max(f.expires_at), count(*)
        from (select unnest(fence_ids) as id, unnest(fence_scopes) as scope, unnest(fence_bodies) as body,
                     unnest(fence_expiries) as expires_at) f
        where cardinality(fenced) = cardinality(fence_ids) or f.id = any (fenced)
        group by 1, 2;
    end if;

    insert into history (key, version, at, entries, evidence)
    select *
    from (select unnest(keys) as key, unnest(versions) + 1, unnest(decided_ats), unnest(entry_lists) as entries,
                 unnest(evidences)) d
    where d.entries is not null and d.key <> all (refused);

    if cardinality(event_keys) > 0 then
        insert into outbox (created_at, due_at, tenant, id, type, subject, body)
        select started, started, e.tenant, e.id, e.type, e.subject, e.body
        from (select unnest(event_keys) as key, unnest(event_tenants) as tenant, unnest(event_ids) as id,
                     unnest(event_types) as type, unnest(event_subjects) as subject, unnest(event_bodies) as body) e
        where e.key <> all (refused);
    end if;

    if true = any (settles) then
        with settled as (
            select *
            from (select unnest(keys) as key, unnest(settles) as settles, unnest(tenants) as tenant,
                         unnest(sellers) as seller, unnest(new_states) as state,
                         unnest(media_buy_ids) as media_buy_id, unnest(watch_ats) as watch_at,
                         unnest(watch_statuses) as status) d
            where d.settles and d.key <> all (refused)),
        watched as (
            insert into watches (operation, created_at, due_at, media_buy_id, tenant, seller, status)
            select key, started, watch_at, media_buy_id, tenant, seller, status
            from settled where watch_at is not null
            on conflict do nothing)
        insert into settlement_tallies (hour, n, tenant, seller, state)
        select date_trunc('hour', started, 'UTC'), count(*), tenant, seller, state
        from settled group by tenant, seller, state;
    end if;

    if cardinality(rare_keys) > 0 then
        update operations o
        set request = coalesce(r.request, o.request),
            contested = coalesce(r.contested, o.contested),
            follows = case when r.contested is null then o.follows end
        from unnest(rare_keys, rare_requests, rare_contesteds) r (key, request, contested)
        where o.key = r.key and r.key <> all (refused) and (r.request is not null or r.contested is not null);

        insert into holdbacks as h (account, until)
        select r.account, max(r.until)
        from unnest(rare_keys, rare_accounts, rare_held_untils) r (key, account, until)
        where r.until is not null and r.key <> all (refused)
        group by r.account order by r.account
        on conflict (account) do update set until = greatest(h.until, excluded.until);
    end if;

    now := clock_timestamp();
end
$$;

-- Reads a batch of operations, each by its key or else by its tenant and id. One row per entry, in order.
create function read(keys uuid[], tenants text[], ids text[], with_requests boolean[])
returns table (
    now timestamptz, key uuid, binding text, secrets bytea, request bytea, version integer, state text,
    due_at timestamptz, document text, continuation bytea, result bytea, latest bytea, refusals text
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
    return query
    select clock_timestamp(), f.*
    from (select unnest(keys) as key, unnest(tenants) as tenant, unnest(ids) as id,
                 unnest(with_requests) as with_request) w
    left join lateral (
        select o.key, o.binding, o.secrets, case when w.with_request then o.request end, s.version,
               s.state collate "default", s.due_at, s.document, s.continuation, s.result, s.latest,
               case when w.with_request then
                   (select json_agg(json_build_object('reason', r.reason, 'count', r.n, 'last_at', r.last_at))::text
                    from refusals r where r.key = o.key) end
        from operations o
        join states s on s.key = o.key
        where o.key = coalesce(w.key, (select n.key from operations n where n.id = w.id and n.tenant = w.tenant))
        offset 0) f on true;
end
$$;

-- Claims due operations for `lease`, sharing `total` evenly among sellers. A seller gets at most
-- `share`, less what the worker already has in hand for it, so a slow seller delays no other.
create function claim_due(
    lease interval, total integer, share integer, known_states text[],
    busy_tenants text[], busy_sellers text[], busy_counts integer[]
)
returns table (key uuid, tenant text, seller text)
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
    with recursive queues as (
        (select s.tenant, s.seller, s.due_at from states s where s.due_at is not null
         order by s.tenant, s.seller, s.due_at limit 1)
        union all
        select n.* from queues q, lateral (
            select s.tenant, s.seller, s.due_at from states s
            where s.due_at is not null and (s.tenant, s.seller) > (q.tenant, q.seller)
            order by s.tenant, s.seller, s.due_at limit 1) n),
    chosen as (
        select d.key
        from queues q
        left join unnest(busy_tenants, busy_sellers, busy_counts) b (tenant, seller, n)
               on (b.tenant, b.seller) = (q.tenant, q.seller),
        lateral (
            select l.key, row_number() over () as place
            from (select s.key from states s
                  where (s.tenant, s.seller) = (q.tenant, q.seller) and s.due_at <= now()
                    and s.state = any (known_states)
                  order by s.due_at
                  limit greatest(least(share - coalesce(b.n, 0), total), 0)
                  for no key update skip locked) l) d
        where q.due_at <= now()
        order by d.place + coalesce(b.n, 0)
        limit total)
    update states s set due_at = now() + lease
    from chosen c where s.key = c.key
    returning s.key, s.tenant collate "default", s.seller collate "default";
end
$$;
