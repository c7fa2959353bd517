//! Who holds each device. Claims tell of DRA at once; the device plugin's holders are known from the agent's reports.

use std::collections::BTreeMap;

use berth_api::{claim, inventory, names::NIC_DRIVER, own};
use berth_layout::{Model, Offer, Part, is_part_of};
use jiff::Timestamp;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult as Allocated;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::{Amount, Key, Objects, digests::Claim, objects::named};

/// One pod on one card.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    /// As `KIND/NAME`.
    pub job: Option<String>,
    pub cluster_queue: Option<String>,
    /// What it has of a card that is divided, such as `1g.10gb`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// In percent.
    pub load: Option<i32>,
    pub held_bytes: Option<i64>,
    pub used_bytes: Option<i64>,
    pub peak_bytes: Option<i64>,
    pub idle_since: Option<Timestamp>,
}

/// One device of one claim.
type Hold<'a> = (&'a Key, &'a Claim, &'a Allocated);

pub struct Holds<'a> {
    objects: &'a Objects,
    by_node: BTreeMap<&'a str, Vec<Hold<'a>>>,
}

impl<'a> Holds<'a> {
    pub fn of(objects: &'a Objects) -> Self {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (key, claim) in &objects.claims {
            claim.devices.iter().for_each(|it| by_node.entry(&*it.pool).or_default().push((key, &**claim, it)));
        }
        Self { objects, by_node }
    }

    fn on(&self, node: &str, is_nic: bool) -> impl Iterator<Item = &Hold<'a>> {
        self.by_node.get(node).into_iter().flatten().filter(move |it| (it.2.driver == NIC_DRIVER) == is_nic)
    }

    fn holder(&self, namespace: &str, pod: &str) -> Holder {
        let object = self.objects.pods.get(&(namespace.into(), pod.into()));
        let workload = object.and_then(|it| self.objects.workloads.get(&(namespace.into(), it.workload.clone()?)));
        Holder {
            namespace: namespace.into(),
            pod: pod.into(),
            job: workload.map(|it| it.job.clone()),
            cluster_queue: object.and_then(|it| it.cluster_queue.clone()),
            ..Holder::default()
        }
    }

    pub fn of_nic(&self, node: &str, name: &str) -> Option<Holder> {
        let ((namespace, _), claim, _) = self.on(node, true).find(|it| it.2.device == name)?;
        Some(self.holder(namespace, claim.pods.first()?))
    }

    /// How much of a card is taken, and by whom.
    pub fn of_card(&self, node: &str, card: &inventory::Accelerator, model: &Model) -> (Amount, Vec<Holder>) {
        let mut holders = BTreeMap::<(&str, &str), Holder>::new();
        let mut taken: Amount = card.in_use.iter().map(|it| size_of_offer(it, card, model)).sum();
        for ((namespace, _), claim, device) in self.on(node, false).filter(|it| is_part_of(&it.2.device, &card.name)) {
            let is_it = |it: &Part| it.device_name(&card.name, model) == device.device;
            let part = card.layout.cut.parts(model).into_iter().find(is_it).unwrap_or(Part::Whole);
            let memory = claim::memory_of(device);
            taken += memory.zip(model.shareable).map_or(size_of(part, model), |it| Amount::ratio(it.0, it.1));
            for pod in &claim.pods {
                let holder = holders.entry((namespace, pod)).or_insert_with(|| self.holder(namespace, pod));
                holder.parts.extend(describe(part, memory, model));
            }
        }
        let report = named(&self.objects.usages, node).and_then(|it| it.status.as_ref());
        for it in report.iter().flat_map(|it| &it.holders).filter(|it| it.gpu == card.name && !it.ended) {
            let key = (&*it.namespace, &*it.pod);
            // A report can be older than the end of a claim.
            if !card.in_use.is_empty() || self.objects.hidden.contains(&crate::Kind::ResourceClaim) {
                holders.entry(key).or_insert_with(|| self.holder(key.0, key.1));
            }
            holders.entry(key).and_modify(|holder| holder.measure(it));
        }
        let taken = if taken.0 == 0 && !holders.is_empty() { held(holders.values(), model) } else { taken };
        (taken.min(Amount::ONE), holders.into_values().collect())
    }
}

impl Holder {
    fn measure(&mut self, report: &own::Holder) {
        (self.load, self.used_bytes) = (report.utilization, report.used_bytes);
        (self.held_bytes, self.peak_bytes) = (Some(report.held_bytes), Some(report.peak_bytes));
        self.idle_since =
            (report.utilization == Some(0)).then(|| report.last_busy.as_ref().unwrap_or(&report.since).0.0);
    }
}

/// For a viewer who sees reports, and no claims.
fn held<'a>(holders: impl Iterator<Item = &'a Holder>, model: &Model) -> Amount {
    let part = |it: &Holder| Some(Amount::ratio(it.held_bytes?.unsigned_abs(), model.memory?));
    holders.map(|it| part(it).unwrap_or(Amount::ONE)).sum()
}

fn size_of(part: Part, model: &Model) -> Amount {
    match part {
        Part::Whole => Amount::ONE,
        Part::Slot { of, .. } | Part::Pool { slots: of } => Amount::ratio(1, of.into()),
        Part::Mig(it) => {
            Amount::ratio(it.size.into(), model.profiles.iter().map(|it| it.size).max().unwrap_or(0).into())
        }
    }
}

fn size_of_offer(offer: &Offer, card: &inventory::Accelerator, model: &Model) -> Amount {
    let replicas = card.layout.plugin.as_ref().and_then(|it| it.replicas.get(&it.resource(model, offer.part)));
    Amount(size_of(offer.part, model).0.div_ceil(replicas.map_or(1, |it| it.count.max(1).into())))
}

fn describe(part: Part, memory: Option<u64>, model: &Model) -> Option<String> {
    match (part, memory) {
        (_, Some(bytes)) => Some(Amount(u128::from(bytes) * 1000).show("memory")),
        (Part::Whole, _) => None,
        (Part::Slot { of, .. } | Part::Pool { slots: of }, _) => Some(format!("1/{of}")),
        (Part::Mig(it), _) => Some(it.name(&model.profiles)),
    }
}
