//! The user's manifests, as events for the planner.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::{kueue, report::decode};
use berth_digest as digest;
use berth_planner::{Event, Flavor, Inactive, Key, Labels, LocalQueue, Planner, Settings, Time, Trouble};
use kube::ResourceExt;
use serde_json::Value;

use crate::simulate::{
    machines::{Factory, Machine},
    source::Source,
};

const MOST_BYTES: usize = 16 << 20;
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Default)]
pub struct Queues {
    settings: Settings,
    events: Vec<Event>,
    flavors: BTreeMap<String, Flavor>,
    cluster_queues: BTreeSet<String>,
    local_queues: BTreeMap<Key, LocalQueue>,
    namespaces: BTreeMap<String, Labels>,
    pub priorities: BTreeMap<String, i32>,
    pub notes: Vec<String>,
}

fn documents(path: &Path) -> Result<Vec<Value>> {
    let (mut source, mut text) = (Source::open(path)?, String::new());
    while let Some(line) = source.next_line()? {
        text.extend([&line, "\n"]);
        ensure!(text.len() <= MOST_BYTES, "{}: it is larger than 16 MiB", source.name);
    }
    let all: Vec<Value> = serde_saphyr::from_multiple(&text).with_context(|| source.name.clone())?;
    // As `kubectl get -o yaml` prints them.
    let listed = |mut it: Value| {
        it.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_else(|| vec![it])
    };
    Ok(all.into_iter().filter(|it| !it.is_null()).flat_map(listed).collect())
}

