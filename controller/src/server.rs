//! The HTTP endpoints that every replica serves, leader or not.

use std::{
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::StatusCode,
    routing::{get, post},
};
use axum_server::tls_rustls::RustlsConfig;
use kube::Client;

use crate::{certificate::Keeper, claims, jobs, pods};

/// A review holds an object twice, and the API server takes objects of up to 3 MiB.
const MAX_REVIEW: usize = 7 << 20;

/// The replica is ready once it has a certificate that the API server trusts.
pub async fn run(webhook: SocketAddr, health: SocketAddr, mut certificates: Keeper, client: Client) -> Result<()> {
    let (webhook, health) = (listen(webhook)?, listen(health)?);
    let ready = Arc::new(AtomicBool::new(false));
    let is_ready = ready.clone();
    let readiness = async move || match is_ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the webhook has no certificate yet\n"),
    };
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness));

    let webhooks = async {
        let tls = RustlsConfig::from_config(certificates.next().await);
        let routes = Router::new()
            .route("/mutate-batch-v1-job", post(jobs::review))
            .route("/mutate-resource-v1", post(claims::review))
            .route("/mutate-v1-pod", post(pods::review))
            .with_state(client)
            .layer(DefaultBodyLimit::max(MAX_REVIEW));
        let server = axum_server::from_tcp_rustls(webhook, tls.clone())?.serve(routes.into_make_service());
        ready.store(true, Ordering::Relaxed);
        let renewals = async {
            loop {
                tls.reload_from_config(certificates.next().await);
            }
        };
        tokio::select! { result = server => result, result = renewals => result }
    };
    tokio::try_join!(webhooks, axum_server::from_tcp(health)?.serve(probes.into_make_service()))?;
    Ok(())
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).with_context(|| format!("listening on {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
