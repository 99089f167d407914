//! `[[principals]]` and `[[sellers]]`.

use std::sync::Arc;

use adcp_ledger_core::{Callbacks, Directory, Error, Principal, Seller, Tenants};
use adcp_ledger_protocol::{
    Release,
    client::{AuthHeader, Credential, Endpoint, OAuth},
    signing::SigningKey,
};

use super::{Config, file};

impl Config {
    /// Every principal.
    pub fn principals(&self) -> Vec<Principal> {
        let principal = |entry: &file::Principal| Principal {
            id: entry.id.get_ref().clone(),
            tenants: self.within_listed(&entry.tenant.get_ref().0),
            role: entry.role,
            tokens: entry.token.as_ref().map(|tokens| tokens.get_ref().0.clone()).unwrap_or_default(),
            callback_urls: entry.callback_urls.iter().filter_map(|url| self.url(url, None).ok()).collect(),
        };
        self.file.principals.iter().map(principal).collect()
    }

    /// Every seller, with the key that signs requests to those that ask for it.
    pub fn sellers(&self, signing_key: Option<&Arc<SigningKey>>) -> Result<Vec<(Tenants, Seller)>, Error> {
        let seller =
            |entry: &file::Seller| Ok((entry.tenant.get_ref().0.clone(), self.seller(entry, signing_key)?));
        self.file.sellers.iter().map(seller).collect()
    }

    /// Reads every principal's tokens.
    pub fn check_tokens(&self) -> Result<(), Error> {
        for tokens in self.file.principals.iter().flat_map(|principal| &principal.token) {
            tokens.get_ref().0.iter().try_for_each(|token| self.reveal(tokens, token).map(drop))?;
        }
        Ok(())
    }

    /// Reads the sellers' credentials, and says whether any is used. A process that only receives
    /// calls a seller for one thing: to discover its keys.
    pub fn check_credentials(&self, only_receives: bool) -> Result<bool, Error> {
        let discovers = |it: &&file::Seller| {
            it.jwks_url.is_none() && it.callbacks.unwrap_or_default() == Callbacks::Rfc9421
        };
        let called: Vec<_> = self.file.sellers.iter().filter(|it| !only_receives || discovers(it)).collect();
        called.iter().try_for_each(|entry| self.check_credential(entry))?;
        Ok(!called.is_empty())
    }

    /// Reads the credential of the one seller that a tenant knows by this id.
    pub fn check_credential_of(&self, tenant: &str, seller: &str) -> Result<(), Error> {
        let named = self.file.sellers.iter().filter(|entry| entry.id.get_ref() == seller);
        let entry = Tenants::pick(named.map(|entry| (&entry.tenant.get_ref().0, entry)), tenant);
        entry.map_or(Ok(()), |entry| self.check_credential(entry))
    }

    fn check_credential(&self, entry: &file::Seller) -> Result<(), Error> {
        let secret = entry.token.as_ref().or(entry.oauth.as_ref().map(|oauth| &oauth.client_secret));
        secret
            .into_iter()
            .chain(entry.headers.values())
            .try_for_each(|it| self.reveal(it, it.get_ref()).map(drop))
    }

    pub(super) fn check_directory(&self) -> Result<(), Error> {
        for url in self.file.principals.iter().flat_map(|principal| &principal.callback_urls) {
            self.url(url, None)?;
        }
        let (principals, sellers) = (self.principals(), self.sellers(None)?);
        let fault = |p: usize, s: usize| Directory::new(principals[..p].into(), sellers[..s].into()).err();
        if fault(principals.len(), sellers.len()).is_none() {
            return Ok(());
        }
        // The entry at fault is the last of the shortest list that is refused.
        let principals =
            self.file.principals.iter().zip(1..).map(|(it, n)| (&it.id, &it.tenant, fault(n, 0)));
        let sellers = self.file.sellers.iter().zip(1..).map(|(it, n)| (&it.id, &it.tenant, fault(0, n)));
        match principals.chain(sellers).find_map(|(id, tenant, why)| Some((id, tenant, why?.to_string()))) {
            Some((_, tenant, why)) if why.starts_with("the tenant") => Err(self.source.error(tenant, why)),
            Some((id, _, why)) => Err(self.source.error(id, why)),
            None => Ok(()),
        }
    }

