//! A link's kernel settings, which start afresh in each namespace that it comes to.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::{Error, namespace::Namespace};
use crate::pci::{names_in, read};

const ROOT: &str = "/proc/sys/net";

/// Those of a link of the caller's namespace that differ from its defaults.
pub(super) fn get(link: &str) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    for group in ["ipv4/conf", "ipv6/conf", "ipv4/neigh", "ipv6/neigh"] {
        let [own, usual] = [link, "default"].map(|name| Path::new(ROOT).join(group).join(name));
        // The first follows the link's, and reading the old spellings of times fills the kernel's log.
        for name in names_in(&own).iter().filter(|name| *name != "mtu" && !name.ends_with("_time")) {
            if let (Some(value), Some(default)) = (read(&own.join(name)), read(&usual.join(name)))
                && value != default
            {
                all.insert(format!("{group}/{name}"), value);
            }
        }
    }
    all
}

pub(super) fn set(namespace: &Namespace, link: &str, all: &BTreeMap<String, String>) -> Result<(), Error> {
    let file = |key: &str| key.rsplit_once('/').map(|(group, name)| Path::new(group).join(link).join(name));
    write(namespace, all.iter().filter_map(|(key, value)| Some((file(key)?, value.as_str()))).collect())
}

/// Lets a server that is bound to no link answer on all VRFs.
pub(super) fn accept_on_vrfs(namespace: &Namespace) -> Result<(), Error> {
    write(namespace, ["tcp", "udp"].map(|it| (format!("ipv4/{it}_l3mdev_accept").into(), "1")).into())
}

fn write(namespace: &Namespace, all: Vec<(PathBuf, &str)>) -> Result<(), Error> {
    let write = |(file, value): &(PathBuf, &str)| match Path::new(ROOT).join(file) {
        // One that is absent is IPv6's, which can be off.
        path if read(&path).is_none_or(|now| now == *value) => Ok(()),
        path => fs::write(&path, value).map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
    };
    let written = if all.is_empty() { Ok(()) } else { namespace.within(|| all.iter().try_for_each(write)) };
    written.map_err(|error| Error::Kernel("change a kernel setting".into(), error))
}
