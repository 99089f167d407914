//! Lists, searches, console pages and the metrics scrape, each checked for what it must show.

use std::time::Duration;

use adcp_ledger_core::protocol::net::http_client;
use anyhow::{Context, Result, ensure};
use reqwest::{Response, header};
use serde_json::Value;

use crate::{
    buys::ALL_ROLES,
    deployment::{Deployment, SELLER, TENANT, TOKEN},
    meter::{quantile, repeat},
    report,
    tally::Batch,
};

const TIMES: usize = 9;
/// Longer than the API keeps its gauges, so that every timed scrape reads the database.
const BETWEEN_SCRAPES: Duration = Duration::from_millis(3100);
const NOTHING: &str = r#""items":[]"#;

/// Someone who holds the API token, and has logged in to the console with it.
struct Visitor {
    client: reqwest::Client,
    origin: String,
    session: String,
}

impl Visitor {
    async fn log_in(origin: String) -> Result<Self> {
        let cookie = |response: &Response| {
            let line = response.headers().get(header::SET_COOKIE).context("the login set no cookie")?;
            anyhow::Ok(line.to_str()?.split(';').next().unwrap_or_default().to_owned())
        };
        let (client, url) = (http_client(), format!("{origin}/console/login"));
        let form = client.get(&url).send().await?.error_for_status()?;
        let (browser, form) = (cookie(&form)?, form.text().await?);
        let csrf = form.split_once(r#"name="csrf" value=""#).and_then(|(_, rest)| rest.split('"').next());
        let fields = [("csrf", csrf.context("the login form has no CSRF token")?), ("token", TOKEN)];
        let answer = client.post(&url).header(header::COOKIE, browser).form(&fields).send().await?;
        Ok(Self { session: cookie(&answer.error_for_status()?)?, client, origin })
    }

    /// The page, after the one redirect with which a search goes to its only match.
    async fn get(&self, path: &str) -> Result<String> {
        let send = |path: &str| {
            let request = self.client.get(format!("{}{path}", self.origin));
            request.bearer_auth(TOKEN).header(header::COOKIE, &self.session).send()
        };
        let mut response = send(path).await?;
        if let Some(location) = response.headers().get(header::LOCATION) {
            response = send(location.to_str()?).await?;
        }
        Ok(response.error_for_status()?.text().await?)
    }
}

/// Prints each page's times, and returns the slowest answer of all in milliseconds.
pub async fn run(deployment: &Deployment<'_>, oldest: &Batch) -> Result<f64> {
    let (_server, _) = deployment.serve(ALL_ROLES).await?;
    let visitor = Visitor::log_in(format!("http://{}", deployment.api)).await?;
    let member = async |path: &str, name: &str| {
        let document: Value = serde_json::from_str(&visitor.get(path).await?)?;
        document[name].as_str().map(str::to_owned).with_context(|| format!("{path} has no {name}"))
    };
    let id = oldest.id(oldest.count / 2);
    let settled_at = member(&format!("/v1/operations/{id}"), "settled_at").await?;
    let cursor = member("/v1/operations", "next_cursor").await?;

    let (link, media_buy) = (format!("/console/operations/{TENANT}/"), format!("mb-{id}"));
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
        (format!("media_buy_id={media_buy}"), &id),
        (format!("purchase_order_ref={id}"), &id),
        ("purchase_order_ref=none".into(), NOTHING),
    ];
    let others = [
        (format!("/v1/operations/{id}"), completed),
        (format!("/v1/operations/{id}/history"), "evidence"),
        ("/v1/media-buys".into(), "media_buy_id"),
        ("/v1/reports/commitments".into(), "committed"),
        (format!("/v1/media-buys/{SELLER}/{media_buy}"), &id),
        ("/console".into(), SELLER),
        ("/console/operations".into(), &link),
        ("/console/operations?state=submitted".into(), "manual-"),
        (format!("{link}{id}"), &media_buy),
        (format!("/console/search?q={id}"), &media_buy),
        (format!("/console/search?q={media_buy}"), &media_buy),
        ("/console/search?q=zzz".into(), "No operation"),
        ("/console/search?q=no-such-order".into(), "No operation"),
        ("/console/media-buys".into(), "/console/media-buys/"),
        (format!("/console/media-buys/{TENANT}/{SELLER}/{media_buy}"), &link),
        ("/console/approvals".into(), "No order waits"),
        ("/console/money".into(), "/console/money.csv"),
        ("/console/events".into(), "Dead letters"),
        ("/metrics".into(), r#"state="submitted""#),
    ];
    let lists = lists.map(|(query, shows)| (format!("/v1/operations?{query}"), shows));

    let (mut rows, mut slowest) = (Vec::new(), 0.0_f64);
    for (path, shows) in lists.into_iter().chain(others) {
        let mut times = Vec::new();
        for _ in 0..if path == "/metrics" { 3 } else { TIMES } {
            if path == "/metrics" {
                tokio::time::sleep(BETWEEN_SCRAPES).await;
            }
            let once = repeat(1, async || {
                ensure!(visitor.get(&path).await?.contains(shows), "{path} does not show {shows}");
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
