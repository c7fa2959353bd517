//! The agent's flags and configuration file.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::names::label_value;
use clap::Parser;
use serde::Deserialize;

/// What a ConfigMap can hold.
const MAX_SIZE: u64 = 1 << 20;

/// Serves a node's GPUs and NICs to its kubelet. RUST_LOG sets what it logs.
///
/// The kubelet and the runtime are given paths under the kubelet's and the hook's folders, so in a container those
/// must be mounted where the host has them.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,
    /// A YAML file with the chart's `topology` value.
    #[arg(long)]
    pub config: Option<PathBuf>,
    /// Where the host's / is mounted.
    #[arg(long, default_value = "/")]
    pub host_root: PathBuf,
    /// A folder of the host that NVIDIA's driver may be installed under. The first where NVML starts is used.
    #[arg(long = "driver-root", default_value = "/")]
    pub driver_roots: Vec<PathBuf>,
    #[arg(long, default_value = "/sys")]
    pub sysfs_root: PathBuf,
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Holds the ledger. It must outlast a reboot.
    #[arg(long, default_value = "/var/lib/berth")]
    pub state_dir: PathBuf,
    /// Where berth-hook is installed for the runtime. The host must let programs run from there.
    #[arg(long, default_value = "/var/lib/berth/bin")]
    pub hook_dir: PathBuf,
    #[arg(long, default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    #[arg(long, default_value = "/var/run/nri/nri.sock")]
    pub nri_socket: PathBuf,
    /// Serves /healthz and /readyz.
    #[arg(long, default_value = "127.0.0.1:9475")]
    pub health_address: SocketAddr,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub topology: Topology,
}

/// Where a node's block and rack are learned.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Topology {
    pub block_labels: Vec<String>,
    pub rack_labels: Vec<String>,
    pub nodes: Vec<Placement>,
}

/// Applies to the nodes that have one of `names`, if any are given, and all of `match_labels`.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Placement {
    pub names: Vec<String>,
    pub match_labels: BTreeMap<String, String>,
    pub block: Option<String>,
    pub rack: Option<String>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            ensure!(fs::metadata(path)?.len() <= MAX_SIZE, "it is over the limit of 1 MiB");
            Self::parse(&fs::read_to_string(path)?)
        };
        read().with_context(|| format!("reading {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let config: Self = serde_saphyr::from_str(text)?;
        for (index, placement) in config.topology.nodes.iter().enumerate() {
            for (field, value) in [("block", &placement.block), ("rack", &placement.rack)] {
                if let Some(value) = value {
                    ensure!(
                        !value.is_empty() && label_value(value) == *value,
                        "topology.nodes[{index}].{field}: {value:?} is no label value; use up to 63 letters, digits and -_."
                    );
                }
            }
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "topology:\n  nodes:\n    - names: [a]\n      rack: 07\n";

    #[test]
    fn a_file_saved_on_windows_reads_the_same_and_a_number_stays_as_written() {
        let config = Config::parse(&format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"))).unwrap();
        assert_eq!(config.topology.nodes[0].rack.as_deref(), Some("07"));
        assert_eq!(config, Config::parse(CLEAN).unwrap());
    }

    #[test]
    fn a_mistake_is_named() {
        let error = |from, to| Config::parse(&CLEAN.replace(from, to)).unwrap_err().to_string();
        assert!(error("rack", "row").contains("unknown field `row`"));
        assert!(error("07", "row 7").starts_with("topology.nodes[0].rack: \"row 7\" is no label value"));
    }
}