    fn seller(&self, entry: &file::Seller, signing_key: Option<&Arc<SigningKey>>) -> Result<Seller, Error> {
        let url = |setting| self.url(setting, entry.allow_http);
        let mut seller = Seller::new(entry.id.get_ref(), url(&entry.url)?);
        let endpoint = &mut seller.endpoint;
        endpoint.credential = match (&entry.token, &entry.oauth) {
            (Some(token), Some(_)) => {
                return Err(self.source.error(token, "cannot go with `oauth`: remove one"));
            }
            (Some(token), None) => Credential::Token(token.get_ref().clone()),
            (None, Some(oauth)) => Credential::OAuth(OAuth {
                token_url: url(&oauth.token_url)?,
                client_id: oauth.client_id.clone(),
                client_secret: oauth.client_secret.get_ref().clone(),
                scope: oauth.scope.clone(),
                resource: oauth.resource.clone(),
                audience: oauth.audience.clone(),
            }),
            (None, None) => Credential::None,
        };
        endpoint.transport = entry.protocol.unwrap_or_default();
        endpoint.auth_header = entry.auth_header.unwrap_or_default();
        let version = entry.adcp_version.clone().unwrap_or_default();
        (endpoint.release, endpoint.prerelease) = (version.release, version.prerelease);
        let token_header = match (&endpoint.credential, endpoint.auth_header) {
            (Credential::None, _) => "",
            (_, AuthHeader::Authorization) => "authorization",
            (_, AuthHeader::XAdcpAuth) => "x-adcp-auth",
        };
        for (name, secret) in &entry.headers {
            let is_free =
                |name: &_| name != token_header && endpoint.headers.iter().all(|(other, _)| other != name);
            let why = "is not a header's name, or is one that is already sent";
            let name =
                Endpoint::header_name(name).filter(is_free).ok_or_else(|| self.source.error(secret, why))?;
            endpoint.headers.push((name, secret.get_ref().clone()));
        }
        endpoint.timeout = entry.timeout.map_or(endpoint.timeout, |it| it.0);
        endpoint.signing_key = signing_key.cloned();
        seller.accounts = entry.accounts.clone();
        seller.currency = entry.currency;
        seller.callbacks = entry.callbacks.unwrap_or_default();
        seller.jwks_url = entry.jwks_url.as_ref().map(url).transpose()?;
        seller.publishers = entry.publishers.iter().map(url).collect::<Result<_, _>>()?;
        seller.serializes_terminal_writes = entry.serializes_terminal_writes;
        seller.trust_replay = entry.trust_replay;
        seller.poll_interval = entry.poll_interval.map_or(seller.poll_interval, |it| it.0);
        seller.resend_window = entry.resend_window.map(|it| it.0);
        seller.review_after = entry.review_after.map_or(seller.review_after, |it| it.0);
        seller.pause_ttl = entry.pause_ttl.map_or(seller.pause_ttl, |it| it.0);
        if let Some(rate) = entry.rate.as_ref().filter(|rate| !(0.01..=1e6).contains(rate.get_ref())) {
            return Err(self.source.error(rate, "expected a number of calls a second, from 0.01 to 1000000"));
        }
        seller.rate = entry.rate.as_ref().map(|rate| *rate.get_ref());
        seller.concurrency = entry.concurrency.map_or(seller.concurrency, |it| it.0 as usize);
        if let Some(setting) = &entry.pass_through {
            if let Some(write) = setting.get_ref().iter().find(|tool| Release::default().tool(tool).is_some())
            {
                return Err(self
                    .source
                    .error(setting, format!("{write} is a write, which only the ledger may send")));
            }
            seller.pass_through = setting.get_ref().clone();
        }
        Ok(seller)
    }
}
