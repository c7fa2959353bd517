//! Packs programs and the libraries that they need into an image archive, in the format of `docker save`.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::cluster::output;

/// NVIDIA's libraries, which are loaded later, need these parts of glibc too.
const GLIBC: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

#[derive(Args)]
pub struct Options {
    #[arg(long)]
    tag: String,
    #[arg(long)]
    output: PathBuf,
    /// A program for /usr/bin.
    #[arg(long = "program")]
    programs: Vec<PathBuf>,
    /// A program that is mounted in later. Only its libraries are packed.
    #[arg(long)]
    libraries_of: Vec<PathBuf>,
    /// Goes in /bin with all its commands. The image then sleeps by default, and can be a pod's sandbox.
    #[arg(long)]
    busybox: Option<PathBuf>,
}

enum Entry {
    Folder(u32),
    File(PathBuf),
    Link(&'static str),
}

pub fn pack(options: &Options) -> Result<()> {
    let mut entries = BTreeMap::from([(PathBuf::from("/tmp"), Entry::Folder(0o1777))]);
    for program in &options.programs {
        entries
            .insert(Path::new("/usr/bin").join(program.file_name().unwrap_or_default()), Entry::File(program.clone()));
    }
    for program in options.programs.iter().chain(&options.libraries_of).chain(&options.busybox) {
        entries.extend(libraries(program)?.into_iter().map(|library| (library.clone(), Entry::File(library))));
    }
    let mut config = json!({ "Env": ["PATH=/usr/bin:/bin"] });
    if let Some(busybox) = &options.busybox {
        let commands = output(Command::new(busybox).arg("--list"))?;
        entries.extend(commands.lines().map(|command| (Path::new("/bin").join(command), Entry::Link("busybox"))));
        entries.insert("/bin/busybox".into(), Entry::File(busybox.clone()));
        config["Cmd"] = json!(["sleep", "2147483647"]);
    }
    let folders: Vec<_> = entries.keys().flat_map(|path| path.ancestors().skip(1)).map(Path::to_owned).collect();
    entries.extend(folders.into_iter().filter(|it| it.parent().is_some()).map(|it| (it, Entry::Folder(0o755))));

    let layer = layer(&entries)?;
    let digest: String = Sha256::digest(&layer).iter().map(|byte| format!("{byte:02x}")).collect();
    let rootfs = json!({ "type": "layers", "diff_ids": [format!("sha256:{digest}")] });
    let architecture = ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    let config = json!({ "architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [options.tag], "Layers": ["layer.tar"] }]);

    // A cluster that is starting may be reading the old archive.
    let scratch = options.output.with_added_extension(std::process::id().to_string());
    let mut archive =
        Builder::new(fs::File::create(&scratch).with_context(|| format!("creating {}", scratch.display()))?);
    for (name, content) in [
        ("layer.tar", layer),
        ("config.json", config.to_string().into()),
        ("manifest.json", manifest.to_string().into()),
    ] {
        archive.append_data(&mut header(EntryType::Regular, 0o644, content.len()), name, &content[..])?;
    }
    archive.finish()?;
    Ok(fs::rename(scratch, &options.output)?)
}

fn layer(entries: &BTreeMap<PathBuf, Entry>) -> Result<Vec<u8>> {
    let mut tar = Builder::new(Vec::new());
    for (path, entry) in entries {
        let path = path.strip_prefix("/")?;
        match entry {
            Entry::Folder(mode) => tar.append_data(&mut header(EntryType::Directory, *mode, 0), path, &[][..])?,
            Entry::Link(target) => tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?,
            Entry::File(source) => {
                let content = fs::read(source).with_context(|| format!("reading {}", source.display()))?;
                tar.append_data(&mut header(EntryType::Regular, 0o755, content.len()), path, &content[..])?;
            }
        }
    }
    Ok(tar.into_inner()?)
}

/// With no time or owner, so that the same files make the same image.
fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// None for a static program.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("running ldd")?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    ensure!(
        !listing.contains("not found"),
        "{} needs libraries that this machine lacks:\n{listing}",
        program.display()
    );
    let mut libraries: Vec<_> =
        listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect();
    let libc = libraries.iter().find(|library| library.ends_with("libc.so.6")).cloned();
    libraries.extend(libc.iter().flat_map(|libc| GLIBC.map(|name| libc.with_file_name(name))));
    Ok(libraries)
}
