-- Noticing that the server's clock has jumped. Every process at work calls `check_clock` every few seconds.

create table clock (
    seen_at     timestamptz not null,       -- the latest time at which a process looked
    setbacks    integer not null default 0, -- how often the clock has been put back
    steady_from timestamptz,                -- after a jump ahead, timers wait until then in case it is undone
    jumped_at   timestamptz,
    jumped_by   interval,
    mend_after  uuid                        -- after a setback, the open operations above this key have yet to be made due
) with (fillfactor = 10);

insert into clock (seen_at) values (now());

-- The caller's own monotonic clock says that it is now between `earliest` and `latest`, if it has looked before.
-- If not, `latest` comes from its wall clock.
create function check_clock(
    tolerance interval, earliest timestamptz, latest timestamptz, known_setbacks integer,
    out now timestamptz, out setbacks integer, out is_steady boolean, out jump double precision
)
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
    c clock;
    step interval;
    keys uuid[];
begin
    select * into c from clock;
    now := clock_timestamp();
    if not current_setting('transaction_read_only')::boolean
       and (c.seen_at not between now - interval '5 seconds' and now or now < earliest - tolerance
            or c.mend_after is not null) then
        -- Only a setback is worth waiting for the disk or a standby.
        perform set_config('synchronous_commit', 'off', true);
        select * into c from clock for update;
        now := clock_timestamp();
        -- A setback that another process has recorded explains what the caller sees.
        earliest := greatest(c.seen_at, case when known_setbacks = c.setbacks then earliest end);
        if now < earliest - tolerance then
            perform commit_synchronously();
            step := now - earliest;
            c.setbacks := c.setbacks + 1;
            c.steady_from := null;
            c.mend_after := '00000000-0000-0000-0000-000000000000';
            -- No seller may ask for more than an hour, and looking early does no harm.
            update backoffs set until = now + interval '1 hour' where until > now + interval '1 hour';
            update settlements set due_at = now where due_at > now;
        elsif now > greatest(latest, c.seen_at) + tolerance then
            step := now - greatest(latest, c.seen_at);
            c.steady_from := now + interval '30 seconds';
        end if;
        if c.mend_after is not null then
            keys := array(select o.key from open_operations o where o.key > c.mend_after order by o.key limit 20000);
            update open_operations set due_at = now where ctid = any (array(
                select o.ctid from open_operations o where o.key = any (keys) and o.due_at > now
                for no key update skip locked));
            c.mend_after := keys[20000];
            if c.mend_after is null then
                update media_buys set due_at = now where due_at > now + interval '1 hour';
            end if;
        end if;
        update clock
        set seen_at = now, setbacks = c.setbacks, steady_from = c.steady_from, mend_after = c.mend_after,
            jumped_at = case when step is null then jumped_at else now end, jumped_by = coalesce(step, jumped_by);
        jump := date_part('epoch', step);
        now := clock_timestamp();
    end if;
    setbacks := c.setbacks;
    is_steady := c.steady_from is null or c.steady_from <= now;
end
$$;
