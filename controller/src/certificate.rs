//! Issues and renews the webhook's certificate.
//!
//! The certificate is self-signed and lives in a Secret, which any replica may fill or renew. The API server is
//! told to trust both it and its predecessor, and a replica changes over only after that: so renewal fails no call.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_api::{
    kueue::{CONVERTED, GROUP},
    report::{describe, refusal},
};
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams},
};
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use serde_json::json;
use time::OffsetDateTime;
use tokio::time::{sleep, timeout};

use crate::visibility;

/// The name of the Secret, the Service and the webhook configuration.
const NAME: &str = "berth-webhook";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const TRUST: &str = "ca.crt";
/// In Unix seconds.
const ISSUED: &str = "issued";
const EXPIRES: &str = "expires";

pub struct Keeper {
    client: Client,
    secrets: Api<Secret>,
    webhooks: Api<MutatingWebhookConfiguration>,
    host: String,
    lifetime: Duration,
    serving: Option<Vec<u8>>,
    /// The certificate that the API server had been told of at the last look.
    announced: Option<Vec<u8>>,
}

impl Keeper {
    pub fn new(client: &Client, namespace: &str, lifetime: Duration) -> Self {
        Self {
            client: client.clone(),
            secrets: Api::namespaced(client.clone(), namespace),
            webhooks: Api::all(client.clone()),
            host: format!("{NAME}.{namespace}.svc"),
            lifetime,
            serving: None,
            announced: None,
        }
    }

    /// Waits until there is a certificate to serve, or a new one.
    pub async fn next(&mut self) -> Identity {
        loop {
            if self.serving.is_some() {
                sleep((self.lifetime / 30).min(Duration::from_secs(20))).await;
            }
            match timeout(Duration::from_secs(10), self.look()).await.context("timed out").flatten() {
                Ok(Some(identity)) => return identity,
                Ok(None) => {}
                // Another replica got there first.
                Err(error) if refusal(&*error) == Some(409) => {}
                Err(error) => {
                    tracing::warn!(error = describe(&*error), "cannot keep the webhook's certificate");
                    sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    async fn look(&mut self) -> Result<Option<Identity>> {
        // Read before the Secret, so that its version stops a slow replica from putting back an old bundle.
        let webhooks =
            self.webhooks.get(NAME).await.with_context(|| format!("reading the webhook configuration {NAME}"))?;
        let others = self.other_callers().await?;
        let mut secret = self.secrets.get(NAME).await.with_context(|| format!("reading the Secret {NAME}"))?;
        let now = OffsetDateTime::now_utc();
        if is_due(&secret, now, self.lifetime) {
            issue(&mut secret, &self.host, now, self.lifetime)?;
            secret =
                self.secrets.replace(NAME, &PostParams::default(), &secret).await.context("storing a certificate")?;
            tracing::info!("issued a certificate for the webhook");
        }

        let trust = ByteString(field(&secret, TRUST).to_vec());
        let stale =
            webhooks.webhooks.iter().flatten().filter(|hook| hook.client_config.ca_bundle.as_ref() != Some(&trust));
        let hooks: Vec<_> =
            stale.map(|hook| json!({ "name": hook.name, "clientConfig": { "caBundle": trust } })).collect();
        if !hooks.is_empty() {
            let patch =
                json!({ "metadata": { "resourceVersion": webhooks.metadata.resource_version }, "webhooks": hooks });
            self.webhooks
                .patch(NAME, &PatchParams::default(), &Patch::Strategic(patch))
                .await
                .context("setting caBundle")?;
        }

        for (api, object, place) in
            others.into_iter().filter(|(_, it, place)| it.data.pointer(place) != Some(&json!(trust)))
        {
            let mut patch =
                place.rsplit('/').take_while(|it| !it.is_empty()).fold(json!(trust), |it, key| json!({ key: it }));
            patch["metadata"] = json!({ "resourceVersion": object.resource_version() });
            api.patch_metadata(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
                .await
                .context("setting caBundle")?;
        }

        // Every API server has had one look's time to hear of it.
        let certificate = Some(field(&secret, CERTIFICATE).to_vec());
        let settled = std::mem::replace(&mut self.announced, certificate.clone()) == certificate;
        if self.serving == certificate || self.serving.is_some() && !settled {
            return Ok(None);
        }
        self.serving = certificate;
        Identity::of(&secret).map(Some)
    }

    /// The CRDs and APIServices that lead here, each with the place of its `caBundle`.
    async fn other_callers(&self) -> Result<Vec<(Api<DynamicObject>, DynamicObject, String)>> {
        let crds = CONVERTED.map(|it| format!("{it}.{GROUP}"));
        let services = visibility::VERSIONS.map(|it| format!("{it}.{}", visibility::GROUP));
        let mut found = Vec::new();
        for (group, kind, names, place) in [
            ("apiextensions.k8s.io", "CustomResourceDefinition", &crds[..], "/spec/conversion/webhook/clientConfig"),
            ("apiregistration.k8s.io", "APIService", &services, "/spec"),
        ] {
            let api = Api::<DynamicObject>::all_with(
                self.client.clone(),
                &ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)),
            );
            for name in names {
                let object = api.get_opt(name).await.with_context(|| format!("reading the {kind} {name}"))?;
                let is_ours =
                    |it: &DynamicObject| it.data.pointer(&format!("{place}/service/name")).is_some_and(|it| it == NAME);
                found.extend(object.filter(is_ours).map(|it| (api.clone(), it, format!("{place}/caBundle"))));
            }
        }
        Ok(found)
    }
}

fn field<'a>(secret: &'a Secret, name: &str) -> &'a [u8] {
    secret.data.as_ref().and_then(|data| data.get(name)).map_or(&[], |value| &value.0)
}

/// A certificate and its key.
#[derive(Clone)]
pub struct Identity(CertificateDer<'static>, Arc<PrivateKeyDer<'static>>);

impl Identity {
    fn of(secret: &Secret) -> Result<Self> {
        let certificate = CertificateDer::from_pem_slice(field(secret, CERTIFICATE))?;
        let identity = Self(certificate, PrivateKeyDer::from_pem_slice(field(secret, KEY))?.into());
        identity.server_config(WebPkiClientVerifier::no_client_auth()).map(|_| identity)
    }

