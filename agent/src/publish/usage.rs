//! Measures the GPUs that pods hold, and keeps the node's GpuUsage. While none is held it does nothing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use berth_api::{
    kueue::Timestamp,
    own::{GpuUsage, GpuUsageSpec, GpuUsageStatus, Holder},
    report::{describe, refusal},
};
use berth_layout::Part;
use futures::future::join_all;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use tokio::time::Instant;

use crate::{
    accelerator::Accelerator,
    agent::{Agent, patiently, tick},
    kubelet::pod_resources,
    usage::{self, PATIENCE},
    view::View,
};

const SAMPLE: Duration = Duration::from_secs(10);
/// In percent. A card that only holds a context shows a little.
const BUSY: u32 = 3;

/// One look at one card.
struct Sample {
    gpu: String,
    utilization: Option<u32>,
    /// By `NAMESPACE/NAME`.
    pods: BTreeMap<String, Use>,
}

#[derive(Clone, Copy, Default)]
struct Use {
    held: u64,
    used: u64,
    /// Pods of one part of the card take turns.
    part: Option<berth_layout::mig::Partition>,
}

/// By GPU and pod.
#[derive(Default)]
struct Log(BTreeMap<(String, String), Entry>);

#[derive(Default)]
struct Entry {
    holder: Holder,
    /// Of the samples since the last report.
    utilizations: Vec<u32>,
    alone: Vec<u32>,
}

