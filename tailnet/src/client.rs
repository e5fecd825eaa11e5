//! Calls to tailscaled's LocalAPI.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::api::{Prefs, Status};
use crate::locate::{Endpoint, platform_endpoint};
use crate::{Me, Netmap, Whois};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Initial state, no private keys, peer changes, no netmap, peer patches.
const BUS_MASK: u32 = 2 | 16 | 4096 | 8192 | 32768;

/// Why tailscaled gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot reach tailscaled at {place}: {cause}")]
    Unreachable { place: String, cause: String },
    #[error("Tailscale is not connected (its state is {0})")]
    NotRunning(String),
    #[error("tailscaled gave an unexpected answer: {0}")]
    Unexpected(String),
}

/// An HTTP client that goes where it is told: no proxy and no redirects.
pub fn http_client() -> ClientBuilder {
    // Only the first call installs it.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none())
}

/// A client of one tailscaled. It finds it again after a restart.
pub struct LocalApi {
    socket: Option<PathBuf>,
    link: Mutex<Option<Arc<(Client, Endpoint)>>>,
}

impl LocalApi {
    /// `None` is the platform's usual place.
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { socket, link: Mutex::new(None) }
    }

    pub fn socket(&self) -> Option<&PathBuf> {
        self.socket.as_ref()
    }

    /// Who is at an address. Only a loopback address needs its port.
    pub async fn whois(&self, address: SocketAddr) -> Result<Option<Whois>, Error> {
        let ip = address.ip().to_canonical();
        // A miss with a port stalls all of tailscaled for 180 ms.
        let query =
            if ip.is_loopback() { format!("{ip}:{}&proto=tcp", address.port()) } else { ip.to_string() };
        let response = self.get(&format!("whois?addr={query}")).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        json(response).await.map(Some)
    }

    /// This node alone, which is cheap to ask for.
    pub async fn me(&self) -> Result<Me, Error> {
        Ok(self.status("status?peers=false").await?.me)
    }

    /// The whole tailnet. tailscaled builds this under its main lock, so never ask per message.
    pub async fn netmap(&self) -> Result<Netmap, Error> {
        self.status("status").await
    }

    pub async fn shields_up(&self) -> Result<bool, Error> {
        Ok(json::<Prefs>(self.get("prefs").await?).await?.shields_up)
    }

    pub async fn bus(&self) -> Result<Bus, Error> {
        let response =
            self.call(Method::GET, &format!("watch-ipn-bus?mask={BUS_MASK}"), |request| request).await?;
        response.error_for_status().map(Bus).map_err(|error| unexpected(&error))
    }

    async fn status(&self, path: &str) -> Result<Netmap, Error> {
        json::<Status>(self.get(path).await?).await?.netmap().map_err(Error::NotRunning)
    }

    async fn get(&self, path: &str) -> Result<Response, Error> {
        self.call(Method::GET, path, |request| request.timeout(TIMEOUT)).await
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        shape: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Error> {
        let (client, endpoint) = &*self.link().await?;
        let (request, place) = match endpoint {
            Endpoint::Path(socket) => (
                client.request(method, format!("http://local-tailscaled.sock/localapi/v0/{path}")),
                socket.display().to_string(),
            ),
            Endpoint::Loopback { port, token } => (
                client
                    .request(method, format!("http://127.0.0.1:{port}/localapi/v0/{path}"))
                    .header("Host", "local-tailscaled.sock")
                    .basic_auth("", Some(token)),
                format!("127.0.0.1:{port}"),
            ),
        };
        let answer = shape(request).send().await;
        if !answer.as_ref().is_ok_and(|response| response.status() != StatusCode::UNAUTHORIZED) {
            *self.link.lock().await = None;
        }
        answer.map_err(|error| Error::Unreachable { place, cause: root_cause(&error) })
    }

    async fn link(&self) -> Result<Arc<(Client, Endpoint)>, Error> {
        let mut link = self.link.lock().await;
        if let Some(link) = &*link {
            return Ok(link.clone());
        }
        let endpoint = match &self.socket {
            Some(path) => Endpoint::Path(path.clone()),
            None => platform_endpoint().await,
        };
        // There is no TLS here, and loading the system's roots would slow every command.
        let builder = http_client().tls_certs_only([]).pool_max_idle_per_host(4);
        let builder = match &endpoint {
            #[cfg(unix)]
            Endpoint::Path(path) => builder.unix_socket(path.clone()),
            #[cfg(windows)]
            Endpoint::Path(path) => builder.windows_named_pipe(path.as_os_str().to_owned()),
            Endpoint::Loopback { .. } => builder,
        };
        let client = builder.build().map_err(|error| unexpected(&error))?;
        Ok(link.insert(Arc::new((client, endpoint))).clone())
    }
}

/// tailscaled's event stream, used only as a doorbell: what it carries differs by release.
pub struct Bus(Response);

impl Bus {
    /// Waits for news. `false` means that the stream has ended. Safe to drop.
    pub async fn rings(&mut self) -> bool {
        matches!(self.0.chunk().await, Ok(Some(_)))
    }
}

async fn json<T: DeserializeOwned>(response: Response) -> Result<T, Error> {
    async { response.error_for_status()?.json().await }.await.map_err(|error| unexpected(&error))
}

fn unexpected(error: &reqwest::Error) -> Error {
    Error::Unexpected(root_cause(error))
}

/// The innermost error, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
