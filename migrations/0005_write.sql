-- The one function that changes operations.

-- The rows that `write` takes. Each begins with the key of the operation whose decision it is part of.
create type new_operation as (
    key uuid, created_at timestamptz, tenant text, id text, principal text, seller text, tool text, account text,
    natural_key text, purchase_order_ref text, folded_key text, key_place integer, request_key_digest uuid, binding text,
    secrets bytea, request bytea, request_secrets bytea);
-- Where an operation stands afterwards. `entries` and `evidence` are history that rides on its row.
create type decision as (
    key uuid, version integer, decided_at timestamptz, tenant text, principal text, seller text, tool text,
    account text, state text, due_at timestamptz, settled_at timestamptz, disputed boolean, media_buy_id text,
    is_stop boolean, is_waiting_for_thaw boolean, reason text,
    document text, continuation bytea, result bytea, latest bytea, entries bytea, evidence bytea);
-- The version that a decision was made from.
create type expectation as (key uuid, version integer, is_settled boolean);
-- What a decision takes for granted: no freeze, no backoff, and this sum of the versions of its natural key's other purchases.
create type reliance as (
    key uuid, tenant text, seller text, account uuid, is_permit boolean, held_key text, holder_versions bigint);
create type replay_key as (key uuid, id uuid, body uuid, scope uuid, expires_at timestamptz);
create type history_row as (key uuid, version integer, at timestamptz, entries text, evidence bytea);
-- What few decisions do. A null leaves things as they are.
create type side_effect as (key uuid, request bytea, account uuid, backoff_until timestamptz);

create function with_decision(history history_part[], d decision) returns history_part[]
language sql immutable
return case when d.entries is null then history
            else history || row(d.version, d.settled_at is not null, d.decided_at, d.entries, d.evidence)::history_part end;

