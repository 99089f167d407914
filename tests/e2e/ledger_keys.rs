//! A wrong ledger key, a lost one, and a database that takes no writes.

use adcp_ledger_core::{Error, Filter, Ledger, LedgerKey, State, Tenants};
use adcp_ledger_sandbox::{Outcome, Postgres, Seller};

use crate::support::{Setup, World, eventually, process::Deployment};

fn stranger(world: &World) -> Ledger {
    let mut options = world.options.clone();
    options.keys = vec![LedgerKey::generate()];
    Ledger::new(options, world.directory.clone()).unwrap()
}

#[tokio::test]
async fn of_two_keys_on_an_empty_database_only_the_first_to_write_is_ever_used() {
    let world = Setup::default().without_worker().start().await;
    let (other, buyer) = (stranger(&world), &world.buyer);
    tokio::try_join!(world.ledger.ready(), other.ready()).unwrap();
    let staged = tokio::join!(
        world.ledger.stage(buyer, "sync-1", world.order("sync-1")),
        other.stage(buyer, "sync-2", world.order("sync-2"))
    );
    let loser = match staged {
        (Ok(_), Err(Error::MissingKey(_))) => &other,
        (Err(Error::MissingKey(_)), Ok(_)) => &world.ledger,
        staged => panic!("{staged:?}"),
    };
    assert!(matches!(loser.ready().await, Err(Error::MissingKey(_))));
    assert!(matches!(
        loser.queries().list(&Tenants::All, &Filter::default()).await,
        Err(Error::MissingKey(_))
    ));
    assert_eq!(world.sql("select count(*) from @.operations").await, "1");
}

#[tokio::test]
async fn a_wrong_key_is_refused_at_start_and_a_lost_one_can_be_given_up() {
    let seller = Seller::start(Default::default()).await.unwrap();
    let mut deployment = Deployment::with_sandbox(&seller, "").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    deployment.submit("manual-1", &[]).await.succeeds();
    deployment.run(&["keys", "forget"]).await.succeeds().says("No ledger key is missing");

    deployment.keys = vec![LedgerKey::generate()];
    deployment.save();
    for role in ["api", "receiver", "worker"] {
        deployment.run(&["serve", "--role", role]).await.exits(2).says("not in database.keys");
    }
    deployment.submit("sync-2", &[]).await.exits(2);
    deployment.run(&["doctor"]).await.exits(1).says("ledger keys");
    deployment.run(&["keys", "forget"]).await.exits(2).says("--yes");
    assert_eq!(
        (seller.totals().writes, &*deployment.sql("select count(request) from @.operations").await),
        (2, "2")
    );

    deployment.run(&["keys", "forget", "--yes"]).await.succeeds().says("Dropped");
    assert_eq!(deployment.submit("sync-1", &["--json"]).await.succeeds().json()["state"], "completed");
    deployment.run(&["history", "sync-1"]).await.succeeds().says("Settled");
    seller.finish_silently("manual-1", Outcome::Completed).unwrap();
    deployment.run(&["check", "manual-1"]).await.succeeds();
    assert_eq!(deployment.show("manual-1").await["state"], "completed");
    deployment.submit("sync-2", &[]).await.succeeds();
    assert_eq!(seller.total_purchases(), 3);
}

#[tokio::test]
async fn a_database_that_is_read_only_or_full_is_not_ready_until_it_takes_writes_again() {
    let postgres = Postgres::temporary().await.unwrap();
    let url = postgres.url();
    let world = Setup::default().without_worker().options(move |it| it.database_url = url).start().await;
    let sql = async |sql: &str| {
        postgres.sql(&sql.replace("@.", &format!("{}.", world.options.schema))).await.unwrap()
    };
    let becomes = async |ready| {
        eventually("readiness", async || (world.ledger.ready().await.is_ok() == ready).then_some(())).await
    };
    for (setting, ready) in [("on", false), ("off", true)] {
        sql(&format!("alter system set default_transaction_read_only = {setting}")).await;
        sql("select pg_reload_conf()").await;
        becomes(ready).await;
    }

    // These stand in for a full disk, on which no table can grow.
    let full = "create function @.no_space() returns trigger language plpgsql
                as $$ begin raise disk_full using message = 'No space left on device'; end $$;
                create trigger no_space before insert on @.operations for each row execute function @.no_space();
                create trigger no_space before insert on @.probes for each row execute function @.no_space()";
    sql(full).await;
    assert!(
        world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap_err().is_transient()
    );
    for ledger in [&world.ledger, &world.fresh()] {
        assert!(ledger.ready().await.unwrap_err().to_string().contains("No space"));
    }
    sql("drop function @.no_space cascade").await;
    becomes(true).await;
    assert!(world.buy("sync-1").await.is(State::Completed));
}
