//! Packs the PCI names into sorted lines of text. The crate's own tables are full of pointers, which the loader would
//! write to, and so keep megabytes of them in memory.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    let mut lines = Vec::new();
    for vendor in pci_ids::Vendors::iter() {
        lines.push(format!("{:04x}---- {}\n", vendor.id(), vendor.name()));
        lines.extend(vendor.devices().map(|it| format!("{:04x}{:04x} {}\n", vendor.id(), it.id(), it.name())));
    }
    lines.sort();
    println!("cargo::rerun-if-changed=build.rs");
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("pci-names"), lines.concat())
}
