//! `dashboard.berth.dev`: a page, and the state that it shows. The API server passes these requests on, and says whose they are.
//!
//! ```text
//! watches, the model, the history ──► Feed ──► Snapshot ──┐
//!                                                         ├──► state.json
//!          viewer ──► SubjectAccessReviews ──► Rights ────┘
//! ```
//!
//! All that the page needs is one resource, `pages`, so its links are relative and any proxy can serve it.

mod access;
mod feed;
mod filter;
mod history;
mod lists;
mod map;
mod state;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query, State, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use berth_api::{
    names::{DASHBOARD_GROUP, DASHBOARD_VERSION, short_hash},
    report::describe,
};
pub use history::record;
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::{
    access::{Reviews, Viewer},
    feed::Feed,
};
use crate::{queueing::Desk, visibility::failure};

/// The states that are worked out at once, so that viewers cannot take the processor from admission.
const MAX_BUILDS: usize = 2;
/// Nothing from elsewhere, nothing inline, and no text that becomes markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($media_type:literal: $($name:literal),*;)*) => {
        &[$($(($name, concat!($media_type, "; charset=utf-8"), include_str!(concat!("page/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html": "index.html";
    "image/svg+xml": "icon.svg";
    "text/css": "base.css", "map.css", "views.css";
    "text/javascript": "app.js", "chart.js", "dom.js", "fleet.js", "format.js", "frame.js", "history.js", "jobs.js",
        "legend.js", "map.js", "node.js", "poll.js", "queues.js", "route.js", "teams.js", "tiles.js", "widgets.js";
};

type Answer = Result<Response, (StatusCode, Json<Value>)>;

pub struct Dashboard {
    feed: Feed,
    reviews: Reviews,
    builds: Arc<Semaphore>,
}

impl Dashboard {
    /// With no desk there are no places in line.
    pub fn new(client: &Client, namespace: &str, desk: Option<Arc<Desk>>) -> Arc<Self> {
        let (feed, reviews) = (Feed::new(client, namespace, desk), Reviews::new(client));
        Arc::new(Self { feed, reviews, builds: Semaphore::new(MAX_BUILDS).into() })
    }

    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        self.feed.run().await
    }

    pub fn routes(self: Arc<Self>) -> Router {
        let root = format!("/apis/{DASHBOARD_GROUP}/{DASHBOARD_VERSION}");
        Router::new()
            .route(&root, get(discovery))
            .route(&format!("{root}/pages/state.json"), get(state))
            .route(&format!("{root}/pages/{{name}}"), get(file))
            .with_state(self)
    }
}

async fn discovery() -> Json<Value> {
    let pages =
        json!({ "name": "pages", "singularName": "page", "namespaced": false, "kind": "Page", "verbs": ["get"] });
    let version = format!("{DASHBOARD_GROUP}/{DASHBOARD_VERSION}");
    Json(json!({ "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": [pages] }))
}

async fn file(Path(name): Path<String>, headers: HeaderMap) -> Answer {
    let found = FILES.iter().find(|it| it.0 == name);
    let (_, media_type, text) = found.ok_or_else(|| failure(StatusCode::NOT_FOUND, &format!("no page {name:?}")))?;
    Ok(reply(&headers, media_type, (*text).into()))
}

async fn state(
    State(dashboard): State<Arc<Dashboard>>,
    wish: Result<Query<state::Wish>, QueryRejection>,
    headers: HeaderMap,
) -> Answer {
    let viewer =
        Viewer::of(&headers).ok_or_else(|| failure(StatusCode::UNAUTHORIZED, "the API server named no user"))?;
    let Query(wish) = wish.map_err(|error| failure(StatusCode::BAD_REQUEST, &error.body_text()))?;
    let unavailable = |why: String| failure(StatusCode::SERVICE_UNAVAILABLE, &why);
    let snapshot = dashboard.feed.latest().await.map_err(unavailable)?;
    let rights = dashboard.reviews.rights(&viewer, snapshot.namespaces(&wish.namespace)).await;
    let rights = rights.map_err(|error| unavailable(format!("asking what you may see: {}", describe(&error))))?;
    // The turn goes with the work, which outlasts a request that is given up.
    let turn = dashboard.builds.clone().acquire_owned().await;
    let build = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        let state = state::build(&snapshot, &viewer.user, &rights, &wish);
        reply(&headers, "application/json", serde_json::to_string(&state).expect("a state has only text for keys"))
    });
    build.await.map_err(|error| failure(StatusCode::INTERNAL_SERVER_ERROR, &describe(&error)))
}

/// A browser that has this text already is not sent it again.
fn reply(request: &HeaderMap, media_type: &str, text: String) -> Response {
    let tag = format!("\"{}\"", short_hash(&text, 32));
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::ETAG, &tag),
        (header::CACHE_CONTROL, "no-cache, private"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    match request.get(header::IF_NONE_MATCH).is_some_and(|it| *it == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, text).into_response(),
    }
}
