//! A network namespace: the host's, or a pod's.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    thread,
};

use nix::{
    sched::{CloneFlags, setns},
    sys::socket::SockProtocol,
};

use super::{Error, netlink::Socket};

pub(super) struct Namespace {
    file: File,
    pub route: Socket,
}

impl Namespace {
    pub fn own() -> Result<Self, Error> {
        let path = Path::new("/proc/self/ns/net");
        let open = || Ok(Self { file: File::open(path)?, route: Socket::open(SockProtocol::NetlinkRoute)? });
        open().map_err(|error| Error::Namespace(path.into(), error))
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = File::open(path)?;
            Ok(Self { route: enter(&file, || Socket::open(SockProtocol::NetlinkRoute))?, file })
        };
        open().map_err(|error| Error::Namespace(path.into(), error))
    }

    /// Sockets that `work` opens, and what it sees under /proc/sys/net, are this namespace's.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        enter(&self.file, work)
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn is(&self, other: &Self) -> bool {
        let [this, other] = [self, other].map(|it| it.file.metadata().map(|file| file.ino()).ok());
        this == other
    }
}

/// The thread that goes there ends there.
fn enter<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let work = || setns(namespace, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, work)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
