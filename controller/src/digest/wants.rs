//! The devices that claims and limits ask for, as placement needs them.

use berth_api::names::{GPU_CLASS, GPU_RESOURCE, SHARE_CLASS, TPU_DRIVER};
use berth_layout::{TPU_RESOURCE, is_accelerator};
use berth_planner::{Constraint, DeviceAsk, Resources, Selector, Special, Wants};
use k8s_openapi::api::{
    core::v1::Toleration,
    resource::v1::{DeviceSubRequest, DeviceToleration},
};

use super::{
    claims::{Devices, Source, is_for_all},
    devices::amount,
    toleration,
};
use crate::{claims::exactly, selector::expressions};

fn special(name: &str) -> Option<Special> {
    match name {
        TPU_DRIVER | TPU_RESOURCE => Some(Special::TpuChips),
        SHARE_CLASS => Some(Special::Shares),
        _ => None,
    }
}

/// For people.
fn plural(name: &str, is_class: bool) -> String {
    match name {
        GPU_CLASS | GPU_RESOURCE => "GPUs".into(),
        TPU_DRIVER | TPU_RESOURCE => "TPU chips".into(),
        SHARE_CLASS => "GPU shares".into(),
        "mig.nvidia.com" => "MIG partitions".into(),
        "rdma.berth.dev" | "mrdma.google.com" => "RDMA NICs".into(),
        _ if is_class => format!("devices of class {name}"),
        _ => name.into(),
    }
}

impl Devices {
    fn compile<'a>(&mut self, all: impl Iterator<Item = &'a String>) -> Result<Vec<Selector>, String> {
        all.map(|text| {
            self.selectors.get(text).map_err(|why| format!("Berth cannot read the selector {text:.100?}: {why:.200}"))
        })
        .collect()
    }

    /// Adds the requests of a claim. Those for devices that many nodes reach are left to the scheduler.
    pub(super) fn want_claim(&mut self, source: &Source, wants: &mut Wants) -> Result<(), String> {
        let (claim, first) = (self.claims.get(source).cloned().unwrap_or_default(), wants.constraints.len());
        let constraints = claim.constraints.unwrap_or_default();
        wants.constraints.extend(constraints.iter().map(|it| Constraint {
            attribute: it.match_attribute.clone().or(it.distinct_attribute.clone()).unwrap_or_default(),
            is_distinct: it.match_attribute.is_none(),
        }));
        for request in claim.requests.iter().flatten() {
            let is_admin = request.exactly.iter().any(|it| it.admin_access == Some(true));
            let ask = |it: DeviceSubRequest| {
                let names = [request.name.clone(), format!("{}/{}", request.name, it.name)];
                let applies = |all: &Option<Vec<String>>| {
                    all.iter().all(|all| all.is_empty() || all.iter().any(|it| names.contains(it)))
                };
                let constraints =
                    (first..).zip(&constraints).filter(|it| applies(&it.1.requests)).map(|it| it.0).collect();
                Ok(self.ask(&it)?.map(|ask| DeviceAsk { is_admin, constraints, ..ask }))
            };
            let all = exactly(request).into_iter().chain(request.first_available.clone().into_iter().flatten());
            wants
                .requests
                .extend(all.map(ask).collect::<Result<Option<Vec<_>>, String>>()?.filter(|it| !it.is_empty()));
        }
        Ok(())
    }

    fn ask(&mut self, request: &DeviceSubRequest) -> Result<Option<DeviceAsk>, String> {
        let name = &request.device_class_name;
        // An autoscaled pool's driver may bring its class with it.
        let of_class = self.classes.get(name).map_or_else(|| vec!["false".into()], |it| it.selectors.clone());
        if of_class.iter().flat_map(|it| it.split(['"', '\''])).any(|it| self.remote_drivers.contains(it)) {
            return Ok(None);
        }
        let own = Vec::from_iter(expressions(&request.selectors));
        let capacity = request.capacity.iter().flat_map(|it| &it.requests).flatten();
        let digest = |DeviceToleration { key, operator, value, effect, .. }: DeviceToleration| {
            toleration(&Toleration { key, operator, value, effect, ..Toleration::default() })
        };
        Ok(Some(DeviceAsk {
            what: format!("{}{}", if own.is_empty() { "" } else { "matching " }, plural(name, true)),
            special: special(name),
            count: (!is_for_all(request)).then(|| request.count.unwrap_or(1).try_into().unwrap_or(u32::MAX)),
            selectors: Some(self.compile(of_class.iter().chain(&own))?),
            capacity: capacity.map(|(name, it)| (name.clone(), amount(it))).collect(),
            tolerations: request.tolerations.clone().into_iter().flatten().map(digest).collect(),
            ..DeviceAsk::default()
        }))
    }

    pub(super) fn want_limits(&mut self, requests: &Resources, wants: &mut Wants) -> Result<(), String> {
        for (resource, amount) in requests.iter().filter(|it| it.0.contains('/') && it.1.0 > 0) {
            let class =
                self.classes.values().find(|it| it.resource.as_ref() == Some(resource)).map(|it| it.selectors.clone());
            if class.is_some()
                || is_accelerator(resource)
                || resource.starts_with("nvidia.com/")
                || resource.ends_with("/gpu")
            {
                wants.requests.push(vec![DeviceAsk {
                    what: plural(resource, false),
                    special: special(resource),
                    count: Some(amount.0.div_ceil(1000).try_into().unwrap_or(u32::MAX)),
                    limit: Some(resource.clone()),
                    selectors: class.map(|all| self.compile(all.iter())).transpose()?,
                    ..DeviceAsk::default()
                }]);
            }
        }
        Ok(())
    }
}
