//! Hosts outside the tailnet: wake webhooks, and Telegram and Cairn, which some networks reach only through a proxy.

pub mod secret;
pub mod telegram;

use reqwest::{Client, ClientBuilder, NoProxy, Proxy, Url};
use tokio::sync::OnceCell;

/// The variable that names a proxy for this address, and its value. Plain HTTP would show the proxy a token.
fn proxy_for(url: &Url) -> Option<(&'static str, String)> {
    let names = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
    let set = |name| Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?));
    names.into_iter().find_map(set).filter(|_| url.scheme() == "https")
}

/// An error never has the proxy's address, which may hold a password.
pub async fn proxied_client(url: &Url) -> Result<&'static Client, String> {
    static PROXIED: OnceCell<Client> = OnceCell::const_new();
    let Some((variable, address)) = proxy_for(url) else { return direct_client(url).await };
    let build = || async {
        let proxy = Proxy::https(address)?.no_proxy(NoProxy::from_env());
        client_builder().proxy(proxy).build()
    };
    PROXIED.get_or_try_init(build).await.map_err(|_| format!("{variable} is not the address of a proxy"))
}

pub fn network_fault(url: &Url, error: &reqwest::Error) -> String {
    match proxy_for(url) {
        Some((variable, _)) => format!("{}, with the proxy in {variable}", network_code(error)),
        None => network_code(error).into(),
    }
}

pub(crate) fn client_builder() -> ClientBuilder {
    tailpost_tailnet::http_client().user_agent(concat!("tailpost/", env!("CARGO_PKG_VERSION")))
}

/// The client for hosts outside the tailnet. Only HTTPS pays for loading the system's roots.
pub async fn direct_client(url: &Url) -> Result<&'static Client, String> {
    static PLAIN: OnceCell<Client> = OnceCell::const_new();
    static SECURE: OnceCell<Client> = OnceCell::const_new();
    let builder = client_builder();
    let (cell, builder) = match url.scheme() {
        "https" => (&SECURE, builder),
        "http" => (&PLAIN, builder.tls_certs_only([])),
        _ => return Err("url_invalid".into()),
    };
    cell.get_or_try_init(|| async { builder.build() }).await.map_err(|_| "tls_error".into())
}

pub fn network_code(error: &reqwest::Error) -> &'static str {
    // `io::Error::source` skips the error that it wraps, which is where rustls's is.
    fn next<'a>(
        error: &&'a (dyn std::error::Error + 'static),
    ) -> Option<&'a (dyn std::error::Error + 'static)> {
        match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
            Some(inner) => Some(inner),
            None => error.source(),
        }
    }
    match () {
        () if error.is_timeout() => "timeout",
        () if std::iter::successors(Some(error as _), next)
            .any(<dyn std::error::Error>::is::<rustls::Error>) =>
        {
            "tls_error"
        }
        () if error.is_connect() => "connect_failed",
        () => "connection_broken",
    }
}
