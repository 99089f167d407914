//! `doctor`: every check, each failure with its remedy. Sellers are only read from.

mod books;
mod seller;

use std::time::Duration;

use adcp_ledger_core::{Error, Finding, Health, Ledger, Tenants};
use adcp_ledger_protocol::net::http_client;
use futures_util::{StreamExt, stream};
use serde_json::json;
use url::Url;

use crate::{
    args::Global,
    config::{Config, Keys},
    exit::Exit,
    output::{Output, Style, count},
    session::Database,
};

const SELLERS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Doctor {
    /// Check only this seller, of the sellers
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// Leave out the pass over every stored operation
    #[arg(long)]
    quick: bool,
}

/// Findings, printed as they come.
struct Report<'a> {
    out: &'a Output,
    sections: Vec<(String, Vec<Finding>)>,
}

impl Doctor {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let mut report = Report { out, sections: Vec::new() };
        let config = match Config::load(&global.config) {
            Ok(config) => config,
            Err(error) => {
                report.add("Configuration", vec![Finding::failure("file", error, "Correct the file.")])?;
                return report.finish();
            }
        };
        let signer = config.signing_keys().unwrap_or_default().into_iter().next();
        let mut sellers = config.sellers(signer.as_ref())?;
        let mut findings = configuration(&config, sellers.len());
        if let Some(id) = &self.seller {
            sellers.retain(|(_, seller)| seller.id == *id);
            if sellers.is_empty() {
                return Err(Error::Config(format!("there is no seller {id:?}")).into());
            }
        }
        findings.extend(config.check_limits()?);
        let public_url = config.public_url()?;
        findings.push(receiver(public_url.as_ref()).await);
        report.add("Configuration", findings)?;

        let database = Database::open(&config, Keys::Needed, None).await;
        let findings = match &database {
            Err(error) => vec![Finding::failure(
                "settings",
                format!("{error:#}"),
                "Correct that, and run doctor again.",
            )],
            Ok(database) => database.ledger.admin().check_database().await.unwrap_or_else(|error| {
                vec![Finding::failure("connection", error, "Start the database, or correct database.url.")]
            }),
        };
        let is_readable = findings.iter().any(|it| it.check == "schema" && it.health == Health::Ok);
        report.add("Database", findings)?;

        let checks = sellers.iter().map(async |(tenants, seller)| {
            let whose =
                if let Tenants::Named(names) = tenants { names.join(", ") } else { "every tenant".into() };
            (format!("Seller {} of {whose}", seller.id), seller::check(seller, public_url.as_ref()).await)
        });
        let mut checks = stream::iter(checks).buffered(SELLERS_AT_ONCE);
        while let Some((title, findings)) = checks.next().await {
            report.add(&title, findings)?;
        }

        if let Some(database) = database.as_ref().ok().filter(|_| is_readable) {
            let findings = self.ledger(&database.ledger).await.unwrap_or_else(|error| {
                vec![Finding::failure(
                    "invariants",
                    error,
                    "Correct the database's fault, and run doctor again.",
                )]
            });
            report.add("Ledger", findings)?;
        }
        report.finish()
    }

    async fn ledger(&self, ledger: &Ledger) -> Result<Vec<Finding>, Error> {
        let mut findings = if self.quick { Vec::new() } else { ledger.admin().check_invariants().await? };
        findings.extend(ledger.admin().check_backlog().await?);
        Ok(findings)
    }
}

fn configuration(config: &Config, sellers: usize) -> Vec<Finding> {
    let principals = config.principals().len();
    let entries = format!("{}, {}", count(principals as u64, "principal"), count(sellers as u64, "seller"));
    let mut findings = vec![match principals.min(sellers) {
        0 => {
            Finding::warning("file", entries, "Add [[principals]] and [[sellers]], or nothing can be bought.")
        }
        _ => Finding::ok("file", entries),
    }];
    findings.extend(
        config.check_tokens().err().map(|error| Finding::failure("API tokens", error, seller::SET_IT)),
    );
    findings.push(config.tenants_finding());
    let pem = "Give it a PKCS#8 key, as from `openssl genpkey -algorithm ed25519`.";
    findings.extend(config.signing_keys().err().map(|error| Finding::failure("signing key", error, pem)));
    findings.push(match config.check_sink_secrets() {
        Ok(0) => Finding::ok("sinks", "none, so events wait to be claimed"),
        Ok(sinks) => Finding::ok("sinks", format!("{}; nothing was sent", count(sinks as u64, "sink"))),
        Err(error) => Finding::failure("sinks", error, "Correct that entry or its secret."),
    });
    findings
}

/// A receiver answers a GET of any callback path with 405, and stores nothing.
async fn receiver(public_url: Option<&Url>) -> Finding {
    let Some(url) = public_url else {
        return Finding::ok("receiver", "there is no public_url, so the ledger only polls");
    };
    let probe = format!("{}/adcp/webhook/doctor/doctor/doctor", url.as_str().trim_end_matches('/'));
    let answer = http_client().get(probe).timeout(Duration::from_secs(5)).send().await;
    let place = format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
    let remedy = "Run `adcp-ledger serve`, and route public_url to receiver.listen. Until then buys settle by polling.";
    match answer.map(|answer| answer.status().as_u16()) {
        Ok(405) => Finding::ok("receiver", format!("answers at {place}")),
        Ok(status) => {
            Finding::warning("receiver", format!("something else answers {status} at {place}"), remedy)
        }
        Err(_) => Finding::warning("receiver", format!("nothing answers at {place}"), remedy),
    }
}

impl Report<'_> {
    fn add(&mut self, title: &str, findings: Vec<Finding>) -> std::io::Result<()> {
        let out = self.out;
        if !out.json {
            out.line(out.paint(Style::Bold, title))?;
            for finding in &findings {
                let mark = match finding.health {
                    Health::Ok => out.paint(Style::Green, "ok  "),
                    Health::Warning => out.paint(Style::Yellow, "warn"),
                    Health::Failure => out.paint(Style::Red, "FAIL"),
                };
                out.line(format_args!(
                    "  {mark}  {:14}  {}",
                    finding.check,
                    out.paint(Style::Plain, &finding.detail)
                ))?;
                for remedy in finding.remedy.iter().flat_map(|remedy| remedy.lines()) {
                    out.line(format_args!("{:24}{}", "", out.paint(Style::Cyan, remedy)))?;
                }
            }
            out.line("")?;
        }
        self.sections.push((title.into(), findings));
        Ok(())
    }

    fn finish(self) -> anyhow::Result<Exit> {
        let all = || self.sections.iter().flat_map(|(_, findings)| findings);
        let [failures, warnings] = [Health::Failure, Health::Warning]
            .map(|health| all().filter(|it| it.health == health).count() as u64);
        let sections: Vec<_> = self
            .sections
            .iter()
            .map(|(title, findings)| json!({"title": title, "findings": findings}))
            .collect();
        let sentence = format!("{}, {}.", count(failures, "failure"), count(warnings, "warning"));
        self.out.either(&json!({"ok": failures == 0, "sections": sections}), sentence)?;
        Ok(if failures == 0 { Exit::Success } else { Exit::Failure })
    }
}