-- Commits a batch of decisions, at most one per operation. Each is written whole or not at all: one
-- that cannot be is named in `refused`, with the matching entry of `reasons`. An empty list is null.
--
-- A decision is in one of four lists: `opened` for a new operation, `moved` for one that stays open,
-- `settled` for one that settles now, and `amended` for one that had settled before.
create function write(
    tolerance interval, first_decided timestamptz, last_decided timestamptz,
    staged new_operation[], expected expectation[],
    opened decision[], moved decision[], settled decision[], amended decision[],
    reliances reliance[], line_writes line_write[], used_keys replay_key[], history_rows history_row[], side_effects side_effect[],
    new_names search_names[], events event[], buys buy_write[], charges charge[], reservations reservation[],
    out started timestamptz, out now timestamptz, out refused uuid[], out reasons text[]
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
    synchronous text := commit_synchronously();
    known_keys uuid[] := '{}';
    written uuid[];
    lost uuid[];
    turns money_turns[];
    has_permits boolean;
    has_held_keys boolean;
begin
    started := clock_timestamp();

    -- Step 1: checks, which write nothing.

    -- A decision made by a stale clock must be made again.
    refused := '{}';
    if first_decided < started - tolerance or last_decided > started + tolerance then
        refused := array(select d.key from unnest(opened || moved || settled || amended) d
                         where d.decided_at not between started - tolerance and started + tolerance);
    end if;
    reasons := array_fill('moved'::text, array[cardinality(refused)]);

    -- The tenants' limits are locked before anything else is, so that a wait for them holds up nobody.
    if reservations is not null then
        select r.turns, array(select k from unnest(r.lost) k where k <> all (refused)) into turns, lost
        from reserve(reservations) r;
        refused := refused || lost;
        reasons := reasons || array_fill('limit'::text, array[cardinality(lost)]);
    end if;

    -- So must one that was wrong about what lies around its operation.
    lost := '{}';
    if reliances is not null then
        select bool_or(r.is_permit), count(r.held_key) > 0 into has_permits, has_held_keys from unnest(reliances) r;
        if has_permits then
            perform pg_advisory_xact_lock_shared(freeze_lock());
        end if;
        -- Each test is a statement of its own, since even a branch that is never run costs time to set up.
        if is_from_dump() then
            lost := array(select r.key from unnest(reliances) r);
        elsif exists (select from freezes) then
            lost := array(select r.key from unnest(reliances) r where is_frozen(r.tenant, r.seller));
        end if;
        lost := lost || array(select r.key from unnest(reliances) r
                              where exists (select from backoffs b where b.account = r.account and b.until > started offset 0));
        if has_held_keys then
            -- The locks keep a dispute from passing a permit unseen. An open purchase allows none anyway.
            lost := lost || array(
                select r.key from unnest(reliances) r
                where r.held_key is not null and r.holder_versions <> (
                    select coalesce(sum(coalesce((select s.version from settlements s where s.key = o.key for share),
                                                 (select p.version from open_operations p where p.key = o.key))), 0)
                    from operations o
                    where o.folded_key = r.held_key and ((o.tenant, o.seller) = (r.tenant, r.seller)) is true
                      and o.key_place is not null and o.key <> r.key));
        end if;
    end if;
    if line_writes is not null then
        lost := lost || lock_lines(line_writes);
    end if;
    if buys is not null then
        -- One tenant's claims meet in the primary key. Those of tenants that share a seller's books meet here.
        perform pg_advisory_xact_lock(hashtextextended(b.media_buy_id, freeze_lock()))
        from unnest(buys) b where b.kind = 'own' and b.is_shared;
        lost := lost || array(
            select b.key from unnest(buys) b, lateral (select * from media_buys m where m.media_buy_id = b.media_buy_id offset 0) m
            where b.kind = 'own' and (m.seller = b.seller and m.owner <> b.key
                                      and (m.tenant = b.tenant or b.is_shared and m.endpoint = b.endpoint)) is true);
    end if;
    if lost <> '{}' then
        refused := refused || lost;
        reasons := reasons || array_fill('around'::text, array[cardinality(lost)]);
    end if;

    -- A nonce counts once. A delivery key may come again, but only with the same body.
    if used_keys is not null then
        known_keys := array(select u.id from unnest(used_keys) u where exists (select from replay_keys k where k.id = u.id offset 0));
        if known_keys <> '{}' then
            select refused || array_agg(clash.key), reasons || array_agg(clash.reason) into refused, reasons
            from (select u.key, case when bool_or(u.body is null) then 'replayed' else 'rebound' end as reason
                  from unnest(used_keys) u, lateral (select k.body from replay_keys k where k.id = u.id offset 0) k
                  where u.body is null or u.body <> k.body
                  group by u.key) clash;
        end if;
    end if;

    -- Step 2: each operation's own row is won or lost. Rows are locked in the order of their keys.

    if expected is not null then
        lost := array(
            select e.key from unnest(expected) e
            where case when e.key = any (refused) then false
                       when e.is_settled then e.version is distinct from
                           (select s.version from settlements s where s.key = e.key for no key update)
                       else e.version is distinct from
                           (select o.version from open_operations o where o.key = e.key for update) end);
        if lost <> '{}' then
            refused := refused || lost;
            reasons := reasons || array_fill('moved'::text, array[cardinality(lost)]);
        end if;
    end if;

    if staged is not null then
        with inserted as (
            insert into operations (key, created_at, tenant, id, principal, seller, tool, account, natural_key,
                                    purchase_order_ref, folded_key, key_place, request_key_digest, binding,
                                    secrets, request, request_secrets)
            select * from unnest(staged) n
            where n.key <> all (refused)
            on conflict do nothing
            returning key)
        select array(select key from inserted) into written;

        if cardinality(written) < cardinality(staged) then
            lost := array(select key from unnest(staged) except select unnest(written || refused));
            refused := refused || lost;
            reasons := reasons || array_fill('taken'::text, array[cardinality(lost)]);

            -- A repeat is acknowledged on the strength of the stored row, which after a restart may be
            -- visible here and not yet on the standby. A row lock is logged, so this commit waits for both.
            perform from unnest(staged) n,
                         lateral (select from operations o where (o.id, o.tenant) = (n.id, n.tenant) for key share) o
            where n.key = any (lost);
        end if;
    end if;

    -- Step 3: the writes of those not refused. Losing a race here raises, and each decision is tried again alone.

    if opened is not null then
        insert into open_operations (key, due_at, young_until, version, disputed, tenant, principal, seller, tool,
                                     account, state, media_buy_id, is_stop, is_waiting_for_thaw, reason, document,
                                     continuation, history)
        select d.key, d.due_at,
               case when d.reason is null and not d.is_stop and (d.due_at > started) is not false
                    then least(d.due_at, started + interval '10 seconds') end,
               d.version, d.disputed, d.tenant, d.principal, d.seller, d.tool,
               d.account, d.state, d.media_buy_id, d.is_stop, d.is_waiting_for_thaw, d.reason, d.document, d.continuation,
               with_decision(null, d)
        from unnest(opened) d where d.key <> all (refused);
    end if;

    if moved is not null then
        update open_operations o
        set version = d.version, state = d.state, due_at = d.due_at, disputed = d.disputed,
            media_buy_id = d.media_buy_id, document = d.document, continuation = d.continuation,
            young_until = case when d.reason is null then o.young_until end,
            is_waiting_for_thaw = d.is_waiting_for_thaw, reason = d.reason, history = with_decision(o.history, d)
        from unnest(moved) d where o.key = any (array[d.key]) and d.key <> all (refused);
    end if;

    if settled is not null then
        insert into settlements (key, settled_at, due_at, version, facet, disputed, tenant, seller, tool, state,
                                 media_buy_id, document, continuation, result, latest, history)
        select d.key, d.settled_at, d.due_at, d.version,
               coalesce((select f.id from facets f
                         where (f.tenant, f.seller, f.account, f.principal, f.tool, f.state)
                             = (d.tenant, d.seller, d.account, d.principal, d.tool, d.state) limit 1),
                        add_facet(d.tenant, d.principal, d.seller, d.tool, d.account, d.state)),
               d.disputed, d.tenant, d.seller, d.tool, d.state, d.media_buy_id, d.document, d.continuation,
               d.result, d.latest, with_decision(o.history, d)
        from unnest(settled) d left join lateral (select o.history from open_operations o where o.key = d.key offset 0) o on true
        where d.key <> all (refused);

        delete from open_operations o using unnest(settled) d where o.key = any (array[d.key]) and d.key <> all (refused);

        insert into settlement_tallies (hour, n, tenant, seller, state)
        select date_trunc('hour', started, 'UTC'), count(*), d.tenant, d.seller, d.state
        from unnest(settled) d where d.key <> all (refused) group by 3, 4, 5;
    end if;

    if amended is not null then
        update settlements s
        set version = d.version, due_at = d.due_at, disputed = d.disputed, media_buy_id = d.media_buy_id,
            document = d.document, continuation = d.continuation, result = coalesce(d.result, s.result),
            latest = coalesce(d.latest, s.latest)
        from unnest(amended) d where s.key = any (array[d.key]) and d.key <> all (refused);

        insert into revisits (key, changed_at)
        select d.key, started
        from unnest(amended) d, lateral (select s.settled_at from settlements s where s.key = d.key offset 0) s, chores c
        where c.name = 'operations' and (s.settled_at, d.key) <= (c.at, c.key) and d.key <> all (refused)
        on conflict (key) do update set changed_at = excluded.changed_at;
    end if;

    if history_rows is not null then
        insert into history (key, version, at, entries, evidence)
        select * from unnest(history_rows) h where h.key <> all (refused);
    end if;

    if new_names is not null then
        insert into search_queue (batch)
        select array_agg(n) from unnest(new_names) n where n.key <> all (refused) having count(*) > 0;
    end if;

    if used_keys is not null then
        with fresh as (
            select * from unnest(used_keys) u where u.key <> all (refused) and u.id <> all (known_keys)),
        inserted as (
            insert into replay_keys (id, body, expires_at) select f.id, f.body, f.expires_at from fresh f)
        insert into replay_key_tallies (scope, is_nonce, expires_at, n)
        select f.scope, f.body is null, max(f.expires_at), count(*) from fresh f group by 1, 2;
    end if;

    if side_effects is not null then
        update operations o set request = e.request from unnest(side_effects) e
        where o.key = any (array[e.key]) and e.key <> all (refused) and e.request is not null;

        insert into backoffs as b (account, until)
        select e.account, max(e.backoff_until) from unnest(side_effects) e
        where e.backoff_until is not null and e.key <> all (refused)
        group by 1 order by 1
        on conflict (account) do update set until = greatest(b.until, excluded.until);
    end if;

    if events is not null then
        perform add_events(array(select (e.tenant, e.stream, e.id, e.type, e.subject, e.body)::new_event
                                 from unnest(events) e where e.key <> all (refused)));
    end if;

    if buys is not null and write_media_buys(buys, refused, started) <> '{}' then
        raise unique_violation using message = 'another operation took a media buy at the same moment';
    end if;

    if line_writes is not null then
        perform write_lines(line_writes, refused);
    end if;

    if charges is not null then
        perform add_charges(charges, reservations, turns, refused);
    end if;

    now := clock_timestamp();
end
$$;
