//! The client for Telegram and Cairn, which some networks reach only through a proxy.

use reqwest::{Client, NoProxy, Proxy, Url};
use tokio::sync::OnceCell;

use crate::wake::webhook::{self, network_code};

/// The variable that names a proxy for this address, and its value. Plain HTTP would show the proxy a token.
fn proxy_for(url: &Url) -> Option<(&'static str, String)> {
    let names = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
    let set = |name| Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?));
    names.into_iter().find_map(set).filter(|_| url.scheme() == "https")
}

/// An error never has the proxy's address, which may hold a password.
pub(super) async fn client_for(url: &Url) -> Result<&'static Client, String> {
    static PROXIED: OnceCell<Client> = OnceCell::const_new();
    let Some((variable, address)) = proxy_for(url) else { return webhook::client_for(url).await };
    let build = || async {
        let proxy = Proxy::https(address)?.no_proxy(NoProxy::from_env());
        webhook::client_builder().proxy(proxy).build()
    };
    PROXIED.get_or_try_init(build).await.map_err(|_| format!("{variable} is not the address of a proxy"))
}

pub(super) fn network_fault(url: &Url, error: &reqwest::Error) -> String {
    match proxy_for(url) {
        Some((variable, _)) => format!("{}, with the proxy in {variable}", network_code(error)),
        None => network_code(error).into(),
    }
}
