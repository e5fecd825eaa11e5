//! The peer server: tailmsg v1 and our extensions, behind identity, access and limit layers.

mod about;
mod connection;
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
use axum::routing::{delete, get, post, put};
use tailpost_mailbox::Code;

pub(crate) use self::connection::{accept, serve_http};
pub(crate) use self::identity::{Identities, Memo};
use self::reply::Refusal;
use crate::App;

#[derive(Clone)]
pub(crate) struct Server(Arc<Parts>);

pub(crate) struct Parts {
    pub app: App,
    pub identities: Identities,
    allowances: limits::Allowances,
    refusals: Mutex<trace::Recent>,
}

impl Server {
    pub fn new(app: &App) -> Self {
        Self(Arc::new(Parts {
            app: app.clone(),
            identities: Identities::new(app),
            allowances: limits::Allowances::default(),
            refusals: Mutex::default(),
        }))
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/msg", post(mail::message).layer(from_fn(limits::one_message)))
            .route("/v1/batch", post(mail::batch).layer(from_fn(limits::batch)))
            .route("/requests/prepare", post(requests::prepare).layer(from_fn(limits::one_message)))
            .route("/requests/{id}/uploads/{token}", put(requests::upload))
            .route("/requests/{id}", get(requests::status))
            .route("/info", get(about::info))
            .fallback(not_found)
            .method_not_allowed_fallback(not_found)
            .layer(from_fn_with_state(self.clone(), layers::admit::<false>))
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
