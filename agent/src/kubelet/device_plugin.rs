//! The device plugin for `nvidia.com/gpu`.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use berth_api::{names::GPU_RESOURCE, report::describe};
use berth_proto::{
    device_plugin::{
        AllocateRequest, AllocateResponse, CdiDevice, ContainerResponse, Device, DeviceList, Empty, NumaNode, Options,
        RegisterRequest, Topology,
        device_plugin_server::{DevicePlugin, DevicePluginServer},
        registration_client::RegistrationClient,
    },
    grpc,
};
use futures::{StreamExt, stream::BoxStream};
use tokio::time::sleep;
use tonic::{Request, Response, Status, async_trait, service::Routes};

use super::{POLL, listen, replaced};
use crate::{
    agent::{Agent, patiently},
    cdi,
    ledger::Interface,
    view::View,
};

const SOCKET: &str = "berth-gpu.sock";

pub async fn serve(agent: Arc<Agent>) -> Result<()> {
    // Registering would put the resource on the Node for good, even with no devices.
    agent.wait_for(|view| view.offered(Interface::DevicePlugin).next().map(drop)).await;
    let folder = agent.arguments.kubelet_dir.join("device-plugins");
    let (socket, kubelet) = (folder.join(SOCKET), folder.join("kubelet.sock"));
    loop {
        let server = grpc::serve(listen(&socket)?, Routes::new(DevicePluginServer::new(Plugin(agent.clone()))));
        // A kubelet that starts removes every socket in the folder, and forgets its plugins.
        let (removed, restarted) = (replaced(&socket), replaced(&kubelet));
        let registered = async {
            patiently(register(&kubelet)).await?;
            tracing::info!(resource = GPU_RESOURCE, "registered with the kubelet");
            tokio::select! { () = removed => (), () = restarted => () }
            anyhow::Ok(())
        };
        tokio::select! {
            result = server => result?,
            result = registered => if let Err(error) = result {
                tracing::warn!(error = describe(&*error), "cannot register the device plugin");
                sleep(POLL).await;
            },
        }
    }
}

async fn register(kubelet: &Path) -> Result<()> {
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: SOCKET.into(),
        resource_name: GPU_RESOURCE.into(),
        options: Some(Options::default()),
    };
    RegistrationClient::new(grpc::connect(kubelet).await?).register(request).await?;
    Ok(())
}

fn devices(view: &View) -> DeviceList {
    let devices = view.offered(Interface::DevicePlugin).map(|gpu| {
        let node = view.function(gpu.address).and_then(|function| function.numa_node);
        let topology = node.map(|id| Topology { nodes: vec![NumaNode { id: id.into() }] });
        Device { id: gpu.uuid.clone(), health: "Healthy".into(), topology }
    });
    DeviceList { devices: devices.collect() }
}

struct Plugin(Arc<Agent>);

impl Plugin {
    /// A GPU that is withdrawn is still given, as a refusal fails the pod for good. Its handover is put off.
    async fn give(&self, gpus: Vec<&String>) -> Result<()> {
        let mut books = self.0.books().await;
        for gpu in gpus {
            ensure!(
                books.records().interfaces.get(gpu) == Some(&Interface::DevicePlugin),
                "{gpu} has been handed to DRA"
            );
            books.allocated.insert(gpu.clone());
        }
        self.0.cdi.write_gpus(&self.0.view().gpus.context("the GPUs have not been discovered")?)
    }
}

#[async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<Options>, Status> {
        Ok(Response::new(Options::default()))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let lists = futures::stream::unfold((self.0.views(), None), async |(mut views, sent)| {
            let list = devices(&*views.wait_for(|view| sent != Some(devices(view))).await.ok()?);
            Some((Ok(list.clone()), (views, Some(list))))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Result<Response<AllocateResponse>, Status> {
        let containers = request.into_inner().container_requests;
        let gpus = containers.iter().flat_map(|container| &container.ids).collect();
        self.give(gpus).await.map_err(|error| Status::failed_precondition(describe(&*error)))?;
        let responses = containers.iter().map(|container| ContainerResponse {
            cdi_devices: container.ids.iter().map(|uuid| CdiDevice { name: cdi::gpu_id(uuid) }).collect(),
        });
        Ok(Response::new(AllocateResponse { container_responses: responses.collect() }))
    }
}
