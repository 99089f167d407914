//! Lists, searches, console pages and the metrics scrape, each checked for what it must show.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    buys::{self, ALL_ROLES},
    deployment::{Deployment, SELLER},
    http::Connection,
    meter::{quantile, repeat},
    report,
    tally::Batch,
};

const TIMES: usize = 9;
/// Longer than the API keeps its gauges, so that every timed scrape reads the database.
const BETWEEN_SCRAPES: Duration = Duration::from_millis(3100);
const NOTHING: &str = r#""items":[]"#;

/// Prints each page's times, and returns the slowest answer of all in milliseconds.
pub async fn run(deployment: &Deployment<'_>, oldest: &Batch) -> Result<f64> {
    let (_server, _) = deployment.serve(ALL_ROLES).await?;
    let mut connection = Connection::open(deployment.api).await?;
    let get = |path: &str| buys::request(deployment, "GET", path, b"");
    let mut member = async |path: &str, name: &str| {
        let document: Value = serde_json::from_slice(connection.call(&get(path)?).await?)?;
        document[name].as_str().map(str::to_owned).with_context(|| format!("{path} has no {name}"))
    };
    let id = oldest.id(oldest.count / 2);
    let settled_at = member(&format!("/v1/operations/{id}"), "settled_at").await?;
    let cursor = member("/v1/operations", "next_cursor").await?;

    let (completed, any) = (r#""state":"completed""#, r#""state":"#);
    let lists = [
        (String::new(), any),
        ("limit=500".into(), any),
        (format!("cursor={cursor}"), any),
        ("state=completed".into(), completed),
        ("state=submitted".into(), r#""state":"submitted""#),
        ("state=needs-review".into(), NOTHING),
        (format!("seller={SELLER}"), any),
        ("seller=nobody".into(), NOTHING),
        ("tool=buy_products&state=completed".into(), completed),
        ("tool=sync_creatives".into(), NOTHING),
        ("disputed=true".into(), NOTHING),
        ("disputed=false".into(), any),
        (format!("settled_from={settled_at}"), completed),
        (format!("settled_to={settled_at}"), completed),
        (format!("settled_from={settled_at}&state=failed"), NOTHING),
        (format!("natural_key={id}"), &id),
        (format!("media_buy_id=mb-{id}"), &id),
        (format!("purchase_order_ref={id}"), &id),
        ("purchase_order_ref=none".into(), NOTHING),
    ];
    let others = [
        (format!("/v1/operations/{id}"), completed),
        (format!("/v1/operations/{id}/history"), "evidence"),
        ("/v1/media-buys".into(), "media_buy_id"),
        (format!("/v1/media-buys/{SELLER}/mb-{id}"), &id),
        ("/metrics".into(), r#"state="submitted""#),
    ];
    let lists = lists.map(|(query, shows)| (format!("/v1/operations?{query}"), shows));

    let (mut rows, mut slowest) = (Vec::new(), 0.0_f64);
    for (path, shows) in lists.into_iter().chain(others) {
        let (request, mut times) = (get(&path)?, Vec::new());
        for _ in 0..if path == "/metrics" { 3 } else { TIMES } {
            if path == "/metrics" {
                tokio::time::sleep(BETWEEN_SCRAPES).await;
            }
            let once = repeat(1, async || {
                let body = connection.call(&request).await.with_context(|| path.clone())?;
                ensure!(
                    memchr::memmem::find(body, shows.as_bytes()).is_some(),
                    "{path} does not show {shows}"
                );
                Ok(())
            });
            times.extend(once.await?);
        }
        let worst = quantile(times.clone(), 1.0);
        slowest = slowest.max(worst);
        let name =
            format!("`{}`", path.replace(&cursor, "…").replace(&settled_at, "…").trim_end_matches('?'));
        rows.push(report::row(&name, [times[0], quantile(times, 0.5), worst]));
    }
    report::table("Pages", &["", "First ms", "Median ms", "Slowest ms"], rows);
    Ok(slowest)
}
