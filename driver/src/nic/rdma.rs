//! RDMA devices: what sysfs says of them, and their moves between namespaces.
//!
//! In shared mode, Linux's default, every namespace sees every device, and only the device files tell who may use one.
//! In exclusive mode a device is in one namespace, like a link.

use std::{
    io,
    path::{Path, PathBuf},
};

use netlink_packet_core::{DefaultNla, NlasIterator};
use nix::{errno::Errno, sys::socket::SockProtocol};
use serde::{Deserialize, Serialize};

use super::{Error, namespace::Namespace, netlink::Socket};
use crate::{
    DeviceNode,
    pci::{Sysfs, names_in, read},
};

const DEVICES: u16 = 5 << 10;
const GET: u16 = DEVICES + 1;
const SET: u16 = DEVICES + 2;
const GET_SYSTEM: u16 = DEVICES + 6;
const INDEX: u16 = 1;
const NAME: u16 = 2;
const IS_SHARED: u16 = 66;
const NAMESPACE: u16 = 68;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rdma {
    /// Such as `mlx5_0`.
    pub device: String,
    /// The kernel's, which no move or renaming changes. It is read only of a device that is about to be lent.
    pub index: Option<u32>,
    /// Whether any port is not down.
    pub connected: bool,
    /// Its verbs device, and the connection manager. Not the files that can manage the subnet.
    pub nodes: Vec<DeviceNode>,
}

impl Rdma {
    /// Of the PCI function in `folder`, while it is on the host.
    pub(super) fn find(sysfs: &Sysfs, folder: &Path) -> Option<Self> {
        let node = |class: &Path, name: &str| DeviceNode::listed(class, name, Path::new("/dev/infiniband"));
        let (device, verbs) = (names_in(&folder.join("infiniband")).pop()?, verbs(folder));
        let nodes = [Some(node(&verbs, names_in(&verbs).first()?)?), node(&sysfs.0.join("class/misc"), "rdma_cm")];
        let ports = folder.join("infiniband").join(&device).join("ports");
        let is_down = |port: &String| read(&ports.join(port).join("state")).is_some_and(|it| it.ends_with("DOWN"));
        let connected = !names_in(&ports).iter().all(is_down);
        Some(Self { device, index: None, connected, nodes: nodes.into_iter().flatten().collect() })
    }
}

/// It stays while the device is in another namespace.
pub(super) fn verbs(folder: &Path) -> PathBuf {
    folder.join("infiniband_verbs")
}

/// The RDMA devices as one namespace sees them.
pub(super) struct Devices(Option<Socket>);

impl Devices {
    pub fn of(namespace: &Namespace) -> Result<Self, Error> {
        match namespace.within(|| Socket::open(SockProtocol::NetlinkRDMA)) {
            Err(error) if error.raw_os_error() == Some(Errno::EPROTONOSUPPORT as i32) => Ok(Self(None)),
            socket => Ok(Self(Some(socket.map_err(|error| Error::Kernel("reach the RDMA subsystem".into(), error))?))),
        }
    }

    /// Their indexes and names.
    pub fn list(&self) -> Result<Vec<(u32, String)>, Error> {
        let Some(socket) = &self.0 else { return Ok(Vec::new()) };
        let answers = socket.list(GET, &&[][..] as &&[DefaultNla]);
        let device = |answer: &Vec<u8>| {
            let name = String::from_utf8_lossy(attribute(answer, NAME)?).trim_end_matches('\0').to_owned();
            Some((u32::from_ne_bytes(*attribute(answer, INDEX)?.first_chunk()?), name))
        };
        Ok(answers
            .map_err(|error| Error::Kernel("list RDMA devices".into(), error))?
            .iter()
            .filter_map(device)
            .collect())
    }

    /// Asked each time, as it can change while the machine has no pod.
    pub fn are_exclusive(&self) -> Result<bool, Error> {
        let answers = self.ask(GET_SYSTEM, &[]).map_err(|error| Error::Kernel("read RDMA's mode".into(), error))?;
        Ok(answers.iter().any(|answer| attribute(answer, IS_SHARED) == Some(&[0])))
    }

    pub fn send(&self, index: u32, name: &str, to: &Namespace) -> Result<(), Error> {
        let sent = self.set(index, DefaultNla::new(NAMESPACE, to.descriptor().to_ne_bytes().into()));
        sent.map_err(|error| Error::Kernel(format!("move the RDMA device {name} to another namespace"), error))
    }

    pub fn rename(&self, index: u32, name: &str) -> Result<(), Error> {
        let renamed = self.set(index, DefaultNla::new(NAME, format!("{name}\0").into()));
        renamed.map_err(|error| Error::Kernel(format!("name an RDMA device {name}"), error))
    }

    fn set(&self, index: u32, change: DefaultNla) -> io::Result<()> {
        self.ask(SET, &[DefaultNla::new(INDEX, index.to_ne_bytes().into()), change]).map(drop)
    }

    fn ask(&self, kind: u16, attributes: &[DefaultNla]) -> io::Result<Vec<Vec<u8>>> {
        self.0.as_ref().map_or(Ok(Vec::new()), |socket| socket.ask(kind, 0, &attributes))
    }
}

fn attribute(answer: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(answer).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}
