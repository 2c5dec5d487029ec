//! The operator's console: one page with its script, and the data that it asks for.
//!
//! The page holds no data. `server::http` lets only a signed-in browser through to [`api`].

mod actions;
mod assets;
mod follow_up;
mod queries;
mod reply;

use std::sync::Arc;

pub use assets::{page, pages};
use axum::Router;
use axum::routing::{get, post};
pub use reply::{Reply, refusal};

use crate::broker::Broker;

/// The routes beneath `/console/api`.
pub fn api(broker: Arc<Broker>) -> Router {
    Router::new()
        .route("/requests", get(queries::requests))
        .route("/jobs", get(queries::jobs))
        .route("/jobs/current", get(queries::current))
        .route("/jobs/{job}", get(queries::job))
        .route("/jobs/{job}/review", get(queries::review))
        .route("/jobs/{job}/changes", get(queries::changes))
        .route("/checkpoints", get(queries::checkpoints))
        .route("/checkpoints/{id}", get(queries::checkpoint))
        .route("/tokens", get(queries::tokens))
        .route("/audit", get(queries::audit))
        .route("/jobs/{job}/follow-up", post(follow_up::send))
        .route("/actions", post(actions::act))
        .with_state(broker)
}
