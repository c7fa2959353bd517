//! Changes of what workloads cost.

use berth_planner::Key;
use k8s_openapi::api::{
    core::v1::LimitRange,
    node::v1::RuntimeClass,
    resource::v1::{DeviceClass, ResourceClaimTemplate},
};

use super::Model;
use crate::digest::Bounds;

impl Model {
    pub fn claim_template(&mut self, key: Key, object: Option<ResourceClaimTemplate>) {
        let has_changed = self.prices.devices.set_template(key.clone(), object.and_then(|it| it.spec?.spec).as_ref());
        self.reprice(has_changed, Some(key.namespace), true);
    }

    pub fn device_class(&mut self, key: Key, object: Option<DeviceClass>) {
        let has_changed = self.prices.devices.set_class(key.name, object);
        self.reprice(has_changed, None, false);
    }

    pub fn limit_range(&mut self, key: Key, object: Option<LimitRange>) {
        let new = object.and_then(|it| it.spec).map(|spec| spec.limits.iter().filter_map(Bounds::new).collect());
        let has_changed = self.prices.bounds.remove(&key) != new;
        self.reprice(has_changed, Some(key.namespace.clone()), false);
        self.prices.bounds.extend(new.map(|bounds| (key, bounds)));
    }

    pub fn runtime_class(&mut self, key: Key, object: Option<RuntimeClass>) {
        let has_changed = self.prices.set_runtime_class(key.name, object);
        self.reprice(has_changed, None, false);
    }

    pub(super) fn reprice(&mut self, has_changed: bool, namespace: Option<String>, only_claims: bool) {
        if has_changed {
            *self.stale.prices.entry(namespace).or_insert(true) &= only_claims;
        }
    }
}
