//! The process's two HTTP clients.

use std::{net::SocketAddr, sync::LazyLock, time::Duration};

use reqwest::{
    Client, ClientBuilder,
    dns::{Addrs, Name, Resolve, Resolving},
};

use super::{FetchError, is_reserved};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The client for URLs that the operator configured. It never follows a redirect or repeats a request,
/// since either could send a write twice.
pub fn http_client() -> Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| build(|builder| builder));
    CLIENT.clone()
}

/// The client for URLs that a seller supplied. A proxy would resolve names itself, past the guard. An IP
/// literal reaches no resolver, so the caller checks it.
pub(super) fn guarded_client() -> Client {
    static CLIENT: LazyLock<Client> =
        LazyLock::new(|| build(|builder| builder.https_only(true).no_proxy().dns_resolver(PublicResolver)));
    CLIENT.clone()
}

fn build(adjust: fn(ClientBuilder) -> ClientBuilder) -> Client {
    let builder = || {
        adjust(Client::builder())
            .user_agent(concat!("adcp-ledger/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
    };
    builder().build().unwrap_or_else(|error| {
        tracing::warn!(cause = %FetchError::from(error), "no CA certificates could be loaded, so HTTPS will fail");
        builder().tls_certs_only([]).build().expect("a client that trusts nobody needs nothing from the system")
    })
}

/// Hands the connector only public addresses, so there is no second lookup for a name to answer differently.
struct PublicResolver;

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let public: Vec<SocketAddr> = found.filter(|address| !is_reserved(address.ip())).collect();
            if public.is_empty() {
                return Err(FetchError::ReservedAddress.into());
            }
            Ok(Box::new(public.into_iter()) as Addrs)
        })
    }
}
