//! Measures one node program, on a node of a local cluster, and prints a row of `hack/bench agent`'s table.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_api::names::GPU_DRIVER;
use berth_proto::{
    dra::v1::{Claim, Claims, dra_plugin_client::DraPluginClient},
    grpc,
};
use futures::TryStreamExt;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, WatchEvent},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    percentiles,
    subject::{self, Subject},
};

const GPUS: usize = 8;
const STARTS: usize = 10;
const PREPARES: usize = 1000;
const WARM_UP: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// For the row.
    #[arg(long)]
    name: String,
    #[arg(long)]
    node: String,
    /// Takes the program's output.
    #[arg(long)]
    log: PathBuf,
    /// It is no DRA driver, so only its memory and CPU are measured.
    #[arg(long)]
    idle_only: bool,
    /// The mock machine's program, with which to break the GPUs that it watches.
    #[arg(long)]
    faults_by: Option<PathBuf>,
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Arguments {
    fn start(&self) -> Result<Subject> {
        Subject::start(&self.command, &self.log)
    }
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    let row = measure(arguments).await.with_context(|| subject::last_words(&arguments.log))?;
    println!("| {} | {} |", arguments.name, row.join(" | "));
    Ok(())
}

async fn measure(arguments: &Arguments) -> Result<[String; 6]> {
    let client = Client::try_default().await?;
    let mut starts = Vec::new();
    for _ in (0..STARTS).filter(|_| !arguments.idle_only) {
        Api::<ResourceSlice>::all(client.clone()).delete_collection(&Default::default(), &Default::default()).await?;
        starts.push(time_to_publish(&client, GPUS, || arguments.start()).await?);
    }

    let subject = arguments.start()?;
    sleep(WARM_UP).await;
    let before = subject.cpu_time()?;
    sleep(IDLE).await;
    let cpu = format!("{:.3}%", (subject.cpu_time()? - before).div_duration_f64(IDLE) * 100.0);
    let idle = format!("{:.1} MiB", subject.mebibytes("VmRSS")?);
    if arguments.idle_only {
        return Ok([idle, String::new(), cpu, String::new(), String::new(), String::new()]);
    }
    let prepares = prepare(&client, &arguments.node).await?;
    let loaded = format!("{:.1} MiB", subject.mebibytes("VmRSS")?);
    let faults = match &arguments.faults_by {
        Some(machine) => percentiles(break_gpus(&client, machine).await?, 100),
        None => String::new(),
    };
    Ok([idle, loaded, cpu, percentiles(prepares, 99), percentiles(starts, 100), faults])
}

async fn break_gpus(client: &Client, machine: &Path) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for (minor, fault) in ["xid {} 119", "ecc {}", "lose {}"].iter().cycle().take(6).enumerate() {
        let fault = fault.replace("{}", &minor.to_string());
        let inject = || Ok(Command::new(machine).arg("fault").args(fault.split(' ')).status()?);
        times.push(time_to_publish(client, GPUS - minor - 1, inject).await?);
    }
    Ok(times)
}

/// From its cause until a watch shows `count` GPUs.
async fn time_to_publish<T>(client: &Client, count: usize, cause: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let slices = Api::<ResourceSlice>::all(client.clone());
    let version = slices.list(&Default::default()).await?.metadata.resource_version.unwrap_or_default();
    let mut events = pin!(slices.watch(&Default::default(), &version).await?);
    let (began, _kept) = (Instant::now(), cause()?);
    loop {
        let event =
            timeout(Duration::from_secs(30), events.try_next()).await.context("it has not published its GPUs")??;
        if let WatchEvent::Added(slice) | WatchEvent::Modified(slice) = event.context("the watch ended")?
            && slice.spec.driver == GPU_DRIVER
            && slice.spec.devices.is_some_and(|devices| devices.len() == count)
        {
            return Ok(began.elapsed());
        }
    }
}

/// Calls as the kubelet would, for one whole GPU at a time, and unprepares between.
async fn prepare(client: &Client, node: &str) -> Result<Vec<Duration>> {
    let (api, mut claims) = (Api::<ResourceClaim>::default_namespaced(client.clone()), Vec::new());
    for index in 0..GPUS {
        let spec =
            json!({ "devices": { "requests": [{ "name": "gpu", "exactly": { "deviceClassName": GPU_DRIVER } }] } });
        let claim = serde_json::from_value(json!({ "metadata": { "generateName": "bench-" }, "spec": spec }))?;
        let claim = api.create(&Default::default(), &claim).await?;
        let result = json!({ "request": "gpu", "driver": GPU_DRIVER, "pool": node, "device": format!("gpu-{index}") });
        let status = json!({ "status": { "allocation": { "devices": { "results": [result] } } } });
        api.patch_status(&claim.name_any(), &Default::default(), &Patch::Merge(status)).await?;
        claims.push(Claim {
            namespace: "default".into(),
            uid: claim.uid().unwrap_or_default(),
            name: claim.name_any(),
        });
    }
    let mut plugin =
        DraPluginClient::new(grpc::connect(format!("/var/lib/kubelet/plugins/{GPU_DRIVER}/dra.sock")).await?);
    let mut times = Vec::new();
    for claim in claims.iter().cycle().take(PREPARES) {
        let (request, began) = (Claims { claims: vec![claim.clone()] }, Instant::now());
        let answer = plugin.node_prepare_resources(request.clone()).await?.into_inner();
        times.push(began.elapsed());
        ensure!(
            answer.claims.get(&claim.uid).is_some_and(|it| it.error.is_empty() && it.devices.len() == 1),
            "{answer:?}"
        );
        plugin.node_unprepare_resources(request).await?;
    }
    api.delete_collection(&Default::default(), &Default::default()).await?;
    Ok(times)
}
