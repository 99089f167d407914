-- The sellers that some process has found down, or is calling slowly. Each process decides for itself whether
-- to send, so this is only for people and alerts. A row that is not seen again stops counting.
create table outages (
    seller     text collate "C" not null,
    endpoint   uuid not null,
    is_down    boolean not null,
    since      timestamptz not null,
    seen_at    timestamptz not null,
    last_error text,
    primary key (seller, endpoint)
);
