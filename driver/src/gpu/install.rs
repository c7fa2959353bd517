//! The driver's files on the host: what a container needs in order to run CUDA.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use nix::sys::stat;

use super::{Error, MAJOR};
use crate::host_path::{resolve, under};
use crate::{
    DeviceNode,
    pci::{names_in, read},
};

const NVML: &str = "libnvidia-ml.so.1";
const PROGRAM_FOLDERS: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/usr/local/bin"];
const PROGRAMS: [&str; 4] = ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
const IMEX_CHANNELS: &str = "nvidia-caps-imex-channels";
const MIG_MINORS: &str = "proc/driver/nvidia-caps/mig-minors";
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

#[derive(Clone, Debug, PartialEq)]
pub struct Install {
    /// Such as `570.172.08`.
    pub version: String,
    pub cuda_version: (i32, i32),
    /// The device nodes that go with every GPU.
    pub control_nodes: Vec<DeviceNode>,
    pub libraries: Vec<Library>,
    /// Programs, firmware, and the sockets of the driver's daemons.
    pub files: Vec<DriverFile>,
    /// The major number of the channels through which GPUs share memory between machines.
    pub imex_major: Option<u64>,
}

impl Install {
    pub fn imex_channel(&self, channel: u32) -> Option<DeviceNode> {
        let path = format!("/dev/{IMEX_CHANNELS}/channel{channel}").into();
        Some(DeviceNode { path, major: self.imex_major?, minor: channel.into() })
    }

