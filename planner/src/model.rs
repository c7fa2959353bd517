//! What the planner is told: a digest of each object.

use std::{collections::BTreeMap, fmt};

use crate::{Amount, Labels, Requirement, Taint, Toleration};

/// Names an object. The namespace is empty for one of the whole cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// Changes whenever its object does.
#[derive(Clone, Debug, PartialEq)]
pub struct Version(pub String);

pub type Resources = BTreeMap<String, Amount>;

/// An object's new state; `None` if it is gone.
#[derive(Clone, Debug)]
pub enum Event {
    Namespace(String, Option<Labels>),
    Flavor(String, Option<Flavor>),
    ClusterQueue(String, Option<ClusterQueue>),
    LocalQueue(Key, Option<LocalQueue>),
    /// A workload that has finished is gone too.
    Workload(Key, Option<Workload>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flavor {
    pub node_labels: Labels,
    /// Only those that keep pods away.
    pub taints: Vec<Taint>,
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterQueue {
    pub groups: Vec<ResourceGroup>,
    /// Whether a workload that does not fit holds up those behind it.
    pub strict: bool,
    /// `None` admits from no namespace, and an empty list from all.
    pub namespaces: Option<Vec<Requirement>>,
    pub stopped: bool,
    /// Why the queue cannot be used as it is written.
    pub fault: Option<String>,
}

/// Resources that a pod set takes from one flavor.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceGroup {
    pub resources: Vec<String>,
    /// Each flavor's quota, in the order to try them.
    pub flavors: Vec<(String, Resources)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LocalQueue {
    pub cluster_queue: String,
    pub stopped: bool,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub version: Version,
    /// A LocalQueue of the workload's namespace.
    pub queue: String,
    pub priority: i32,
    /// When it was submitted: seconds, and what orders the workloads of one second.
    pub submitted: (i64, i64),
    pub active: bool,
    pub state: State,
}

#[derive(Clone, Debug)]
pub enum State {
    Pending(Vec<PodSet>),
    /// What it needs cannot be worked out, for this reason.
    Invalid(String),
    Admitted(Admission),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSet {
    pub name: String,
    pub count: u32,
    /// For all the pods together. A queue must cover each of these.
    pub requests: Resources,
    /// These take quota only in a queue that covers them. `None` is an amount that cannot be known.
    pub if_covered: BTreeMap<String, Option<Amount>>,
    /// The node selector and required affinity. A node must meet all the requirements of one term, if there are any.
    pub node_terms: Vec<Vec<Requirement>>,
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admission {
    pub cluster_queue: String,
    pub pod_sets: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub pod_set: String,
    pub count: u32,
    pub usage: Vec<(Slot, Amount)>,
}

/// One resource of one flavor: what quota is counted in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub flavor: String,
    pub resource: String,
}

pub type Usage = BTreeMap<Slot, Amount>;

impl Admission {
    pub fn usage(&self) -> impl Iterator<Item = &(Slot, Amount)> {
        self.pod_sets.iter().flat_map(|assignment| &assignment.usage)
    }
}