fn mean(all: &[u32]) -> Option<i32> {
    all.iter().sum::<u32>().checked_div(all.len().try_into().ok()?)?.try_into().ok()
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl Log {
    fn restored(status: GpuUsageStatus) -> Self {
        let entry = |it: Holder| {
            ((it.gpu.clone(), format!("{}/{}", it.namespace, it.pod)), Entry { holder: it, ..Entry::default() })
        };
        Self(status.holders.into_iter().filter(|it| !it.ended).map(entry).collect())
    }

    /// Returns whether a pod has gone from the card.
    fn add(&mut self, Sample { gpu, utilization, pods }: &Sample, now: &Timestamp) -> bool {
        let active = pods.values().filter(|it| it.used > 0).count().try_into().unwrap_or(u32::MAX).max(1);
        for (name, own) in pods {
            let (namespace, pod) = name.split_once('/').unwrap_or_default();
            let first = || Holder {
                gpu: gpu.clone(),
                namespace: namespace.into(),
                pod: pod.into(),
                since: now.clone(),
                ..Holder::default()
            };
            let entry = self
                .0
                .entry((gpu.clone(), name.clone()))
                .or_insert_with(|| Entry { holder: first(), ..Entry::default() });
            let others = pods.iter().filter(|it| it.0 != name && it.1.part == own.part && it.1.used > 0).count();
            let load = utilization.map(|it| if own.used > 0 || pods.len() == 1 { it } else { 0 });
            entry.utilizations.extend(load.map(|it| it / active));
            entry.alone.extend(load.filter(|_| others == 0));
            let holder = &mut entry.holder;
            (holder.held_bytes, holder.peak_bytes) = (signed(own.held), holder.peak_bytes.max(signed(own.used)));
            (holder.samples, holder.neighbours) = (holder.samples + 1, holder.neighbours + signed(others as u64));
            (holder.used_bytes, holder.ended) = (Some(signed(own.used)), false);
            if load.map_or(own.used > 0, |it| it >= BUSY) {
                holder.last_busy = Some(now.clone());
            }
        }
        let gone = self.0.iter_mut().filter(|((card, pod), _)| card == gpu && !pods.contains_key(pod));
        gone.map(|(_, it)| it.holder.ended = true).count() > 0
    }

    /// The controller keeps the peaks of each day, and lets old ones go.
    fn start_day(&mut self) {
        self.0.values_mut().for_each(|it| (it.holder.peak_bytes, it.holder.peak_utilization) = (0, None));
    }

    fn report(&mut self) -> Vec<Holder> {
        let close = |Entry { holder, utilizations, alone }: &mut Entry| {
            holder.utilization = mean(&std::mem::take(utilizations)).or(holder.utilization);
            holder.peak_utilization = holder.peak_utilization.max(mean(&std::mem::take(alone)));
            holder.clone()
        };
        self.0.values_mut().map(close).collect()
    }
}

/// `None` if the card does not answer, which says nothing of its pods.
async fn sample(agent: &Agent, card: &Accelerator<'_>, listed: &[berth_proto::pod_resources::Pod]) -> Option<Sample> {
    let (holders, mut pods) = (usage::holders(agent, card, listed).await, BTreeMap::<_, Use>::new());
    let load = if holders.is_empty() {
        None
    } else {
        Some(agent.cards.run(&card.id, PATIENCE, |it| Ok(it.load()?)).await.ok()?)
    };
    for holder in holders {
        let of_part = match holder.part {
            Part::Mig(partition) => partition.profile(&card.model.profiles).map(|it| it.memory),
            _ => card.model.memory,
        };
        let sum = pods.entry(holder.pod).or_default();
        let held = sum.held + holder.share.or(of_part).unwrap_or(0);
        *sum = Use {
            held: held.min(card.model.memory.unwrap_or(held)),
            used: sum.used + holder.used?,
            part: holder.part.partition(),
        };
    }
    Some(Sample { gpu: card.name.clone(), utilization: load.and_then(|it| it.utilization), pods })
}

pub async fn keep(agent: Arc<Agent>) -> Result<()> {
    let seconds = agent.config.gpus.report_seconds;
    let (period, api) = (Duration::from_secs(seconds.into()), Api::<GpuUsage>::all(agent.client.clone()));
    let is_held = |view: &View| {
        !view.plugin_use.is_empty() || view.cards().any(|it| view.records.holdings(&it.uuid).next().is_some())
    };
    let (node, _) =
        (agent.node().await, agent.wait_for(|view| (seconds > 0 && view.cards().next().is_some()).then_some(())).await);
    let stored = patiently(api.get_opt(&node.name)).await.ok().flatten().and_then(|it| it.status);
    let day_of = |time: &Timestamp| time.0.0.as_second() / 86_400;
    let mut day = stored.as_ref().map(|it| day_of(&it.measured_at));
    let (mut log, mut reported) = (Log::restored(stored.unwrap_or_default()), Instant::now());
    loop {
        if log.0.is_empty() {
            agent.wait_for(|view| is_held(view).then_some(())).await;
            reported = Instant::now();
        }
        tick(SAMPLE.min(period)).await;
        let Ok(listed) = pod_resources::list(&agent).await else { continue };
        let (view, now) = (agent.view(), Timestamp(Time(jiff::Timestamp::now())));
        let cards = Vec::from_iter(view.accelerators().into_iter().filter(|it| it.gpu().is_some()));
        let samples = join_all(cards.iter().map(|it| sample(&agent, it, &listed))).await;
        log.0.retain(|(gpu, _), _| cards.iter().any(|it| it.name == *gpu));
        let has_ended = samples.iter().flatten().filter(|it| log.add(it, &now)).count() > 0;
        if !has_ended && (log.0.is_empty() || reported.elapsed() + SAMPLE.min(period) / 2 < period) {
            continue;
        }
        reported = Instant::now();
        let (mut object, node) =
            (GpuUsage::new(&node.name, GpuUsageSpec { report_seconds: seconds.into() }), agent.node().await);
        let owner = node.as_owner();
        let is_new_day = day.replace(day_of(&now)).is_some_and(|it| it != day_of(&now));
        object.status = Some(GpuUsageStatus { measured_at: now, holders: log.report() });
        if is_new_day {
            log.start_day();
        }
        object.metadata.owner_references = Some(vec![owner]);
        let written = patiently(api.patch(
            &agent.arguments.node_name,
            &PatchParams::apply("berth-agent").force(),
            &Patch::Apply(object),
        ))
        .await;
        // With no chart there is no such kind.
        let trouble = written.err().filter(|it| refusal(&**it) != Some(404));
        log.0.retain(|_, it| !it.holder.ended);
        agent
            .report("PublishFailed/usage", trouble.map(|it| format!("writing its GpuUsage: {}", describe(&*it))))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_keeps_its_peaks_across_a_restart_and_is_busy_only_while_it_computes() {
        let at = |second| Timestamp(Time(jiff::Timestamp::from_second(second).unwrap()));
        let sample = |utilization, pods: &[(&str, u64)]| Sample {
            gpu: "gpu-0".into(),
            utilization: Some(utilization),
            pods: pods
                .iter()
                .map(|(name, used)| (format!("n/{name}"), Use { held: 40, used: *used, part: None }))
                .collect(),
        };
        let mut log = Log::default();
        log.add(&sample(20, &[("a", 9), ("idle", 0)]), &at(1));
        log.add(&sample(40, &[("a", 5), ("idle", 0)]), &at(2));
        let mut log = Log::restored(GpuUsageStatus { measured_at: at(2), holders: log.report() });
        assert!(!log.add(&sample(100, &[("a", 5), ("b", 1), ("idle", 0)]), &at(3)));
        assert!(log.add(&sample(0, &[("a", 5), ("idle", 0)]), &at(4)));
        let gist = |it: Holder| (it.peak_bytes, it.peak_utilization, it.last_busy, it.neighbours, it.ended);
        let all = Vec::from_iter(log.report().into_iter().map(gist));
        assert_eq!(
            all,
            [(9, Some(30), Some(at(3)), 1, false), (1, None, Some(at(3)), 1, true), (0, None, None, 5, false)]
        );
    }
}
