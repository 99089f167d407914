-- The ledger keys that data is sealed under, each by the bytes that begin its sealed values.
-- A process that lacks one of them refuses to work.
create table ledger_keys (
    fingerprint text collate "C" primary key,
    added_at    timestamptz not null default now()
);

insert into ledger_keys (fingerprint)
select encode(substr(secrets, 1, 5), 'hex') from format_1_operations
union
select encode(substr(result, 1, 5), 'hex') from format_1_states where result is not null;

-- Records the first of a process's keys, before it seals anything. If the process lacks a recorded key,
-- nothing is recorded and those keys are returned.
create function record_ledger_key(configured text[], out missing text[])
language plpgsql
set search_path from current
as $$
begin
    -- Two processes with different keys may both have found the table empty.
    perform commit_synchronously(), pg_advisory_xact_lock('ledger_keys'::regclass::oid::bigint);
    missing := array(select fingerprint from ledger_keys where fingerprint <> all (configured));
    if missing = '{}' then
        insert into ledger_keys (fingerprint) values (configured[1]) on conflict do nothing;
    end if;
end
$$;

-- Always empty. A write to it shows whether the database takes writes, and a large one whether it has room.
create table probes (filler text);
alter table probes alter filler set storage external;

create function probe(bytes integer) returns void
language plpgsql
set search_path from current
as $$
begin
    if bytes > 0 then
        insert into probes values (repeat('.', bytes));
    end if;
    delete from probes where bytes > 0;
end
$$;
