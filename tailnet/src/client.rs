//! Calls to tailscaled's LocalAPI.

#[cfg(all(test, unix))]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::api::{Prefs, TailscaleStatus};
use crate::locate::{Endpoint, Place};
use crate::{Me, Netmap, Whois};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a place that may be stale gets to show that tailscaled is there.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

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
    search: Mutex<Search>,
}

struct Search {
    places: Vec<Place>,
    found: Option<Arc<Link>>,
}

impl LocalApi {
    /// `None` is the platform's usual place.
    pub fn new(socket: Option<PathBuf>) -> Self {
        let places = match &socket {
            Some(path) => vec![Place::Path(path.clone())],
            None => Place::usual(std::env::consts::OS),
        };
        Self { socket, search: Mutex::new(Search { places, found: None }) }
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
        let status = json::<TailscaleStatus>(self.get(path).await?).await;
        if status.is_err() {
            // Another program may have taken the port of a macOS app that has restarted.
            self.search.lock().await.found = None;
        }
        status?.netmap().map_err(Error::NotRunning)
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
        let link = self.search.lock().await.link().await?;
        let answer = send(shape(link.request(method, path))).await;
        // A token that has been replaced gets 403.
        let refusals = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN];
        if !answer.as_ref().is_ok_and(|response| !refusals.contains(&response.status())) {
            self.search.lock().await.found = None;
        }
        answer.map_err(|error| Error::Unreachable {
            place: link.endpoint.to_string(),
            cause: root_cause(&error),
        })
    }
}

impl Search {
    async fn link(&mut self) -> Result<Arc<Link>, Error> {
        if let Some(link) = &self.found {
            return Ok(link.clone());
        }
        let link = Arc::new(self.look().await?);
        Ok(self.found.insert(link).clone())
    }

    /// The first place that answers. The last is taken untried, so that the call itself says what is wrong.
    async fn look(&mut self) -> Result<Link, Error> {
        let (count, mut closed) = (self.places.len(), None);
        for (index, place) in self.places.iter_mut().enumerate() {
            let endpoints = place.endpoints().await.unwrap_or_else(|error| {
                if error.kind() == io::ErrorKind::PermissionDenied {
                    closed = Some(error);
                }
                Vec::new()
            });
            for endpoint in endpoints {
                if index + 1 == count && closed.is_none() {
                    return Link::to(endpoint);
                }
                if matches!(&endpoint, Endpoint::Path(socket) if !socket.exists()) {
                    continue;
                }
                let link = Link::to(endpoint)?;
                if link.answers().await {
                    return Ok(link);
                }
            }
        }
        let why = |error| format!("only an administrator of this Mac may read the app's token ({error})");
        let cause = closed.map_or("nothing answers".into(), why);
        Err(Error::Unreachable { place: "its usual places".into(), cause })
    }
}

struct Link {
    client: Client,
    endpoint: Endpoint,
}

impl Link {
    fn to(endpoint: Endpoint) -> Result<Self, Error> {
        // There is no TLS here, and loading the system's roots would slow every command.
        let builder = http_client().tls_certs_only([]).pool_max_idle_per_host(4);
        let builder = match &endpoint {
            #[cfg(unix)]
            Endpoint::Path(path) => builder.unix_socket(path.clone()),
            #[cfg(windows)]
            Endpoint::Path(path) => builder.windows_named_pipe(path.as_os_str().to_owned()),
            Endpoint::Loopback { .. } => builder,
        };
        Ok(Self { client: builder.build().map_err(|error| unexpected(&error))?, endpoint })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        match &self.endpoint {
            Endpoint::Path(_) => {
                self.client.request(method, format!("http://local-tailscaled.sock/localapi/v0/{path}"))
            }
            Endpoint::Loopback { port, token } => self
                .client
                .request(method, format!("http://127.0.0.1:{port}/localapi/v0/{path}"))
                .header("Host", "local-tailscaled.sock")
                .basic_auth("", Some(token)),
        }
    }

    /// Whether it is tailscaled, and takes the token.
    async fn answers(&self) -> bool {
        let request = self.request(Method::GET, "status?peers=false").timeout(PROBE_TIMEOUT);
        let Ok(response) = send(request).await else { return false };
        json::<serde_json::Value>(response).await.is_ok_and(|status| status["BackendState"].is_string())
    }
}

/// Sends a request, and waits its turn while tailscaled has no room for another connection.
async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    let started = Instant::now();
    while let Some(copy) = request.try_clone().filter(|_| started.elapsed() < TIMEOUT) {
        match copy.send().await {
            Err(error) if is_busy(&error) => tokio::time::sleep(Duration::from_millis(10)).await,
            answer => return answer,
        }
    }
    request.send().await
}

/// Windows says so between one client of a pipe and the next, and Linux when a socket's queue is full.
fn is_busy(error: &reqwest::Error) -> bool {
    const ERROR_PIPE_BUSY: i32 = 231;
    let is_busy = |cause: &io::Error| {
        cause.kind() == io::ErrorKind::WouldBlock || cause.raw_os_error() == Some(ERROR_PIPE_BUSY)
    };
    error.is_connect() && innermost(error).downcast_ref().is_some_and(is_busy)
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

fn innermost<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}

/// The innermost error, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    innermost(error).to_string()
}
