//! `[[limits]]`.

use adcp_ledger_core::{Currency, Decimal, Error, Finding, Limit, Role, Tenants, rules::money::number};
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::Spanned;

use super::{Config, values::TenantList};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[limits]] table")]
pub struct Entry {
    tenant: Spanned<TenantList>,
    principal: Option<Spanned<String>>,
    seller: Option<Spanned<String>>,
    account: Option<String>,
    currency: Currency,
    per_day: Option<Amount>,
    per_month: Option<Amount>,
    approve_above: Option<Amount>,
    timezone: Option<Spanned<String>>,
}

#[derive(Clone, Copy, Deserialize)]
struct Amount(#[serde(with = "number")] Decimal);

impl Config {
    /// Every limit.
    pub fn limits(&self) -> Result<Vec<(Tenants, Limit)>, Error> {
        self.file
            .limits
            .iter()
            .map(|entry| Ok((entry.tenant.get_ref().0.clone(), self.limit(entry)?)))
            .collect()
    }

    fn limit(&self, entry: &Entry) -> Result<Limit, Error> {
        let mut limit = Limit::new(entry.currency);
        [limit.per_day, limit.per_month, limit.approve_above] =
            [entry.per_day, entry.per_month, entry.approve_above].map(|amount| amount.map(|it| it.0));
        [limit.principal, limit.seller] =
            [&entry.principal, &entry.seller].map(|name| name.as_ref().map(|it| it.get_ref().clone()));
        limit.account.clone_from(&entry.account);
        if let Some(name) = &entry.timezone {
            let expected = r#"expected an IANA time zone, such as "Europe/Paris""#;
            limit.timezone = TimeZone::get(name.get_ref()).map_err(|_| self.source.error(name, expected))?;
        }
        if limit.per_day.or(limit.per_month).or(limit.approve_above).is_none() {
            return Err(self
                .source
                .error(&entry.tenant, "a limit needs `per_day`, `per_month` or `approve_above`"));
        }
        Ok(limit)
    }

    /// What the limits leave uncovered, and what in them can have no effect or only an unwanted one.
    pub fn check_limits(&self) -> Result<Vec<Finding>, Error> {
        let (limits, principals, sellers) = (self.limits()?, self.principals(), self.sellers(None)?);
        // A tenant that no entry names stands for all such.
        let lists = limits.iter().map(|it| &it.0).chain(sellers.iter().map(|it| &it.0));
        let lists = lists.chain(principals.iter().map(|it| &it.tenants));
        let mut tenants: Vec<_> = lists.flat_map(Tenants::names).map(String::as_str).chain(["*"]).collect();
        tenants.sort_unstable();
        tenants.dedup();

        let (mut uncovered, mut unpriced, mut unapproved) = (Vec::new(), Vec::new(), Vec::new());
        let mut is_used = vec![false; limits.len()];
        for tenant in tenants {
            let own = || principals.iter().filter(|it| it.role >= Role::Buyer && it.tenants.contains(tenant));
            let pairs = own().flat_map(|buyer| sellers.iter().map(move |entry| (buyer, entry)));
            for (buyer, (_, seller)) in pairs.filter(|(_, (tenants, _))| tenants.contains(tenant)) {
                let mut reaching = Vec::new();
                for ((tenants, limit), is_used) in limits.iter().zip(&mut is_used) {
                    if tenants.contains(tenant) && limit.reaches(&buyer.id, &seller.id) {
                        *is_used = true;
                        reaching.push(limit);
                    }
                }
                let caps = |account: Option<&String>| {
                    let covering =
                        reaching.iter().filter(|it| it.account.is_none() || it.account.as_ref() == account);
                    covering.filter_map(|it| it.per_day.or(it.per_month)).next().is_some()
                };
                if !seller.accounts.as_ref().map_or(caps(None), |all| all.iter().all(|id| caps(Some(id)))) {
                    uncovered.push(format!("{} for {tenant}", buyer.id));
                }
                if !reaching.is_empty() && seller.currency.is_none() {
                    unpriced.push(seller.id.clone());
                }
                let has_approver = own().any(|it| it.role == Role::Operator && it.id != buyer.id);
                // Where there are buyers, an operator is taken to be their approver, who stages nothing.
                let stages = buyer.role == Role::Buyer || own().all(|it| it.role == Role::Operator);
                if stages && !has_approver && reaching.iter().any(|it| it.approve_above.is_some()) {
                    unapproved.push(format!("{} for {tenant}", buyer.id));
                }
            }
        }
        let idle =
            (1..).zip(is_used).filter(|(_, is_used)| !is_used).map(|(place, _)| format!("number {place}"));
        let warnings = [
            (
                uncovered,
                "no daily or monthly limit covers all writes of",
                "Add [[limits]], so that a runaway agent is stopped.",
            ),
            (
                idle.collect(),
                "no buyer and seller match [[limits]]",
                "Correct its tenant, principal or seller.",
            ),
            (
                unpriced,
                "a budget that names no currency will wait for approval at",
                "Give that seller a `currency`.",
            ),
            (unapproved, "nobody can approve the writes of", "Add another principal with the operator role."),
        ];
        let findings =
            warnings.into_iter().filter(|(names, ..)| !names.is_empty()).map(|(mut names, what, remedy)| {
                names.sort_unstable();
                names.dedup();
                Finding::warning("limits", format!("{what} {}", names.join(", ")), remedy)
            });
        let findings: Vec<_> = findings.collect();
        Ok(if findings.is_empty() { vec![Finding::ok("limits", "every buyer is covered")] } else { findings })
    }
}
