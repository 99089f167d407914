-- What has been committed and spent. A commit only appends to `new_totals`, so that none waits on a
-- counter. Folding moves those rows into `totals` and `limit_counters`; a reader adds the rest itself.

-- An amount counts in the quarter of an hour in which its write was staged, or its spend was reported.
-- Every time zone's days begin on one.
create function quarter_of(at timestamptz) returns timestamptz
language sql immutable
return date_bin('15 minutes', at, timestamptz '2000-01-01 00:00Z');

create table new_totals (
    starts    timestamptz not null,
    tenant    text collate "C" not null,
    seller    text collate "C" not null,
    account   text collate "C" not null, -- empty if the write names none
    principal text collate "C" not null, -- empty for spend
    currency  text collate "C" not null,
    committed numeric not null,
    open      numeric not null,          -- the part of `committed` that is not settled
    spent     numeric not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- Each amount is here twice, in its quarter and in its UTC day, so a long period is read by the day.
create table totals (
    like new_totals,
    is_day boolean not null,
    primary key (tenant, is_day, starts, seller, account, principal, currency)
);

-- Folded rows stay in the index until the next vacuum, which a backup can put off for hours. This lets a limit's
-- check pass over them. For a row written under its tenant's lock, it is the holder's turn. Any other row has the
-- highest value, so that it is never passed over, or else 0 if it commits nothing.
alter table new_totals add turn bigint not null default 9223372036854775807;
create index new_totals_by_tenant on new_totals (tenant, turn);

-- Every tenant that has totals. Its row is the lock under which they are folded and its limits are checked.
create table money_locks (tenant text collate "C" primary key);

-- One row for each of those. The lock's holder moves it on, so that a transaction whose snapshot is older than the
-- last reservation fails. The key puts the current version last in the index, where it is found at once.
create table money_turns (
    tenant text collate "C" not null,
    taken  bigint not null default 0,
    folded bigint not null default 1, -- the rows of every earlier turn have been folded
    primary key (tenant, taken)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- Takes a tenant's lock until the commit.
create function take_turn(whose text) returns money_turns
language plpgsql
set enable_seqscan = off
set enable_sort = off
as $$
declare
    turn money_turns;
begin
    perform from money_locks where tenant = whose for update;
    if not found then
        with added as (insert into money_locks values (whose) on conflict do nothing returning tenant)
        insert into money_turns (tenant) table added;
        perform from money_locks where tenant = whose for update;
    end if;
    update money_turns set taken = taken + 1
    where ctid = (select t.ctid from money_turns t where t.tenant = whose order by t.taken desc limit 1)
    returning * into strict turn;
    return turn;
end
$$;

-- Whose commitments a limit counts, in which period. A null principal, seller or account is any.
create type limit_window as (
    id uuid, tenant text, principal text, seller text, account text, currency text,
    starts timestamptz, ends timestamptz);

-- What `totals` holds for a window that a limit has asked about. Folding keeps it current in every
-- process, whatever limits that process has.
create table limit_counters (
    id        uuid primary key,
    tenant    text collate "C" not null,
    principal text collate "C",
    seller    text collate "C",
    account   text collate "C",
    currency  text collate "C" not null,
    starts    timestamptz not null,
    ends      timestamptz not null,
    committed numeric not null,
    warned    numeric[] not null default '{}' -- the limits, by amount, whose warning has gone out
) with (fillfactor = 50);

create index limit_counters_by_tenant on limit_counters (tenant, ends);

-- The rows that `write` takes. A charge is how far a decision moves its operation's commitment.
create type charge as (
    key uuid, at timestamptz, tenant text, seller text, account text, principal text, currency text,
    committed numeric, open numeric);
-- What a decision took for true of one window, once `amount` is added: that it is within `cap`, if
-- that is `enforced`, and that the warning at `warn_at` is due exactly if the decision `warns`.
create type reservation as (
    key uuid, id uuid, tenant text, principal text, seller text, account text, currency text,
    starts timestamptz, ends timestamptz, amount numeric, cap numeric, warn_at numeric,
    enforced boolean, warns boolean);

-- A tenant's folded totals from one quarter up to another: whole days, and the quarters at each end.
create function totals_between(whose text, since timestamptz, until timestamptz) returns setof totals
language sql stable
begin atomic
    select t.*
    from (select least(date_trunc('day', since + interval '23:45', 'UTC'), until) as first_day) f,
         lateral (select greatest(date_trunc('day', until, 'UTC'), first_day) as last_day) l,
         lateral (values (false, since, first_day), (true, first_day, last_day), (false, last_day, until))
             part (is_day, starts, ends),
         lateral (select * from totals t
                  where t.tenant = whose and t.is_day = part.is_day and t.starts >= part.starts and t.starts < part.ends
                  offset 0) t;
end;

-- Whether a window counts a row of totals, given that the tenant is the same.
create function counts(w limit_window, starts timestamptz, principal text, seller text, account text, currency text)
returns boolean
language sql immutable
return starts >= w.starts and starts < w.ends and currency = w.currency
   and coalesce(principal = w.principal, true) and coalesce(seller = w.seller, true)
   and coalesce(account = w.account, true);

create function folded_in(w limit_window) returns numeric
language plpgsql stable
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set jit = off
as $$
begin
    return (select coalesce(sum(t.committed), 0) from totals_between(w.tenant, w.starts, w.ends) t
            where counts(w, t.starts, t.principal, t.seller, t.account, t.currency));
end
$$;

-- What each window holds. It is one snapshot, so a fold that commits meanwhile is seen whole or not at all.
create function limit_usage(windows limit_window[], turns money_turns[] default null)
returns table (id uuid, used numeric, warned numeric[])
language sql stable
begin atomic
    select w.id,
           coalesce(c.committed, folded_in(w))
               + (select coalesce(sum(n.committed), 0) from new_totals n
                  where n.tenant = w.tenant
                    and n.turn >= coalesce((select t.folded from unnest(turns) t where t.tenant = w.tenant), 0)
                    and counts(w, n.starts, n.principal, n.seller, n.account, n.currency)),
           coalesce(c.warned, '{}')
    from unnest(windows) w left join lateral (select * from limit_counters c where c.id = w.id offset 0) c on true;
end;

-- Folds up to `total` of a tenant's new totals from one turn on, and returns how many that was. The caller holds its lock.
create function fold_totals_of(whose text, since bigint, total integer) returns integer
language plpgsql
set search_path from current
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
as $$
declare
    places tid[] := array(select ctid from new_totals where tenant = whose and turn >= since limit total);
begin
    with taken as (delete from new_totals where ctid = any (places) returning *),
    merged as (
        insert into totals as t (starts, tenant, seller, account, principal, currency, committed, open, spent, is_day)
        select span.starts, whose, n.seller, n.account, n.principal, n.currency,
               sum(n.committed), sum(n.open), sum(n.spent), span.is_day
        from taken n, lateral (values (false, n.starts), (true, date_trunc('day', n.starts, 'UTC'))) span (is_day, starts)
        group by span.is_day, span.starts, n.seller, n.account, n.principal, n.currency
        on conflict on constraint totals_pkey do update
        set committed = t.committed + excluded.committed, open = t.open + excluded.open, spent = t.spent + excluded.spent)
    update limit_counters c set committed = c.committed + added.committed
    from (select c.id, sum(n.committed) as committed
          from limit_counters c, taken n
          where c.tenant = whose and c.ends > (select min(starts) from taken) and n.committed <> 0
            and counts((c.id, c.tenant, c.principal, c.seller, c.account, c.currency, c.starts, c.ends),
                       n.starts, n.principal, n.seller, n.account, n.currency)
          group by c.id) added
    where c.id = any (array[added.id]);
    if cardinality(places) < total then
        update money_turns set folded = taken where tenant = whose;
    end if;
    return cardinality(places);
end
$$;

-- The chore. It passes by a tenant whose lock is taken, since the holder folds what limits need.
create function fold_totals(total integer) returns boolean
language plpgsql
set search_path from current
set lock_timeout = '100ms'
set jit = off
as $$
declare
    whose text;
begin
    for whose in select distinct tenant from new_totals order by 1 loop
        begin
            perform from money_locks where tenant = whose for update nowait;
            perform take_turn(whose);
        exception when lock_not_available then
            continue;
        end;
        total := total - fold_totals_of(whose, 0, total);
        delete from limit_counters where tenant = whose and ends < now() - interval '35 days';
        exit when total = 0;
    end loop;
    return total = 0;
end
$$;

-- Takes the tenants' locks until the commit, and names the decisions whose reservations do not hold.
-- Each is checked as if all before it in the batch were written, so one may be refused that would fit.
-- It runs under its caller's settings.
create function reserve(reservations reservation[], out turns money_turns[], out lost uuid[])
language plpgsql
as $$
declare
    windows limit_window[] := array(
        select distinct on (r.id) (r.id, r.tenant, r.principal, r.seller, r.account, r.currency, r.starts, r.ends)::limit_window
        from unnest(reservations) r);
begin
    turns := array(select take_turn(t.tenant) from (select distinct w.tenant from unnest(windows) w order by 1) t);

    perform fold_totals_of(t.tenant, t.folded, 2000) from unnest(turns) t
    where exists (select from new_totals n where n.tenant = t.tenant and n.turn >= t.folded offset 64);

    insert into limit_counters (id, tenant, principal, seller, account, currency, starts, ends, committed)
    select w.*, folded_in(w) from unnest(windows) w
    where not exists (select from limit_counters c where c.id = w.id offset 0);

    lost := array(
        with usage as materialized (select * from limit_usage(windows, turns))
        select distinct r.key
        from (select r.*, u.used + sum(r.amount) over so_far as reached,
                     r.cap = any (u.warned) or count(*) filter (where r.warns) over so_far > r.warns::int as is_warned
              from unnest(reservations) r join usage u using (id)
              window so_far as (partition by r.id order by r.key)) r
        where r.enforced and r.reached > r.cap or r.warns <> (r.reached >= r.warn_at and not r.is_warned));
end
$$;

-- Appends the charges of the decisions that were written.
create function add_charges(charges charge[], reservations reservation[], turns money_turns[], refused uuid[])
returns void
language plpgsql
set search_path from current
as $$
begin
    insert into new_totals (starts, tenant, seller, account, principal, currency, committed, open, spent, turn)
    select quarter_of(c.at), c.tenant, c.seller, c.account, c.principal, c.currency, sum(c.committed), sum(c.open), 0,
           case when sum(c.committed) = 0 then 0
                else coalesce((select t.taken from unnest(turns) t where t.tenant = c.tenant), 9223372036854775807) end
    from unnest(charges) c where c.key <> all (refused)
    group by 1, 2, 3, 4, 5, 6;

    if reservations is not null and exists (select from unnest(reservations) r where r.warns) then
        update limit_counters c set warned = c.warned || r.cap
        from unnest(reservations) r where r.warns and r.key <> all (refused) and c.id = any (array[r.id]);
    end if;
end
$$;

-- Appends the growth of a media buy's reported spend, which is negative after a correction.
create function add_spend(tenant text, seller text, account text, currency text, growth numeric) returns void
language sql
begin atomic
    insert into new_totals (starts, tenant, seller, account, principal, currency, committed, open, spent, turn)
    select quarter_of(now()), tenant, seller, account, '', currency, 0, 0, growth, 0;
end;

-- The totals of these tenants, or of all, from one quarter up to another.
create function money_report(tenants text[], since timestamptz, until timestamptz)
returns table (tenant text, seller text, account text, currency text, committed numeric, open numeric, spent numeric)
language sql stable
set jit = off
begin atomic
    select t.tenant, t.seller, t.account, t.currency, sum(t.committed), sum(t.open), sum(t.spent)
    from (select t.tenant, t.seller, t.account, t.currency, t.committed, t.open, t.spent
          from money_locks l, totals_between(l.tenant, since, until) t
          where tenants is null or l.tenant = any (tenants)
          union all
          select n.tenant, n.seller, n.account, n.currency, n.committed, n.open, n.spent
          from new_totals n
          where (tenants is null or n.tenant = any (tenants)) and n.starts >= since and n.starts < until) t
    group by 1, 2, 3, 4
    having sum(t.committed) <> 0 or sum(t.open) <> 0 or sum(t.spent) <> 0;
end;
