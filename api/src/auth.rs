//! Who is calling, and for which tenant.

use std::sync::Arc;

use adcp_ledger_core::{Caller, Error, Principal, Role, Tenants};
use axum::{
    extract::FromRequestParts,
    http::{HeaderValue, StatusCode, header, request::Parts},
};

use crate::{app::App, problem::Problem};

/// An authenticated principal, and the tenant that it named. Handlers take it first, so that
/// nothing else of a stranger's request is read.
pub(crate) struct Auth {
    pub(crate) principal: Arc<Principal>,
    pub(crate) tenant: Option<String>,
}

impl Auth {
    /// The principal acting for one tenant.
    pub(crate) fn caller(&self) -> Result<Caller, Problem> {
        self.principal.caller(self.tenant.as_deref()).map_err(|error| match error {
            Error::Invalid(_) => {
                let detail = "name one of this principal's tenants in the X-Tenant header";
                Problem::new(StatusCode::BAD_REQUEST, "tenant_required", detail)
            }
            error => error.into(),
        })
    }

    /// The same, if it has at least this role.
    pub(crate) fn acting_as(&self, role: Role) -> Result<Caller, Problem> {
        let caller = self.caller()?;
        caller.require(role)?;
        Ok(caller)
    }

    /// What a list covers: the tenant named, or else all of the principal's.
    pub(crate) fn tenants(&self) -> Result<Tenants, Problem> {
        match self.tenant {
            Some(_) => Ok(Tenants::one(self.caller()?.tenant)),
            None => Ok(self.principal.tenants.clone()),
        }
    }
}

impl FromRequestParts<App> for Auth {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Problem> {
        let token = parts.headers.get(header::AUTHORIZATION).and_then(bearer_token);
        let principal = token.and_then(|token| app.directory.authenticate(token)).ok_or_else(|| {
            let detail = "send a principal's token as `Authorization: Bearer TOKEN`";
            Problem::new(StatusCode::UNAUTHORIZED, "unauthenticated", detail)
        })?;
        // Two headers join into a name that no tenant has, so neither is picked by chance.
        let named = parts.headers.get_all("x-tenant").iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        Ok(Self { principal, tenant: named.map(String::from).reduce(|first, next| first + "," + &next) })
    }
}

fn bearer_token(header: &HeaderValue) -> Option<&str> {
    let (scheme, token) = std::str::from_utf8(header.as_bytes()).ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}
