//! An [`Authorizer`] over a fixed list of principals and sellers, which can be replaced while it runs.

use std::sync::{Arc, PoisonError, RwLock};

use adcp_ledger_protocol::Secret;
use async_trait::async_trait;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use url::Url;

use super::access::{Access, AccessError, Authorizer};
use crate::{
    Error,
    rules::money::Limit,
    rules::parties::{Caller, NAME_RULE, Role, Seller, is_name},
};

/// The tenants that an entry is for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Tenants {
    /// Any tenant.
    All,
    /// These.
    Named(Vec<String>),
}

impl Tenants {
    /// Exactly one.
    pub fn one(tenant: impl Into<String>) -> Self {
        Self::Named(vec![tenant.into()])
    }

    /// Whether `tenant` is among them.
    pub fn contains(&self, tenant: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|name| name == tenant),
        }
    }

    /// Those that are named, which for [`All`](Self::All) is none.
    pub fn names(&self) -> &[String] {
        match self {
            Self::All => &[],
            Self::Named(names) => names,
        }
    }

    /// The tenant, if there is exactly one.
    pub fn only(&self) -> Option<&str> {
        match self {
            Self::Named(names) if names.len() == 1 => Some(&names[0]),
            _ => None,
        }
    }

    /// Of several entries, the one for `tenant`: its own before a list, and a list before `*`.
    pub fn pick<'a, T>(entries: impl IntoIterator<Item = (&'a Self, T)>, tenant: &str) -> Option<T> {
        let matching = entries.into_iter().filter(|(tenants, _)| tenants.contains(tenant));
        matching.min_by_key(|(tenants, _)| tenants.breadth()).map(|(_, entry)| entry)
    }

    /// Whether some tenant would have no way to choose between two entries.
    pub fn is_ambiguous_with(&self, other: &Self) -> bool {
        match self {
            _ if self.breadth() != other.breadth() => false,
            Self::All => true,
            Self::Named(names) => names.iter().any(|name| other.contains(name)),
        }
    }

    fn breadth(&self) -> usize {
        match self {
            Self::Named(names) => names.len().min(2),
            Self::All => 3,
        }
    }
}

/// Someone who may call the ledger.
#[derive(Debug, Clone)]
pub struct Principal {
    /// Its stable id.
    pub id: String,
    /// Whom it may act for.
    pub tenants: Tenants,
    /// What it may do.
    pub role: Role,
    /// Its API tokens. Any of them will do, so that one can be rotated.
    pub tokens: Vec<Secret>,
    /// Where the gateway may call it back: at these URLs, and below them.
    pub callback_urls: Vec<Url>,
}

impl Principal {
    /// A principal with no API token.
    pub fn new(id: impl Into<String>, tenants: Tenants, role: Role) -> Self {
        Self { id: id.into(), tenants, role, tokens: Vec::new(), callback_urls: Vec::new() }
    }

    /// Whether `url` is one of its `callback_urls`, or below one by whole steps of the path.
    pub fn may_be_called_at(&self, url: &Url) -> bool {
        // A server that decodes these before it resolves `..` would leave the listed path.
        let path = url.path().to_ascii_lowercase();
        let is_plain = !["%2f", "%5c", "%25", "..;"].iter().any(|escape| path.contains(escape));
        let is_below = |listed: &Url| {
            let rest = url.path().strip_prefix(listed.path().trim_end_matches('/'));
            listed.origin() == url.origin()
                && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        is_plain
            && url.username().is_empty()
            && url.password().is_none()
            && self.callback_urls.iter().any(is_below)
    }

    /// This principal acting for `tenant`, which may be left out if it has only one.
    pub fn caller(&self, tenant: Option<&str>) -> Result<Caller, Error> {
        match tenant.or(self.tenants.only()) {
            None => Err(Error::invalid("", "this principal has several tenants: name one")),
            Some(tenant) if !is_name(tenant) => Err(Error::invalid("", format!("a tenant {NAME_RULE}"))),
            Some(tenant) if self.tenants.contains(tenant) => Ok(Caller::new(&self.id, tenant, self.role)),
            Some(_) => Err(Error::Forbidden("this principal does not act for that tenant".into())),
        }
    }
}

/// The configured principals, sellers and limits.
pub struct Directory {
    entries: RwLock<Arc<Entries>>,
    limits: RwLock<Vec<(Tenants, Limit)>>,
}

struct Entries {
    principals: Vec<Arc<Principal>>,
    sellers: Vec<(Tenants, Arc<Seller>)>,
}

impl Directory {
    /// Checks that ids are usable and that no entry is ambiguous.
    pub fn new(principals: Vec<Principal>, sellers: Vec<(Tenants, Seller)>) -> Result<Self, Error> {
        Ok(Self { entries: RwLock::new(Entries::checked(principals, sellers)?), limits: RwLock::default() })
    }

    /// Replaces every principal and seller at once. After an error the old ones stay.
    pub fn replace(&self, principals: Vec<Principal>, sellers: Vec<(Tenants, Seller)>) -> Result<(), Error> {
        let entries = Entries::checked(principals, sellers)?;
        *self.entries.write().unwrap_or_else(PoisonError::into_inner) = entries;
        Ok(())
    }

    /// Replaces every limit. An entry for several tenants gives each its own.
    pub fn set_limits(&self, limits: Vec<(Tenants, Limit)>) {
        *self.limits.write().unwrap_or_else(PoisonError::into_inner) = limits;
    }

