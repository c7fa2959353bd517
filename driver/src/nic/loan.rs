//! Lends a NIC's link to a pod, and gives it back to the host.
//!
//! Both directions start from wherever the link is found, so either can be repeated after a crash at any step.

use std::path::Path;

use tokio::time::{Duration, Instant, sleep};

use super::{Error, Nic, Settings, link::Placed, links_of, netlink::Namespace};
use crate::pci::Sysfs;

/// How long links may take to show on the host again. The runtime gives a plugin two seconds in all.
const RETURN_TIME: Duration = Duration::from_secs(1);

/// Puts each NIC in the namespace at `netns`, with the addresses and routes that it had on the host.
pub async fn lend(sysfs: &Sysfs, nics: &[Nic], netns: &Path) -> Result<(), Error> {
    let (host, pod) = (Namespace::own()?, Namespace::open(netns)?);
    let mut in_pod = pod.links().await?;
    let missing: Vec<_> = nics.iter().filter(|nic| find_in_pod(nic, &in_pod).is_none()).collect();
    if !missing.is_empty() {
        let on_host = host.links().await?;
        for nic in missing {
            host.send(find_on_host(sysfs, nic, &on_host)?, &pod, nic.name_in_pod()).await?;
        }
        in_pod = pod.links().await?;
    }
    for nic in nics {
        let mut settings = Settings { name: nic.name_in_pod().into(), up: true, ..nic.link.settings.clone() };
        // The pod's default route stays with the cluster's network.
        settings.routes.retain(|route| !route.is_default());
        pod.configure(find_in_pod(nic, &in_pod).ok_or(Error::Away(nic.function.address))?, &settings).await?;
    }
    Ok(())
}

/// Makes each NIC as it was before [`lend`]. One that fails does not hold up the others.
pub async fn give_back(sysfs: &Sysfs, nics: &[Nic], netns: &Path) -> Result<(), Error> {
    let host = Namespace::own()?;
    // A namespace that is gone returns its links by itself: down, bare and under the pod's names.
    if let Ok(pod) = Namespace::open(netns) {
        let in_pod = pod.links().await?;
        for (nic, placed) in nics.iter().filter_map(|nic| Some((nic, find_in_pod(nic, &in_pod)?))) {
            if let Err(error) = pod.send(placed, &host, &nic.link.settings.name).await {
                let error: &dyn std::error::Error = &error;
                tracing::warn!(nic = %nic.function.address, error, "the link will return when its namespace ends");
            }
        }
    }
    let bound = || nics.iter().filter(|nic| sysfs.folder(nic.function.address).join("driver").exists());
    let (deadline, mut on_host) = (Instant::now() + RETURN_TIME, host.links().await?);
    while bound().any(|nic| find_on_host(sysfs, nic, &on_host).is_err()) && Instant::now() < deadline {
        sleep(RETURN_TIME / 20).await;
        on_host = host.links().await?;
    }
    let mut outcome = Ok(());
    for nic in bound() {
        let restored = async { host.configure(find_on_host(sysfs, nic, &on_host)?, &nic.link.settings).await };
        outcome = outcome.and(restored.await);
    }
    outcome
}

fn find_on_host<'a>(sysfs: &Sysfs, nic: &Nic, links: &'a [Placed]) -> Result<&'a Placed, Error> {
    let address = nic.function.address;
    links_of(&sysfs.folder(address), links).first().copied().ok_or(Error::Away(address))
}

/// A pod that administers its network may have changed the name or the MAC address. It cannot make a link of
/// the same kind as a real NIC's.
fn find_in_pod<'a>(nic: &Nic, links: &'a [Placed]) -> Option<&'a Placed> {
    let alike = || links.iter().filter(|placed| placed.link.kind == nic.link.kind);
    let by_name = alike().find(|placed| placed.link.settings.name == nic.name_in_pod());
    by_name.or_else(|| alike().find(|placed| placed.link.settings.mac == nic.link.settings.mac))
}
