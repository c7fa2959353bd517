//! What the ledger holds, and the rule that it keeps: a device has one holder.
//!
//! These types, with the driver's `Nic`, are a stored format. `v1.json` beside this file must always open.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, bail};
use berth_driver::nic::Nic;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Records {
    /// The kernel's id for the boot in which the NICs were recorded.
    pub boot: String,
    /// By the GPU's UUID. The kubelet never says when a device plugin's device is free again, so the plugin holds
    /// all its GPUs, in use or not.
    pub interfaces: BTreeMap<String, Interface>,
    /// By the claim's UID, like `nic_claims`. One claim can be in both.
    pub gpu_claims: BTreeMap<String, GpuClaim>,
    pub nic_claims: BTreeMap<String, NicClaim>,
}

/// The way by which the kubelet may have a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    Dra,
    DevicePlugin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuClaim {
    /// With its namespace.
    pub name: String,
    /// Their UUIDs.
    pub gpus: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NicClaim {
    pub name: String,
    pub pod_uid: String,
    /// Whether other pods may name the claim. One made from a template is for one pod alone.
    pub shareable: bool,
    /// As they were on the host, and are to be again.
    pub nics: Vec<Nic>,
    /// Where they are, or may be.
    pub sandbox: Option<Sandbox>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub netns: PathBuf,
    /// Whether they all arrived, and were set up.
    pub ready: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{device} is held by ResourceClaim {holder}; the pod starts once that is released")]
pub struct Held {
    device: String,
    holder: String,
}

impl NicClaim {
    /// The runtime does not always say when a sandbox has ended, but it does remove the namespace.
    pub fn is_in_a_pod(&self) -> bool {
        self.sandbox.as_ref().is_some_and(|sandbox| sandbox.netns.exists())
    }
}

impl Records {
    /// After a reboot the host has all its NICs, perhaps with other settings, and the kubelet prepares claims again.
    pub fn enter_boot(&mut self, boot: String) {
        if self.boot != boot {
            self.nic_claims.clear();
            self.boot = boot;
        }
    }

    pub fn is_claimed(&self, gpu: &String) -> bool {
        self.gpu_claims.values().any(|claim| claim.gpus.contains(gpu))
    }

    pub fn held_nics(&self) -> impl Iterator<Item = &Nic> {
        self.nic_claims.values().flat_map(|claim| &claim.nics)
    }

    pub fn hold_gpus(&mut self, uid: &str, claim: GpuClaim) -> Result<()> {
        for gpu in &claim.gpus {
            if self.interfaces.get(gpu) != Some(&Interface::Dra) {
                bail!("{gpu} has been handed to the device plugin; delete the pod, so that it is scheduled again");
            }
            if let Some((_, holder)) = self.gpu_claims.iter().find(|(other, it)| *other != uid && it.gpus.contains(gpu))
            {
                bail!(Held { device: gpu.clone(), holder: holder.name.clone() });
            }
        }
        self.gpu_claims.insert(uid.to_owned(), claim);
        Ok(())
    }

    pub fn hold_nics(&mut self, uid: &str, claim: NicClaim) -> Result<()> {
        for address in claim.nics.iter().map(|nic| nic.function.address) {
            let holds = |it: &NicClaim| it.nics.iter().any(|nic| nic.function.address == address);
            if let Some((_, holder)) = self.nic_claims.iter().find(|(other, it)| *other != uid && holds(it)) {
                bail!(Held { device: format!("NIC {address}"), holder: holder.name.clone() });
            }
        }
        self.nic_claims.insert(uid.to_owned(), claim);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::records;

    fn hold(uid: &str, gpus: &[&str]) -> Result<()> {
        records()
            .hold_gpus(uid, GpuClaim { name: "team/new".into(), gpus: gpus.iter().map(|it| it.to_string()).collect() })
    }

    #[test]
    fn a_gpu_goes_to_one_claim_on_one_interface() {
        hold("claim-a", &["GPU-0"]).unwrap();
        hold("new", &["GPU-1"]).unwrap();
        assert!(hold("new", &["GPU-1", "GPU-0"]).unwrap_err().to_string().contains("held by ResourceClaim team/gpus"));
        assert!(hold("new", &["GPU-2"]).unwrap_err().to_string().contains("device plugin"));
    }

    #[test]
    fn a_nic_goes_to_one_claim() {
        let claim = records().nic_claims["claim-b"].clone();
        records().hold_nics("claim-b", claim.clone()).unwrap();
        assert!(records().hold_nics("new", claim).unwrap_err().to_string().contains("held by ResourceClaim team/nics"));
    }
}
