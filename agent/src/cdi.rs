//! CDI specs: the files that tell the container runtime what a device needs.
//!
//! One spec has all the node's GPUs, for DRA and the device plugin alike. Each NIC claim has its own.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_driver::{
    DeviceNode,
    gpu::{DriverFile, Gpu, Install},
    nic::Nic,
};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::{
    files,
    view::{Gpus, nic_name},
};

/// The oldest that has all that is used here; a runtime refuses a version newer than it knows.
const VERSION: &str = "0.5.0";
const GPU_KIND: &str = "berth.dev/gpu";
const NIC_KIND: &str = "berth.dev/nic";
const HOOK: &str = "berth-hook";
const GPU_HOOK: &str = "libraries";

/// Whether a hook with these arguments is the one that comes with every GPU.
pub fn is_gpu_hook(arguments: &[String]) -> bool {
    arguments.iter().take(2).eq([HOOK, GPU_HOOK])
}

pub fn gpu_id(uuid: &str) -> String {
    format!("{GPU_KIND}={uuid}")
}

pub fn nic_id(claim_uid: &str, nic: &Nic) -> String {
    format!("{NIC_KIND}={}", nic_device(claim_uid, nic))
}

fn nic_device(claim_uid: &str, nic: &Nic) -> String {
    format!("{claim_uid}-{}", nic_name(nic))
}

pub struct Cdi {
    folder: PathBuf,
    hook: PathBuf,
}

impl Cdi {
    /// Copies the hook from beside this program to the host, where the runtime can run it.
    pub fn install(folder: &Path, hook_folder: &Path) -> Result<Self> {
        let (source, hook) = (env::current_exe()?.with_file_name(HOOK), hook_folder.join(HOOK));
        files::replace(&hook, &fs::read(&source).with_context(|| format!("reading {}", source.display()))?, 0o755)?;
        Ok(Self { folder: folder.into(), hook })
    }

    /// With no GPU in sight the old spec stays, for containers that restart while NVML is in trouble.
    pub fn write_gpus(&self, gpus: &Gpus) -> Result<()> {
        match gpus.install.as_ref().filter(|_| !gpus.cards.is_empty()) {
            Some(install) => write(&self.folder.join("berth.dev-gpu.json"), &self.gpu_spec(install, &gpus.cards)),
            None => Ok(()),
        }
    }

    pub fn write_nics(&self, claim_uid: &str, nics: &[Nic]) -> Result<()> {
        write(&self.nic_file(claim_uid), &self.nic_spec(claim_uid, nics))
    }

    pub fn remove_nics(&self, claim_uid: &str) -> Result<()> {
        files::remove(&self.nic_file(claim_uid))
    }

    fn nic_file(&self, claim_uid: &str) -> PathBuf {
        self.folder.join(format!("berth.dev-nic_{claim_uid}.json"))
    }

    fn gpu_spec(&self, install: &Install, gpus: &[Gpu]) -> Value {
        let device =
            |gpu: &Gpu| json!({ "name": gpu.uuid, "containerEdits": { "deviceNodes": [node(&gpu.device_node())] } });
        let files = install.libraries.iter().map(|library| &library.file).chain(&install.files);
        let libraries = install.libraries.iter().map(|library| {
            library
                .links
                .iter()
                .fold(library.file.in_container.display().to_string(), |all, link| format!("{all}:{link}"))
        });
        json!({
            "cdiVersion": VERSION,
            "kind": GPU_KIND,
            "devices": Vec::from_iter(gpus.iter().map(device)),
            "containerEdits": {
                // CUDA images set this to "all", which NVIDIA's runtime would obey if the node has it.
                "env": ["NVIDIA_VISIBLE_DEVICES=void"],
                "deviceNodes": Vec::from_iter(install.control_nodes.iter().map(node)),
                "mounts": Vec::from_iter(files.map(mount)),
                "hooks": [self.hook(GPU_HOOK, libraries)],
            },
        })
    }

    fn nic_spec(&self, claim_uid: &str, nics: &[Nic]) -> Value {
        let device = |nic: &Nic| {
            let nodes = Vec::from_iter(nic.rdma.iter().flat_map(|rdma| &rdma.nodes).map(node));
            let hooks = [self.hook("require-links", [nic.name_in_pod().to_owned()])];
            json!({ "name": nic_device(claim_uid, nic), "containerEdits": { "deviceNodes": nodes, "hooks": hooks } })
        };
        json!({ "cdiVersion": VERSION, "kind": NIC_KIND, "devices": Vec::from_iter(nics.iter().map(device)) })
    }

    fn hook(&self, command: &str, arguments: impl IntoIterator<Item = String>) -> Value {
        let arguments = Vec::from_iter([HOOK.to_owned(), command.to_owned()].into_iter().chain(arguments));
        json!({ "hookName": "createContainer", "path": self.hook, "args": arguments })
    }
}

fn write(path: &Path, spec: &Value) -> Result<()> {
    block_in_place(|| files::replace(path, &serde_json::to_vec(spec)?, 0o644))
}

fn node(node: &DeviceNode) -> Value {
    json!({ "path": node.path, "type": "c", "major": node.major, "minor": node.minor, "fileMode": 0o666, "permissions": "rw" })
}

fn mount(file: &DriverFile) -> Value {
    let options = ["ro", "nosuid", "nodev", "bind"];
    json!({ "hostPath": file.on_host, "containerPath": file.in_container, "options": options })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{gpus, records};

    fn cdi() -> Cdi {
        Cdi { folder: PathBuf::new(), hook: "/var/lib/berth/bin/berth-hook".into() }
    }

    #[test]
    fn gpu_spec() {
        insta::assert_json_snapshot!(cdi().gpu_spec(&gpus().install.unwrap(), &gpus().cards[..1]));
    }

    #[test]
    fn nic_spec() {
        insta::assert_json_snapshot!(cdi().nic_spec("claim-b", &records().nic_claims["claim-b"].nics));
    }
}
