//! Commitments, limits, approvals and the report, checked against the seller's own books.

mod approvals;
mod commands;
mod counting;
mod evasions;
mod racing;

use adcp_ledger_core::{
    Decimal, Error, Exceeded, Health, Limit, Money, NewOperation, OperationView, Reason, State, Tenants,
};
use adcp_ledger_sandbox::samples;
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, TENANT, World};

fn usd(amount: impl Into<Decimal>) -> Money {
    Money::new(amount, "USD".parse().unwrap())
}

fn limit(edit: impl FnOnce(&mut Limit)) -> Limit {
    let mut limit = Limit::new(usd(0).currency);
    limit.timezone = noon();
    edit(&mut limit);
    limit
}

/// A zone in which it is about noon, so that no test sees its day end.
fn noon() -> jiff::tz::TimeZone {
    let hour = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).hour();
    jiff::tz::TimeZone::fixed(jiff::tz::offset(12 - hour))
}

fn daily(amount: u32) -> Limit {
    limit(|it| it.per_day = Some(amount.into()))
}

fn approving_above(amount: u32) -> Limit {
    limit(|it| (it.per_day, it.approve_above) = (Some(100_000.into()), Some(amount.into())))
}

async fn limited(setup: Setup, limit: Limit) -> World {
    let world = setup.seller(|seller| seller.currency = Some(usd(0).currency)).start().await;
    world.directory.set_limits(vec![(Tenants::All, limit)]);
    world
}

fn order(order: &str, budget: impl Into<Value>) -> NewOperation {
    let mut request = samples::buy(order);
    request["purchases"][0]["budget"] = budget.into();
    NewOperation::new(SELLER, order, request)
}

fn change(buy: &str, mut members: Value) -> NewOperation {
    (members["account"], members["media_buy_id"]) = (json!({"account_id": samples::ACCOUNT}), buy.into());
    let mut new = NewOperation::new(SELLER, buy, members);
    new.tool = Some("update_media_buy".into());
    new
}

fn total(amount: impl Into<Value>) -> Value {
    json!({"total_budget": {"amount": amount.into(), "currency": "USD"}})
}

async fn complete(world: &World, id: &str, new: NewOperation) -> OperationView {
    world.send(id, new).await;
    world.reaches(id, State::Completed).await
}

/// Completes a purchase, and gives its media buy.
async fn buy(world: &World, id: &str, budget: u32) -> String {
    complete(world, id, order(id, budget)).await.media_buy_id.unwrap()
}

async fn refused(world: &World, id: &str, new: NewOperation) -> Exceeded {
    let outcome = world.ledger.stage(&world.buyer, id, new).await;
    let Err(Error::LimitExceeded(exceeded)) = outcome else { panic!("{id}: {outcome:?}") };
    assert!(matches!(world.ledger.get(&world.buyer, id).await, Err(Error::NotFound)));
    *exceeded
}

async fn awaits_approval(world: &World, id: &str, new: NewOperation) -> OperationView {
    world.send(id, new).await;
    let operation =
        world.until(id, |it| it.settled || it.reason_code == Some(Reason::AwaitingApproval)).await;
    assert!(operation.is(State::Staged) && operation.attempts == 0, "{}", world.story(id).await);
    operation
}

/// What the first limit's day holds, once the totals are found to be the sum of the operations.
async fn used(world: &World) -> Money {
    let findings = world.ledger.admin().check_invariants().await.unwrap();
    assert!(findings.iter().all(|it| it.health == Health::Ok), "{findings:?}");
    usd(world.ledger.money().limits(&Tenants::one(TENANT)).await.unwrap()[0].per_day.unwrap().used)
}

fn at_the_seller(world: &World) -> f64 {
    world.sandbox.buys().iter().filter(|buy| buy.order_ref.is_some()).map(|buy| buy.budget).sum()
}

async fn events(world: &World, kind: &str) -> Vec<Value> {
    world.all_events().await.into_iter().filter(|event| event["type"] == kind).collect()
}
