//! The layouts that the operator has named.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use berth_layout::MAX_COPIES;
use serde::Deserialize;

pub const AUTO: &str = "auto";
pub const DEVICE_PLUGIN: &str = "device-plugin";

#[derive(Debug, Default, PartialEq, Deserialize)]
pub struct Layouts(BTreeMap<String, Vec<Rule>>);

/// One that sets nothing but `devices` leaves those as `auto` would.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Indexes in PCI order. Without it, all.
    pub devices: Option<Vec<usize>>,
    pub via: Option<Via>,
    /// How many instances of each profile. With none, MIG is off.
    pub mig: Option<BTreeMap<String, u8>>,
    pub shares: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Via {
    Dra,
    DevicePlugin,
}

impl Layouts {
    /// The first rule of the layout `name` that covers the accelerator at `index`.
    pub fn rule(&self, name: &str, index: usize) -> Result<Rule, String> {
        let covers = |rule: &&Rule| rule.devices.as_ref().is_none_or(|devices| devices.contains(&index));
        match (name, self.0.get(name)) {
            (AUTO, _) => Ok(Rule::default()),
            (DEVICE_PLUGIN, _) => Ok(Rule { via: Some(Via::DevicePlugin), ..Rule::default() }),
            (_, Some(rules)) => Ok(rules.iter().find(covers).cloned().unwrap_or_default()),
            (_, None) => {
                let named = String::from_iter(self.0.keys().map(|name| format!("{name}, ")));
                Err(format!("is {name:?}; set it to {named}{AUTO} or {DEVICE_PLUGIN}"))
            }
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        for (name, rules) in &self.0 {
            ensure!(
                name != AUTO && name != DEVICE_PLUGIN,
                "layouts.{name}: that layout is built in; choose another name"
            );
            for (index, Rule { via, mig, shares, .. }) in rules.iter().enumerate() {
                let Some(shares) = shares else { continue };
                let field = format!("layouts.{name}[{index}].shares");
                ensure!((1..=MAX_COPIES).contains(shares), "{field}: write 1 to {MAX_COPIES}");
                ensure!(
                    mig.as_ref().is_none_or(BTreeMap::is_empty),
                    "{field}: a card in MIG mode has none; remove one"
                );
                let fix = "for replicas, use devicePlugin.config";
                ensure!(*via != Some(Via::DevicePlugin), "{field}: only DRA serves shares; {fix}");
            }
        }
        Ok(())
    }
}
