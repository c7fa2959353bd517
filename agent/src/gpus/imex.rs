//! IMEX channels, through which GPUs of different machines share memory over NVLink. They work only where the host
//! runs NVIDIA's IMEX daemon.

use std::{fs, path::PathBuf};

use berth_driver::DeviceNode;

use crate::agent::Agent;

/// Its folder in /proc, when it was last found.
#[derive(Default)]
pub struct Daemon(Option<PathBuf>);

impl Daemon {
    pub fn channels(&mut self, agent: &Agent) -> Vec<DeviceNode> {
        let view = agent.view();
        let file = view.node.as_ref().and_then(|node| agent.config.device_plugin.config.pick(&node.labels).ok());
        let wanted = file.and_then(|file| file.imex_channels.as_ref()).unwrap_or(&agent.config.gpus.imex_channels);
        if wanted.is_empty() || view.cards().all(|gpu| gpu.clique.is_none()) {
            return Vec::new();
        }
        let is_it = |process: &PathBuf| fs::read(process.join("comm")).is_ok_and(|name| name == b"nvidia-imex\n");
        let all = || fs::read_dir(agent.arguments.host_root.join("proc")).into_iter().flatten().flatten();
        self.0 = self.0.take().filter(is_it).or_else(|| all().map(|entry| entry.path()).find(is_it));
        wanted
            .iter()
            .filter(|_| self.0.is_some())
            .filter_map(|channel| view.gpus.install.as_ref()?.imex_channel(*channel))
            .collect()
    }
}
