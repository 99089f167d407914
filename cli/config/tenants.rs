//! `tenants`: the names that a deployment serves, so that a typo cannot make a new tenant.

use adcp_ledger_core::{Error, Finding, Tenants};

use super::Config;

impl Config {
    /// What a principal's `tenant` comes to: under a list, `"*"` stands for the listed ones.
    pub(super) fn within_listed(&self, tenants: &Tenants) -> Tenants {
        match (tenants, &self.file.tenants) {
            (Tenants::All, Some(listed)) => listed.get_ref().0.clone(),
            _ => tenants.clone(),
        }
    }

    pub(super) fn check_tenants(&self) -> Result<(), Error> {
        let file = &self.file;
        let settings = (file.tenants.iter())
            .chain(file.principals.iter().map(|it| &it.tenant))
            .chain(file.sellers.iter().map(|it| &it.tenant))
            .chain(file.sinks.iter().map(|it| &it.tenant));
        let (listed, mut known) = (self.within_listed(&Tenants::All), std::collections::HashMap::new());
        for setting in settings {
            let Tenants::Named(names) = &setting.get_ref().0 else { continue };
            for name in names {
                let first = *known.entry(name.to_ascii_lowercase()).or_insert(name);
                if first != name {
                    return Err(self
                        .source
                        .error(setting, format!("{name:?} differs from {first:?} only by case")));
                }
                if !listed.contains(name) {
                    return Err(self.source.error(setting, format!("{name:?} is not among `tenants`")));
                }
            }
        }
        Ok(())
    }

    /// Whether a mistyped tenant would be refused.
    pub fn tenants_finding(&self) -> Finding {
        let may_invent = self.principals().into_iter().find(|principal| principal.tenants == Tenants::All);
        match may_invent {
            Some(principal) if self.file.sellers.iter().any(|it| it.tenant.get_ref().0 == Tenants::All) => {
                Finding::warning(
                    "tenants",
                    format!(
                        "any name is accepted from {}, so a typo makes a new tenant, which can buy an order again",
                        principal.id
                    ),
                    "List the tenants at the top of the file: tenants = [\"acme\", \"globex\"].",
                )
            }
            _ => Finding::ok("tenants", "only the named ones can buy"),
        }
    }
}