    /// The principal that holds this token. Every token is compared, each in constant time.
    pub fn authenticate(&self, token: &str) -> Option<Arc<Principal>> {
        let offered = Sha256::digest(token);
        let mut holder = None;
        for principal in &self.entries().principals {
            for known in principal.tokens.iter().filter_map(|token| token.reveal().ok()) {
                if Sha256::digest(known.as_bytes()).ct_eq(&offered).into() {
                    holder.get_or_insert_with(|| principal.clone());
                }
            }
        }
        holder
    }

    /// Every principal.
    pub fn principals(&self) -> Vec<Arc<Principal>> {
        self.entries().principals.clone()
    }

    /// Every seller entry.
    pub fn sellers(&self) -> Vec<(Tenants, Arc<Seller>)> {
        self.entries().sellers.clone()
    }

    fn entries(&self) -> Arc<Entries> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Entries {
    fn checked(principals: Vec<Principal>, sellers: Vec<(Tenants, Seller)>) -> Result<Arc<Self>, Error> {
        let wrong = |message: String| Err(Error::Config(message));
        let tenant_lists =
            principals.iter().map(|it| &it.tenants).chain(sellers.iter().map(|(tenants, _)| tenants));
        for tenants in tenant_lists {
            if let Tenants::Named(names) = tenants
                && let Some(name) = names.iter().find(|name| !is_name(name))
            {
                return wrong(format!("the tenant {name:?} {NAME_RULE}"));
            }
        }
        let mut tokens = std::collections::HashMap::new();
        for (index, principal) in principals.iter().enumerate() {
            if principals[..index].iter().any(|earlier| earlier.id == principal.id) {
                return wrong(format!("there are two principals with the id {:?}", principal.id));
            }
            for token in principal.tokens.iter().filter_map(|token| token.reveal().ok()) {
                if let Some(other) =
                    tokens.insert(token, &principal.id).filter(|other| **other != principal.id)
                {
                    return wrong(format!(
                        "the principals {other:?} and {:?} have the same token",
                        principal.id
                    ));
                }
            }
        }
        for (index, (tenants, seller)) in sellers.iter().enumerate() {
            if !is_name(&seller.id) {
                return wrong(format!("the seller id {:?} {NAME_RULE}", seller.id));
            }
            if sellers[..index]
                .iter()
                .any(|(others, other)| other.id == seller.id && others.is_ambiguous_with(tenants))
            {
                return wrong(format!("the seller {:?} is configured twice for one tenant", seller.id));
            }
        }
        let principals = principals.into_iter().map(Arc::new).collect();
        let entry = |(tenants, seller): (Tenants, Seller)| {
            let is_shared = tenants.only().is_none();
            (tenants, Arc::new(Seller { is_shared, ..seller }))
        };
        let sellers = sellers.into_iter().map(entry).collect();
        Ok(Arc::new(Self { principals, sellers }))
    }
}

#[async_trait]
impl Authorizer for Directory {
    async fn authorize(&self, access: Access<'_>) -> Result<Arc<Seller>, AccessError> {
        let may_buy = |it: &Arc<Principal>| {
            (access.is_watch || it.id == access.principal)
                && (access.is_follow_up || it.role >= Role::Buyer)
                && it.tenants.contains(access.tenant)
        };
        if !self.entries().principals.iter().any(may_buy) {
            return Err(AccessError::Denied("the principal may not buy for this tenant".into()));
        }
        let seller = self.timings(access.tenant, access.seller).ok_or(AccessError::UnknownSeller)?;
        if let Some(allowed) = &seller.accounts
            && !access.accounts.iter().all(|account| allowed.iter().any(|id| account["account_id"] == **id))
        {
            return Err(AccessError::Denied(
                "the request's account_id is not among the seller's `accounts`".into(),
            ));
        }
        Ok(seller)
    }

    async fn limits(&self, tenant: &str) -> Result<Vec<Limit>, AccessError> {
        let limits = self.limits.read().unwrap_or_else(PoisonError::into_inner);
        Ok(limits
            .iter()
            .filter(|(tenants, _)| tenants.contains(tenant))
            .map(|(_, limit)| limit.clone())
            .collect())
    }

    fn limited_tenants(&self) -> Vec<String> {
        let limits = self.limits.read().unwrap_or_else(PoisonError::into_inner);
        limits.iter().flat_map(|(tenants, _)| tenants.names()).cloned().collect()
    }

    fn spelling(&self, tenant: &str) -> Option<String> {
        let entries = self.entries();
        let lists =
            entries.principals.iter().map(|it| &it.tenants).chain(entries.sellers.iter().map(|(it, _)| it));
        let alike =
            lists.flat_map(|tenants| tenants.names()).filter(|name| name.eq_ignore_ascii_case(tenant));
        alike.max_by_key(|name| *name == tenant).cloned()
    }

    fn serves(&self, tenant: &str) -> bool {
        let entries = self.entries();
        entries.principals.iter().any(|it| it.tenants.contains(tenant))
            && entries.sellers.iter().any(|(tenants, _)| tenants.contains(tenant))
    }

    fn timings(&self, tenant: &str, seller: &str) -> Option<Arc<Seller>> {
        let entries = self.entries();
        let named = entries.sellers.iter().filter(|(_, entry)| entry.id == seller);
        Tenants::pick(named.map(|(tenants, entry)| (tenants, entry)), tenant).cloned()
    }
}
