//! What follows a purchase, and what guards one: changes, stops, limits, approvals and reconciling.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use adcp_ledger_core::{Caller, Role, State};
use adcp_ledger_sandbox::samples;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    buys::ALL_ROLES,
    deployment::{APPROVER, Deployment, FILLING_CLIENTS, Library, SELLER, TENANT, limit},
    http::{self, Connection},
    lifecycles::{self, Staging},
    meter::{Round, crowd},
    payloads, process,
    tally::Batch,
};

/// Buys, and returns the seller's ids.
async fn live_buys(deployment: &Deployment<'_>, count: usize) -> Result<Vec<String>> {
    let (library, batch) = (deployment.library()?, deployment.batch("sync", count));
    library.dispatch(&batch).await?;
    deployment.publish(&library).await?;
    let buy = |order: String| deployment.sandbox.order(&order)?.media_buy_ids.pop();
    batch.ids().map(buy).collect::<Option<_>>().context("an order was not bought")
}

/// Stages a batch, and leaves its sending to a worker.
async fn stage(library: &Library, batch: &Batch) -> Result<()> {
    let all = crowd(FILLING_CLIENTS, batch.count, |numbers| {
        let (Library { ledger, caller }, batch) = (library.clone(), batch.clone());
        async move {
            for id in numbers.map(|n| batch.id(n)) {
                ledger.stage(&caller, &id, payloads::order(&id)).await?;
            }
            Ok(Vec::<()>::new())
        }
    });
    all.await.map(drop)
}

/// Budget changes through the API, spread over some buys. No client waits for its change to settle.
async fn changes(deployment: &Deployment<'_>, count: usize, buys: usize) -> Result<Round> {
    let buys = live_buys(deployment, buys).await?;
    let ((server, _), batch) = (deployment.serve(ALL_ROLES).await?, deployment.batch("change", count));
    let put = |(n, id): (usize, String)| {
        let buy = &buys[n % buys.len()];
        let request = json!({
            "account": {"account_id": samples::ACCOUNT},
            "media_buy_id": buy,
            "packages": [{"package_id": format!("{buy}.0"), "budget": 20_000 + n}],
        });
        let body =
            json!({"seller": SELLER, "natural_key": buy, "tool": "update_media_buy", "request": request});
        deployment.request("PUT", &format!("/v1/operations/{id}"), &body)
    };
    let requests = Arc::new(batch.ids().enumerate().map(put).collect::<Result<Vec<_>>>()?);
    let work = async {
        http::load(deployment.api, deployment.bench.args.clients.min(count), requests).await?;
        deployment.published().await.map(|()| Vec::new())
    };
    let round = deployment.bench.meter(&[server.pid], count, work).await?;
    deployment.check_state(&batch, State::Completed).await?;
    Ok(round)
}

pub async fn changes_to_one_buy(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    changes(deployment, count, 1).await
}

pub async fn changes_to_many_buys(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    changes(deployment, count, count).await
}

/// One stop through the API, until it has settled. The seller answers none of the purchases that are queued.
pub async fn stop_behind(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let buy = live_buys(deployment, 1).await?.remove(0);
    let (server, _) = deployment.serve(ALL_ROLES).await?;
    let (before, started) = (deployment.sandbox.total_purchases(), Instant::now());
    stage(&deployment.library()?, &Batch::new("slow", count)).await?;
    while deployment.sandbox.total_purchases() == before {
        ensure!(started.elapsed() < Duration::from_secs(60), "the worker has sent nothing");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let stop =
        deployment.request("POST", &format!("/v1/media-buys/{SELLER}/{buy}/stop?wait=30"), &json!({}))?;
    let work = async { Connection::open(deployment.api).await?.call(&stop).await.map(|_| Vec::new()) };
    let round = deployment.bench.meter(&[server.pid], count, work).await?;
    ensure!(deployment.sandbox.buy(&buy).is_some_and(|it| it.status == "paused"), "the buy was not paused");
    deployment.published().await?;
    Ok(round)
}

/// A thousand lifecycles, under one limit for the tenant and one for each of this many accounts.
pub async fn under_limits(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let accounts = (1..count).map(|n| format!("account-{n}")).chain([samples::ACCOUNT.into()]);
    let limits = accounts.map(|account| limit(|it| it.account = Some(account))).chain([limit(|_| {})]);
    let library = deployment.library_under(limits.collect::<Result<_>>()?)?;
    let round =
        lifecycles::round(deployment, &library, (deployment.bench.args.clients, Staging::Together), 1000);
    library.with_worker(deployment.tally.clone(), round).await
}

/// From the first approval until every approved purchase is published.
pub async fn approvals(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let library = deployment.library_under(vec![limit(|it| it.approve_above = Some(1.into()))?])?;
    let batch = deployment.batch("sync", count);
    stage(&library, &batch).await?;
    let approve = crowd(deployment.bench.args.clients, count, |numbers| {
        let (ledger, batch) = (library.ledger.clone(), batch.clone());
        async move {
            for n in numbers {
                ledger.approve(&Caller::new(APPROVER, TENANT, Role::Operator), &batch.id(n), None).await?;
            }
            Ok(Vec::<()>::new())
        }
    });
    let work = async {
        approve.await?;
        deployment.published().await.map(|()| Vec::new())
    };
    let round =
        deployment.bench.meter(&[], count, library.with_worker(deployment.tally.clone(), work)).await?;
    deployment.check_purchases(&batch)?;
    Ok(round)
}

/// From exec to exit, which is 0 only if the books agree.
pub async fn reconcile(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    live_buys(deployment, count).await?;
    let mut usage = Default::default();
    let work = async {
        usage = process::run(&mut deployment.command(&["reconcile"])?).await?;
        Ok(Vec::new())
    };
    let round = deployment.bench.meter(&[], count, work).await?;
    Ok(Round { contender_cpu: usage.0, peak_rss: usage.1, ..round })
}

/// One `get_media_buys` through the gateway, of ten buys whose contexts hold this many kilobytes in all.
pub async fn large_read(deployment: &Deployment<'_>, kilobytes: usize) -> Result<Round> {
    let (library, batch, mut ids) = (deployment.library()?, deployment.batch("sync", 10), Vec::new());
    for id in batch.ids() {
        let mut order = payloads::order(&id);
        order.request["context"] = json!({"lines": payloads::small_objects(kilobytes / 10)});
        let staged = library.ledger.submit(&library.caller, &id, order, Duration::from_secs(30)).await?;
        ids.push(staged.operation.media_buy_id.context("it was not bought")?);
    }
    deployment.publish(&library).await?;
    let arguments = json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_ids": ids});
    let params = json!({"name": "get_media_buys", "arguments": arguments});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let call = deployment.request("POST", &format!("/mcp/{SELLER}"), &call)?;
    let (server, _) = deployment.serve(ALL_ROLES).await?;
    let (mut connection, mut answer) = (Connection::open(deployment.api).await?, Vec::new());
    let work = async {
        answer.extend(connection.call(&call).await?);
        Ok(Vec::new())
    };
    let round = deployment.bench.meter(&[server.pid], kilobytes, work).await?;
    let listed = &serde_json::from_slice::<Value>(&answer)?["result"]["structuredContent"]["media_buys"][9];
    ensure!(listed["context"]["lines"].is_array(), "the read got {:.300}", String::from_utf8_lossy(&answer));
    Ok(round)
}
