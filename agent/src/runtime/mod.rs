//! The container runtime: what it announces by NRI, and whether it acts on CDI.

mod doubts;
pub mod gpus;
pub mod nics;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use berth_api::report::describe;
use berth_proto::{
    cri::{StatusRequest, runtime_service_client::RuntimeServiceClient},
    grpc,
    nri::{self, Event},
};
use doubts::Doubts;
use tokio::{
    net::UnixStream,
    time::{Instant, sleep, timeout},
};

use crate::{
    agent::{Agent, tick},
    files,
    nics::environment,
};

const RECONNECT: Duration = Duration::from_millis(500);
const CDI_CHECK: Duration = Duration::from_secs(5);
/// A runtime that is away for less than this is only restarting.
const RESTART_TIME: Duration = Duration::from_secs(15);
/// Under the host's root: containerd's own place, and that of k3s and RKE2. CRI-O always acts on CDI.
const CONTAINERD_SOCKETS: [&str; 2] = ["run/containerd/containerd.sock", "run/k3s/containerd/containerd.sock"];
pub const CDI_OFF: &str = "containerd would start pods without their devices; set enable_cdi = true, and restart it";

pub const NRI_OFF: &str = "a NIC cannot be given to a pod while NRI is off in the container runtime. For containerd, set \
                           disable = false under [plugins.\"io.containerd.nri.v1.nri\"]; for CRI-O, enable_nri = true \
                           under [crio.nri]. Then restart it";

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let socket = &agent.arguments.nri_socket;
    let (mut lost, mut doubts, mut link) = (Instant::now(), Doubts::default(), nri::Link::default());
    loop {
        match UnixStream::connect(socket).await {
            Ok(stream) => {
                report_nri(&agent, None).await;
                let ended = tokio::select! {
                    ended = link.run(stream, "berth", &*agent) => Some(ended),
                    () = doubts.arise(agent.views(), &agent.sandboxes) => None,
                };
                lost = Instant::now();
                agent.gpu_users.forget();
                agent.edit_view(|view| view.nri = false);
                let Some(ended) = ended else { continue };
                tracing::warn!(error = ended.err().map(|error| describe(&error)), "lost the runtime; reconnecting");
            }
            Err(error) if lost.elapsed() > RESTART_TIME && !agent.view().nics().is_empty() => {
                report_nri(&agent, Some(format!("{}: {error}; {NRI_OFF}", socket.display()))).await;
            }
            Err(_) => {}
        }
        sleep(RECONNECT).await;
    }
}

async fn report_nri(agent: &Agent, trouble: Option<String>) {
    if agent.view().nri_trouble != trouble {
        agent.edit_view(|view| view.nri_trouble.clone_from(&trouble));
    }
    agent.report("NriUnavailable", trouble).await;
}

impl nri::Plugin for Agent {
    async fn on(&self, event: Event, sandbox: nri::Sandbox) -> Result<(), String> {
        nics::on(self, event, &sandbox)
            .await
            .map_err(|error| describe(&*error))
            .inspect_err(|why| tracing::warn!("{why}"))
    }

    fn saw(&self, container: nri::Container) {
        self.gpu_users.saw(container);
    }

    fn admit(&self, container: &nri::Container) -> Result<Vec<(String, String)>, String> {
        environment::of(&self.view(), &container.pod_uid, &container.env)
    }

    fn ended(&self, container: nri::Container) {
        self.gpu_users.ended(&container.id);
    }

    fn synchronized(&self) {
        self.gpu_users.complete();
        self.edit_view(|view| view.nri = true);
        self.sandboxes.found.notify_one();
    }
}

/// Asks again whenever containerd has been restarted.
pub async fn follow_cdi(agent: Arc<Agent>) -> Result<()> {
    let sockets = || CONTAINERD_SOCKETS.map(|socket| files::identity(&agent.arguments.host_root.join(socket)));
    let mut asked = None;
    loop {
        tick(CDI_CHECK).await;
        let now = Some(sockets());
        if asked != now && check_cdi(&agent).await {
            asked = now;
        }
        agent.report("CdiDisabled", agent.view().lacks_cdi().then(|| CDI_OFF.into())).await;
    }
}

/// Returns whether the runtime said.
pub async fn check_cdi(agent: &Agent) -> bool {
    ignores_cdi(&agent.arguments.host_root).await.inspect(|off| agent.edit_view(|view| view.cdi_off = *off)).is_some()
}

/// Whether containerd ignores CDI devices, as 1.7 does by default, in silence. `None` if it does not say.
async fn ignores_cdi(host: &Path) -> Option<bool> {
    for socket in CONTAINERD_SOCKETS {
        let ask = async {
            let mut runtime = RuntimeServiceClient::new(grpc::connect(host.join(socket)).await.ok()?);
            let status = runtime.status(StatusRequest { verbose: true }).await.ok()?.into_inner();
            serde_json::from_str::<serde_json::Value>(status.info.get("config")?).ok()
        };
        if let Ok(Some(config)) = timeout(Duration::from_secs(5), ask).await {
            return Some(config["enableCDI"] == false);
        }
    }
    None
}