    /// The first of its libraries and programs that the host, whose `/` is at `host`, no longer has.
    pub fn missing(&self, host: &Path) -> Option<&Path> {
        let files = self.libraries.iter().map(|library| &library.file).chain(&self.files);
        files.map(|file| &*file.on_host).find(|file| !under(host, file).exists())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DriverFile {
    pub on_host: PathBuf,
    pub in_container: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Library {
    pub file: DriverFile,
    /// The other names that it goes by, such as `libcuda.so.1`.
    pub links: Vec<String>,
}

/// A place where NVML was found.
pub(super) struct Location {
    /// Where this process sees the host's `/`.
    host: PathBuf,
    /// The driver root, as the host names it.
    root: PathBuf,
    /// Under the root: NVML's file, and the folder of the link to it.
    nvml: PathBuf,
    folder: PathBuf,
    /// The minor number of each.
    capabilities: OnceLock<BTreeMap<Capability, u32>>,
}

/// A GPU's minor, a GPU instance of it, and perhaps a compute instance in that.
type Capability = (u32, u32, Option<u32>);

impl Location {
    pub fn search(host: &Path, root: &Path) -> Vec<Self> {
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = [multiarch.as_str(), "/usr/lib64", "/lib64", "/usr/lib", "/usr/local/lib", "/lib"];
        let base = under(host, root);
        let at = |folder: &str| {
            let (folder, nvml) = (resolve(&base, Path::new(folder))?, resolve(&base, &Path::new(folder).join(NVML))?);
            Some(Self { host: host.into(), root: root.into(), nvml, folder, capabilities: OnceLock::new() })
        };
        folders.into_iter().filter_map(at).collect()
    }

    pub fn nvml(&self) -> PathBuf {
        under(&self.base(), &self.nvml)
    }

    pub fn install(&self, version: String, cuda_version: (i32, i32)) -> Result<Install, Error> {
        let libraries = self.libraries(&version);
        // A driver is unpacked file by file; GPUs offered before it is whole would fail their pods.
        for file in ["libcuda", "libnvidia-ml"].map(|name| format!("{name}.so.{version}")) {
            if !libraries.iter().any(|library| library.file.in_container.ends_with(&file)) {
                return Err(Error::Missing { root: self.root.clone(), file });
            }
        }
        let programs = PROGRAMS.iter().filter_map(|name| {
            let in_container = Path::new("/usr/bin").join(name);
            PROGRAM_FOLDERS.iter().find_map(|folder| self.file(&Path::new(folder).join(name), &in_container))
        });
        let firmware = Path::new("/lib/firmware/nvidia").join(&version);
        let images = self.names_in(&firmware).into_iter().filter(|name| name.starts_with("gsp"));
        let others = images.map(|name| firmware.join(name)).chain(SOCKETS.map(PathBuf::from));
        let files = programs.chain(others.filter_map(|path| self.file(&path, &path))).collect();
        let imex_major = self.major(IMEX_CHANNELS, &format!("{IMEX_CHANNELS}/channel0"));
        Ok(Install { version, cuda_version, control_nodes: self.control_nodes()?, libraries, files, imex_major })
    }

    /// The two device nodes that open a compute instance.
    pub fn capabilities(&self, gpu: u32, outer: u32, inner: u32) -> Result<Vec<DeviceNode>, Error> {
        let minors = self.capabilities.get_or_init(|| {
            let table = [self.base(), self.host.clone()].iter().find_map(|root| read(&root.join(MIG_MINORS)));
            table.unwrap_or_default().lines().filter_map(capability).collect()
        });
        let major = self.major("nvidia-caps", "nvidia-caps/nvidia-cap1");
        let node = |inner| {
            let minor = *minors.get(&(gpu, outer, inner))?;
            Some(DeviceNode {
                path: format!("/dev/nvidia-caps/nvidia-cap{minor}").into(),
                major: major?,
                minor: minor.into(),
            })
        };
        let nodes: Option<_> = [None, Some(inner)].into_iter().map(node).collect();
        nodes.ok_or_else(|| Error::Missing {
            root: self.root.clone(),
            file: format!("entry for gpu{gpu}/gi{outer} in /{MIG_MINORS}"),
        })
    }

    fn base(&self) -> PathBuf {
        under(&self.host, &self.root)
    }

    fn names_in(&self, folder: &Path) -> Vec<String> {
        resolve(&self.base(), folder).map(|folder| names_in(&under(&self.base(), &folder))).unwrap_or_default()
    }

    fn file(&self, path: &Path, in_container: &Path) -> Option<DriverFile> {
        let on_host = under(&self.root, &resolve(&self.base(), path)?);
        Some(DriverFile { on_host, in_container: in_container.into() })
    }

    /// Every library of this version, named as the host's links name it. Debian keeps some in a second folder.
    fn libraries(&self, version: &str) -> Vec<Library> {
        let suffix = format!(".so.{version}");
        let mut folders = vec![self.nvml.parent().unwrap_or(&self.folder), &self.folder];
        folders.dedup();
        let mut libraries = Vec::new();
        for folder in folders {
            let names = self.names_in(folder);
            for name in &names {
                let path = folder.join(name);
                let Some(stem) = name.strip_suffix(&suffix) else { continue };
                let Some(file) = self.file(&path, &path) else { continue };
                let leads_here = |link: &&String| {
                    *link != name
                        && link.starts_with(stem)
                        && self.file(&folder.join(link), &path).is_some_and(|target| target == file)
                };
                let mut links: Vec<_> = names.iter().filter(leads_here).cloned().collect();
                // Hosts often lack the development link, which programs that compile kernels at run time open.
                if stem == "libcuda" && !links.iter().any(|link| link == "libcuda.so") {
                    links.insert(0, "libcuda.so".into());
                }
                libraries.push(Library { file, links });
            }
        }
        libraries
    }

    /// The host need not have these files: NVIDIA's programs create them on first use, and the runtime only needs
    /// their numbers.
    fn control_nodes(&self) -> Result<Vec<DeviceNode>, Error> {
        let uvm = self.major("nvidia-uvm", "nvidia-uvm").ok_or(Error::NoUvm)?;
        let mut nodes = vec![("nvidiactl", MAJOR, 255), ("nvidia-uvm", uvm, 0), ("nvidia-uvm-tools", uvm, 1)];
        nodes.extend(self.major("nvidia-modeset", "nvidia-modeset").map(|_| ("nvidia-modeset", MAJOR, 254)));
        let node = |(name, major, minor)| DeviceNode { path: Path::new("/dev").join(name), major, minor };
        Ok(nodes.into_iter().map(node).collect())
    }

    /// From one of the device's files under `dev`, or else from the name that the kernel has it under.
    fn major(&self, name: &str, file: &str) -> Option<u64> {
        let mut files = [self.base(), self.host.clone()].into_iter().map(|root| root.join("dev").join(file));
        let node = files.find_map(|file| fs::metadata(file).ok().filter(|node| node.file_type().is_char_device()));
        node.map(|node| stat::major(node.rdev())).or_else(|| {
            let devices = read(&self.host.join("proc/devices"))?;
            devices.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix(' ')?.trim().parse().ok())
        })
    }
}

/// Reads a line like `gpu0/gi1/ci0/access 13`.
fn capability(line: &str) -> Option<(Capability, u32)> {
    let (path, minor) = line.split_once("/access ")?;
    let mut parts = path.split('/');
    let mut number = |prefix| parts.next()?.strip_prefix(prefix)?.parse().ok();
    Some(((number("gpu")?, number("gi")?, number("ci")), minor.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Entries are files, or links written `path -> target`.
    fn host(entries: &[&str]) -> tempfile::TempDir {
        let host = tempfile::tempdir().unwrap();
        for entry in entries.iter().chain(&["proc/devices"]) {
            let (path, target) = entry.split_once(" -> ").unwrap_or((entry, ""));
            let path = host.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if target.is_empty() { fs::write(path, "195 nvidia\n511 nvidia-uvm\n") } else { symlink(target, path) }
                .unwrap();
        }
        host
    }

    fn install(host: &tempfile::TempDir, root: &str) -> Result<Install, Error> {
        Location::search(host.path(), Path::new(root))[0].install("570.1".into(), (12, 8))
    }

    #[test]
    fn absolute_links_stay_inside_the_driver_root() {
        let host = host(&[
            "driver/usr/lib64/libnvidia-ml.so.1 -> /etc/alternatives/ml",
            "driver/etc/alternatives/ml -> ../../opt/current/libnvidia-ml.so.1",
            "driver/opt/current/libnvidia-ml.so.1 -> libnvidia-ml.so.570.1",
            "driver/opt/current/libnvidia-ml.so.570.1",
            "driver/opt/current/libcuda.so.1 -> ./libcuda.so.570.1",
            "driver/opt/current/libcuda.so.570.1",
            "driver/opt/current/libcuda.so.535.2",
            "driver/usr/lib64/libnvidia-glcore.so.570.1",
            "driver/usr/bin/nvidia-smi -> /opt/current/smi",
            "driver/opt/current/smi",
            "driver/usr/bin/nvidia-debugdump -> nvidia-debugdump",
        ]);
        let install = install(&host, "/driver").unwrap();
        let libraries: Vec<_> =
            install.libraries.iter().map(|l| format!("{} {}", l.file.on_host.display(), l.links.join(" "))).collect();
        let expected = [
            "/driver/opt/current/libcuda.so.570.1 libcuda.so libcuda.so.1",
            "/driver/opt/current/libnvidia-ml.so.570.1 libnvidia-ml.so.1",
            "/driver/usr/lib64/libnvidia-glcore.so.570.1 ",
        ];
        assert_eq!(libraries, expected);
        let smi = DriverFile { on_host: "/driver/opt/current/smi".into(), in_container: "/usr/bin/nvidia-smi".into() };
        assert_eq!(install.files, [smi]);
        assert_eq!(install.control_nodes[1], DeviceNode { path: "/dev/nvidia-uvm".into(), major: 511, minor: 0 });
    }

    #[test]
    fn a_half_installed_driver_names_what_it_lacks() {
        let host = host(&["lib64/libnvidia-ml.so.1 -> libnvidia-ml.so.570.1", "lib64/libnvidia-ml.so.570.1"]);
        assert!(install(&host, "/").unwrap_err().to_string().contains("has no libcuda.so.570.1"));
        fs::write(host.path().join("lib64/libcuda.so.570.1"), "").unwrap();
        fs::write(host.path().join("proc/devices"), "195 nvidia\n").unwrap();
        assert!(matches!(install(&host, "/"), Err(Error::NoUvm)));
    }
}
