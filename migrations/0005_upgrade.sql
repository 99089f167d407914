-- Carrying format 1's operations over. `migrate` calls `upgrade_operations` with one batch after another, in
-- the order of their keys, and then `finish_upgrade`. Until then no process uses the schema.
-- History stays in its table, whose rows have not changed.

-- What the ledger has worked out for one operation. All else is copied. Null `secrets` keeps the old ones.
create type converted as (
    key uuid, principal text, account text, binding text, document text, reason text,
    folded_key text, key_place integer, is_stop boolean, line uuid, blocks_at bigint, names text,
    secrets bytea, request_secrets bytea);

create function upgrade_operations(batch converted[]) returns void
language plpgsql
set search_path from current
set enable_hashjoin = off
set enable_mergejoin = off
set jit = off
as $$
begin
    insert into operations (key, created_at, tenant, id, principal, seller, tool, account, natural_key,
                            purchase_order_ref, folded_key, key_place, request_key_digest, binding,
                            secrets, request, request_secrets)
    select o.key, o.created_at, o.tenant, o.id, c.principal, o.seller, s.tool, c.account, o.natural_key,
           o.purchase_order_ref, c.folded_key, c.key_place, o.request_key_digest, c.binding,
           coalesce(c.secrets, o.secrets), o.request, c.request_secrets
    from unnest(batch) c join format_1_operations o using (key) join format_1_states s using (key);

    insert into open_operations (key, due_at, version, disputed, tenant, principal, seller, tool, account, state,
                                 media_buy_id, is_stop, reason, document, continuation)
    select s.key, s.due_at, s.version, s.disputed, s.tenant, c.principal, s.seller, s.tool, c.account, s.state,
           s.media_buy_id, c.is_stop, c.reason, c.document, s.continuation
    from unnest(batch) c join format_1_states s using (key) where s.settled_at is null;

    insert into search_queue (batch)
    select array_agg(row(c.key, o.tenant, c.names)::search_names) from unnest(batch) c join format_1_operations o using (key);

    insert into line_blockers (line, place, key)
    select c.line, c.blocks_at, c.key from unnest(batch) c where c.blocks_at is not null;

    insert into settlements (key, settled_at, due_at, version, facet, disputed, tenant, seller, tool, state,
                             media_buy_id, document, continuation, result, latest)
    select s.key, s.settled_at, s.due_at, s.version,
           add_facet(s.tenant, c.principal, s.seller, s.tool, c.account, s.state),
           s.disputed, s.tenant, s.seller, s.tool, s.state, s.media_buy_id, c.document, s.continuation, s.result, s.latest
    from unnest(batch) c join format_1_states s using (key) where s.settled_at is not null;

    -- Format 1 watched only a winner's buy.
    insert into media_buys (owner, endpoint, created_at, due_at, media_buy_id, seller, tenant, document)
    select c.key, (c.binding::json ->> 'endpoint')::uuid, now(), now(), b.id, s.seller, s.tenant, '{}'
    from (select * from unnest(batch) c where c.key_place is not null and strpos(c.document, '"claimed_buys"') > 0 offset 0) c
    join format_1_states s using (key), json_array_elements_text(c.document::json -> 'claimed_buys') b (id)
    where s.settled_at is not null
    on conflict do nothing;
end
$$;

create type converted_spend as (tenant text, seller text, media_buy_id text, account text, currency text, amount numeric);
create type converted_buy as (tenant text, seller text, media_buy_id text, document text);

-- Format 1 knew no amounts. It kept only each buy's latest spend, so that is dated by the buy's last check.
create function upgrade_money(charges charge[], spend converted_spend[], buys converted_buy[]) returns void
language plpgsql
set search_path from current
set enable_hashjoin = off
set enable_mergejoin = off
set jit = off
as $$
begin
    perform add_charges(charges, null, null, '{}');

    insert into new_totals (starts, tenant, seller, account, principal, currency, committed, open, spent)
    select quarter_of(coalesce(m.checked_at, m.created_at)), s.tenant, s.seller, s.account, '', s.currency, 0, 0, sum(s.amount)
    from unnest(spend) s join media_buys m using (media_buy_id, seller, tenant)
    where s.amount <> 0
    group by 1, 2, 3, 4, 6;

    update media_buys m set document = b.document
    from unnest(buys) b where (m.media_buy_id, m.seller, m.tenant) = (b.media_buy_id, b.seller, b.tenant);
end
$$;

create function finish_upgrade() returns void
language plpgsql
set search_path from current
set enable_seqscan = on
as $$
begin
    if (select count(*) from format_1_operations) <> (select count(*) from operations) then
        raise 'an operation in format_1_operations has no row in format_1_states: restore it, or delete the operation';
    end if;
    drop table format_1_operations, format_1_states;
    drop function upgrade_operations, upgrade_money, finish_upgrade;
    drop type converted, converted_spend, converted_buy;
    analyze operations, open_operations, settlements, facets;
end
$$;
