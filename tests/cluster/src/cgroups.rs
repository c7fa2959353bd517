//! A cgroup of its own for each host, in every hierarchy. The host sees it as the root.

use std::{
    fs, io,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub const MOUNT: &str = "/sys/fs/cgroup";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The hierarchy's mount options, such as `cpu,cpuacct`. Empty for version 2.
    pub controllers: String,
    pub mount: PathBuf,
    folder: PathBuf,
}

pub fn plan(name: &str) -> Result<Vec<Cgroup>> {
    let cgroups = locate(name, &fs::read_to_string("/proc/self/cgroup")?, &fs::read_to_string("/proc/self/mountinfo")?);
    ensure!(!cgroups.is_empty(), "no cgroup hierarchy is mounted at {MOUNT}");
    Ok(cgroups)
}

/// In version 1 it is below the caller's, whose limits then hold for it. Version 2 allows no cgroup with
/// controllers below one with processes, so there it is at the top.
fn locate(name: &str, own: &str, mountinfo: &str) -> Vec<Cgroup> {
    let place = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        mountinfo.lines().rev().find_map(|mount| {
            let fields: Vec<_> = mount.split(' ').collect();
            let [_, _, _, root, point, .., kind, _, options] = fields[..] else { return None };
            let below = match (kind, controllers) {
                ("cgroup2", "") => Path::new(""),
                ("cgroup", _) if controllers.split(',').all(|one| options.split(',').any(|it| it == one)) => {
                    Path::new(path).strip_prefix(root).ok()?
                }
                _ => return None,
            };
            let folder = Path::new(point).join(below).join(name);
            point.starts_with(MOUNT).then(|| Cgroup { controllers: controllers.into(), mount: point.into(), folder })
        })
    };
    own.lines().filter_map(place).collect()
}

impl Cgroup {
    pub fn is_only_hierarchy(&self) -> bool {
        self.mount == Path::new(MOUNT)
    }

    /// Creates it, and moves this process into it.
    pub fn join(&self) -> Result<()> {
        let join = || {
            fs::create_dir_all(&self.folder)?;
            if self.controllers.split(',').any(|controller| controller == "cpuset") {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(self.folder.join(file), fs::read(self.folder.with_file_name(file))?)?;
                }
            }
            fs::write(self.folder.join("cgroup.procs"), "0")
        };
        join().with_context(|| format!("joining the cgroup {}", self.folder.display()))?;
        if self.is_only_hierarchy() {
            let available = fs::read_to_string(self.folder.join("cgroup.controllers"))?;
            for wanted in ["cpu", "memory", "pids"] {
                let fix = format!("echo +{wanted} >{MOUNT}/cgroup.subtree_control");
                ensure!(available.split_whitespace().any(|it| it == wanted), "no {wanted} controller; as root: {fix}");
            }
        }
        Ok(())
    }

    /// Waits for its processes to end.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match remove_tree(&self.folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !self.folder.exists() => return Ok(()),
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)),
                result => return result.with_context(|| format!("removing the cgroup {}", self.folder.display())),
            }
        }
    }
}

fn remove_tree(folder: &Path) -> io::Result<()> {
    // A process that is frozen in version 1 does not act on a kill. runc freezes containers while it updates them.
    let freezer = folder.join("freezer.state");
    if freezer.exists() {
        fs::write(freezer, "THAWED")?;
    }
    let children = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    let outcomes: Vec<_> = children.map(|child| remove_tree(&child)).collect();
    outcomes.into_iter().collect::<io::Result<()>>().and_then(|()| fs::remove_dir(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(own: &str, mountinfo: &str) -> Vec<String> {
        locate("b", own, mountinfo).iter().map(|cgroup| cgroup.folder.display().to_string()).collect()
    }

    #[test]
    fn version_1_nests_below_the_caller_even_in_a_container() {
        let mounts = "1 0 0:1 / /sys/fs/cgroup/cpuset rw shared:1 - cgroup cgroup rw,cpuset\n\
                      2 0 0:2 /docker/1 /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        assert_eq!(
            folders("3:cpuset:/\n2:cpu,cpuacct:/docker/1/job\n1:name=unmounted:/\n0::/user.slice", mounts),
            ["/sys/fs/cgroup/cpuset/b", "/sys/fs/cgroup/cpu,cpuacct/job/b", "/sys/fs/cgroup/unified/b"]
        );
    }

    #[test]
    fn version_2_is_at_the_top() {
        let mounts = "3 0 0:3 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        assert_eq!(folders("0::/user.slice/session-1.scope", mounts), ["/sys/fs/cgroup/b"]);
    }
}