    pub fn server_config(&self, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder.with_client_cert_verifier(clients).with_single_cert(vec![self.0.clone()], self.1.clone_key())?)
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum algorithms, but is the provider that kube brings")]
    ring::default_provider().into()
}

fn is_due(secret: &Secret, now: OffsetDateTime, lifetime: Duration) -> bool {
    let time = |name| OffsetDateTime::from_unix_timestamp(str::from_utf8(field(secret, name)).ok()?.parse().ok()?).ok();
    let Some((issued, expires)) = time(ISSUED).zip(time(EXPIRES)) else { return true };
    let lifetime = (expires - issued).unsigned_abs().min(lifetime);
    now - issued >= lifetime * 2 / 3 || Identity::of(secret).is_err()
}

fn issue(secret: &mut Secret, host: &str, now: OffsetDateTime, lifetime: Duration) -> Result<()> {
    let mut params = CertificateParams::new([host.to_owned()])?;
    // The API server's clock may be behind.
    params.not_before = now - Duration::from_secs(3600);
    params.not_after = now + lifetime;
    let key = KeyPair::generate()?;
    let certificate = params.self_signed(&key)?.pem().into_bytes();
    let fields = [
        (TRUST, [&certificate, field(secret, CERTIFICATE)].concat()),
        (CERTIFICATE, certificate),
        (KEY, key.serialize_pem().into()),
        (ISSUED, now.unix_timestamp().to_string().into()),
        (EXPIRES, params.not_after.unix_timestamp().to_string().into()),
    ];
    secret.data = Some(fields.into_iter().map(|(name, value)| (name.to_owned(), ByteString(value))).collect());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn a_certificate_is_due_at_two_thirds_of_the_shorter_lifetime_or_when_damaged() {
        let (mut secret, now) = (Secret::default(), OffsetDateTime::now_utc());
        assert!(is_due(&secret, now, 90 * DAY));
        issue(&mut secret, "host", now, 90 * DAY).unwrap();
        assert!(!is_due(&secret, now + 59 * DAY, 90 * DAY));
        assert!(is_due(&secret, now + 60 * DAY, 900 * DAY));
        assert!(is_due(&secret, now + 2 * DAY, 3 * DAY));
        secret.data.as_mut().unwrap().insert(KEY.into(), ByteString(b"damaged".into()));
        assert!(is_due(&secret, now, 90 * DAY));
    }
}
