//! A worker process killed between sending an event and acknowledging it.

use std::process::Stdio;

use adcp_ledger_core::Tenants;
use adcp_ledger_sandbox::Sink as Endpoint;
use adcp_ledger_worker::PostgresSink;
use tokio::process::Command;

use super::{SECRET, http, outbox, outbox_until, quiet_world, work};
use crate::support::{TENANT, World, eventually};

/// Runs a worker with this `[[sinks]]` entry, and kills it once it has sent the world's one event.
///
/// A trigger holds the acknowledgement before its commit. After the kill it is rolled back, as it
/// would be had it never arrived, unless it `commits`, as it would had only its reply been lost.
pub async fn kill_before_acknowledgement(world: &World, sink: &str, commits: bool) {
    let hold = "create table @.gate as select null::boolean as commits;
                create sequence @.arrivals;
                create function @.hold() returns trigger language plpgsql as $$ begin
                    perform nextval('@.arrivals');
                    while (select commits is null from @.gate) loop perform pg_sleep(0.01); end loop;
                    assert (select commits from @.gate);
                    return null;
                end $$;
                create constraint trigger hold after delete on @.outbox initially deferred
                for each row execute function @.hold()";
    world.sql(hold).await;
    let (folder, options) = (tempfile::tempdir().unwrap(), &world.options);
    let config = format!(
        "[database]\nurl = {:?}\nschema = {:?}\nkeys = [{:?}]\n[worker]\nlease = '2s'\n[[sinks]]\ntenant = '{TENANT}'\n{sink}",
        options.database_url,
        options.schema,
        options.keys[0].reveal()
    );
    std::fs::write(folder.path().join("adcp-ledger.toml"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_adcp-ledger"));
    command.args(["serve", "--role", "worker"]).current_dir(&folder).stdout(Stdio::null()).kill_on_drop(true);
    let mut worker = command.spawn().unwrap();
    eventually("the acknowledgement", async || {
        assert_eq!(worker.try_wait().unwrap(), None, "the worker has exited");
        (world.sql("select is_called from @.arrivals").await == "t").then_some(())
    })
    .await;
    worker.kill().await.unwrap();
    world.sql(&format!("update @.gate set commits = {commits}")).await;
    // This waits for the held transaction to end.
    world.sql("drop trigger hold on @.outbox").await;
    assert_eq!(outbox(world).await.len(), usize::from(!commits));
}

#[tokio::test]
async fn a_killed_worker_causes_a_redelivery_with_the_same_id_and_bytes() {
    let (world, endpoint) = (quiet_world().await, Endpoint::start().await.unwrap());
    world.buy("sync-1").await;
    let sink = format!("kind = 'http'\nurl = '{}'\nsecret = '{SECRET}'", endpoint.url());
    kill_before_acknowledgement(&world, &sink, false).await;
    work(&world, |worker| worker.sink(Tenants::All, http(&endpoint)));
    outbox_until(&world, <[_]>::is_empty).await;

    let [first, again] = &endpoint.events()[..] else { panic!("{:?}", endpoint.events()) };
    assert_eq!(first.body, again.body);
    assert_eq!([&first.headers["webhook-id"], &again.headers["webhook-id"]], ["acme/sync-1"; 2]);
}

#[tokio::test]
async fn a_killed_worker_leaves_one_row_in_the_table_whether_or_not_its_commit_landed() {
    for commits in [false, true] {
        let world = quiet_world().await;
        // Without the key, a second insert would show.
        world.sql("alter table @.published_events drop constraint published_events_pkey").await;
        world.buy("sync-1").await;
        kill_before_acknowledgement(&world, "kind = 'postgres'", commits).await;
        assert_eq!(world.sql("select count(*) from @.published_events").await, u8::from(commits).to_string());
        work(&world, |worker| worker.sink(Tenants::All, PostgresSink::new(None).unwrap()));
        outbox_until(&world, <[_]>::is_empty).await;
        let rows = world.sql("select id || ' ' || (event->'data'->>'state') from @.published_events").await;
        assert_eq!(rows, "acme/sync-1 completed");
    }
}
