//! The peer server: tailmsg v1 and our extensions, behind identity, access and limit layers.

mod about;
mod allowance;
mod connection;
mod context;
mod files;
mod identity;
mod layers;
mod limits;
mod mail;
mod metrics;
pub(crate) mod reply;
mod requests;
mod trace;

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, delete, get, post, put};
use tailpost_node::LocalNode;
use tailpost_node::tasks::blocking;
use tailpost_protocol::{Code, Result};

use self::reply::Refusal;

pub(crate) use connection::{accept, bind, serve_http};
pub(crate) use identity::{Identities, Memo};

#[derive(Clone)]
pub(crate) struct Server(Arc<Parts>);

pub(crate) struct Parts {
    pub here: LocalNode,
    pub identities: Identities,
    allowances: allowance::Allowances,
    refusals: Mutex<trace::Recent>,
}

impl Server {
    pub fn new(here: &LocalNode) -> Self {
        Self(Arc::new(Parts {
            here: here.clone(),
            identities: Identities::new(here),
            allowances: allowance::Allowances::default(),
            refusals: Mutex::default(),
        }))
    }

    /// Does what needs the store or a file, away from the network thread.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&LocalNode) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let here = self.here.clone();
        blocking(move || work(&here)).await
    }

    pub fn router(&self) -> Router {
        let mail = |route: MethodRouter<Self>| {
            route.fallback(not_found).layer(from_fn_with_state(self.clone(), layers::admit_mail))
        };
        Router::new()
            .route("/requests/prepare", post(requests::prepare).layer(from_fn(limits::one_message)))
            .route("/requests/{id}/uploads/{token}", put(requests::upload))
            .route("/requests/{id}", get(requests::status))
            .route("/info", get(about::info))
            .fallback(not_found)
            .method_not_allowed_fallback(not_found)
            .layer(from_fn_with_state(self.clone(), layers::admit::<false>))
            .route("/msg", mail(post(mail::message).layer(from_fn(limits::one_message))))
            .route("/v1/batch", mail(post(mail::batch).layer(from_fn(limits::batch))))
            .route(
                "/f/{token}/{name}",
                get(files::download).layer(from_fn_with_state(self.clone(), layers::admit::<true>)),
            )
            .route(
                "/f/{token}",
                delete(files::confirm)
                    .fallback(not_found)
                    .layer(from_fn_with_state(self.clone(), layers::admit::<true>)),
            )
            .route(
                "/metrics",
                get(metrics::metrics).layer(from_fn_with_state(self.clone(), layers::admit::<true>)),
            )
            .route("/health", get(about::health).layer(from_fn_with_state(self.clone(), layers::on_tailnet)))
            .with_state(self.clone())
    }
}

async fn not_found() -> Refusal {
    Code::NotFound.because("not found").into()
}

impl std::ops::Deref for Server {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}