impl Queues {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut queues = Self::default();
        for path in paths {
            for (index, document) in documents(path)?.into_iter().enumerate() {
                let [kind, name] = [&document["kind"], &document["metadata"]["name"]].map(Value::as_str);
                let what =
                    kind.zip(name).map_or(format!("object {}", index + 1), |(kind, name)| format!("{kind} {name}"));
                queues.add(document).map_err(|why| anyhow!("{}: {what}: {why}", path.display()))?;
            }
        }
        ensure!(!queues.cluster_queues.is_empty(), "{}: it has no ClusterQueue", paths[0].display());
        Ok(queues)
    }

    fn add(&mut self, mut object: Value) -> Result<(), String> {
        let kind = object["kind"].as_str().ok_or("kind: say what it is, such as ClusterQueue")?.to_owned();
        if kind == "Configuration" {
            return self.configure(&object);
        }
        let name = object["metadata"]["name"]
            .as_str()
            .ok_or("metadata.name: give it a name, in quotes if it is a number")?
            .to_owned();
        if object["apiVersion"] == "kueue.x-k8s.io/v1beta1" {
            kueue::v1beta1::convert(&mut object, "kueue.x-k8s.io/v1beta2");
        }
        if let Some(fields) = object.as_object_mut() {
            fields.remove("status");
            fields.entry("spec").or_insert_with(|| serde_json::json!({}));
        }
        match &*kind {
            "ResourceFlavor" => {
                let object = read(&object)?;
                digest::check_flavor(&object)?;
                // The nodes are those of the list.
                self.flavors.insert(name, Flavor { is_elastic: Some(false), ..digest::flavor(&object) });
            }
            "ClusterQueue" => {
                let mut queue = digest::cluster_queue(&read(&object)?);
                queue.member.fault.clone().map_or(Ok(()), Err)?;
                if !std::mem::take(&mut queue.checks).is_empty() {
                    self.notes.push(format!("The admission checks of ClusterQueue {name} pass at once."));
                }
                self.cluster_queues.insert(name.clone());
                self.events.push(Event::ClusterQueue(name, Some(queue)));
            }
            "Cohort" => {
                let cohort = digest::cohort(&read::<kueue::Cohort>(&object)?.spec);
                cohort.fault.clone().map_or(Ok(()), Err)?;
                self.events.push(Event::Cohort(name, Some(cohort)));
            }
            "LocalQueue" => {
                let object: kueue::LocalQueue = read(&object)?;
                let (queue, fault) = digest::local_queue(&object);
                fault.map_or(Ok(()), Err)?;
                self.local_queues.insert(Key::new(object.namespace().unwrap_or("default".into()), name), queue);
            }
            "Topology" => {
                let levels = read::<kueue::Topology>(&object)?.spec.levels.into_iter().map(|it| it.node_label);
                self.events.push(Event::Topology(name, Some(levels.collect())));
            }
            "WorkloadPriorityClass" | "PriorityClass" => {
                self.priorities.insert(name, decode(&object["value"]).map_err(|why| format!("value: {why}"))?);
            }
            "Namespace" => {
                let labels: Option<Labels> = decode(&object["metadata"]["labels"])?;
                self.namespaces.insert(name, labels.unwrap_or_default());
            }
            _ => self.notes.push(format!("{kind} {name} has no part in the replay.")),
        }
        Ok(())
    }

    fn configure(&mut self, object: &Value) -> Result<(), String> {
        let mut fair = object["fairSharing"].clone();
        // v1beta1 has a switch.
        let switch = fair.as_object_mut().and_then(|it| it.remove("enable"));
        let is_on = switch.map_or(object["apiVersion"] != "config.kueue.x-k8s.io/v1beta1", |it| it == true);
        let fair: Option<_> = decode(&fair).map_err(|why| format!("fairSharing: {why}"))?;
        let past: Option<_> =
            decode(&object["admissionFairSharing"]).map_err(|why| format!("admissionFairSharing: {why}"))?;
        let is_read =
            |key: &str| ["apiVersion", "kind", "metadata", "fairSharing", "admissionFairSharing"].contains(&key);
        let others = object.as_object().into_iter().flat_map(|it| it.keys()).filter(|it| !is_read(it));
        self.notes.extend(others.map(|key| format!("The Configuration's {key:.64} has no part in the replay.")));
        self.settings = digest::settings(fair.as_ref().filter(|_| is_on), past.as_ref());
        Ok(())
    }

    /// A LocalQueue of its name, or in a namespace of its name; or else a ClusterQueue of its name; or the same for `default`.
    pub fn queue_of(&mut self, team: &str) -> Option<Key> {
        [team, "default"].into_iter().find_map(|name| {
            let by = |is_it: &dyn Fn(&Key) -> bool| self.local_queues.keys().find(|it| is_it(it)).cloned();
            let local = by(&|it| it.name == name || it.to_string() == name).or_else(|| by(&|it| it.namespace == name));
            local.or_else(|| {
                let queue = LocalQueue {
                    cluster_queue: self.cluster_queues.get(name)?.clone(),
                    stopped: false,
                    weight: 1.0,
                    budget: None,
                };
                self.local_queues.insert(Key::new(name, name), queue);
                Some(Key::new(name, name))
            })
        })
    }

    pub fn planner(&mut self, machines: &[Machine]) -> Result<Planner> {
        let (mut planner, mut factory) = (Planner::new(self.settings.clone()), Factory::default());
        let nodes = Vec::from_iter(machines.iter().map(|it| (it.name.clone(), factory.node(it))));
        for (name, flavor) in &self.flavors {
            if !nodes.iter().any(|it| flavor.node_labels.iter().all(|(key, value)| it.1.labels.get(key) == Some(value)))
            {
                self.notes
                    .push(format!("No node has the labels of flavor {name}; give them in the column model or labels."));
            }
            planner.apply(Event::Flavor(name.clone(), Some(flavor.clone())));
        }
        nodes.into_iter().for_each(|(name, node)| planner.apply(Event::Node(name, Some(node))));
        self.events.drain(..).for_each(|it| planner.apply(it));
        for (key, queue) in &self.local_queues {
            let mut labels = self.namespaces.get(&key.namespace).cloned().unwrap_or_default();
            labels.insert(NAME_LABEL.into(), key.namespace.clone());
            planner.apply(Event::Namespace(key.namespace.clone(), Some(labels)));
            planner.apply(Event::LocalQueue(key.clone(), Some(queue.clone())));
        }
        planner.decide(Time::ZERO);
        for name in &self.cluster_queues {
            if let Some(Inactive::ClusterQueue(_, Trouble::NoFlavor(flavor))) =
                planner.cluster_queue(name).and_then(|it| it.inactive)
            {
                bail!(
                    "ClusterQueue {name}: spec.resourceGroups: there is no ResourceFlavor {flavor}; add it to --queues"
                );
            }
        }
        Ok(planner)
    }
}

/// Fails on a field that it does not know, as kubectl would.
fn read<T: serde::de::DeserializeOwned + serde::Serialize>(object: &Value) -> Result<T, String> {
    fn unknown(given: &Value, known: &Value) -> Option<String> {
        let is_blank = |it: &Value| {
            it.is_null()
                || *it == ""
                || it.as_array().is_some_and(Vec::is_empty)
                || it.as_object().is_some_and(|it| it.is_empty())
        };
        match given {
            Value::Object(fields) => fields.iter().filter(|it| !is_blank(it.1)).find_map(|(name, it)| {
                let rest = known.get(name).map_or(Some(String::new()), |known| unknown(it, known))?;
                Some(format!(".{name}{rest}"))
            }),
            Value::Array(items) => {
                items.iter().enumerate().find_map(|(at, it)| Some(format!("[{at}]{}", unknown(it, known.get(at)?)?)))
            }
            _ => None,
        }
    }
    let read: T = decode(object)?;
    let stray = unknown(&object["spec"], &serde_json::json!(read)["spec"]);
    stray.map_or(Ok(read), |path| Err(format!("spec{path}: there is no such field; check its spelling")))
}
