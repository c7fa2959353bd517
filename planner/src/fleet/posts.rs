//! What a worker is told to do about a job, and what comes of it.

use super::Dispatch;
use crate::Time;

pub(super) struct Post {
    pub order: Order,
    /// Which of the job's orders it is. One that has only been found has none until a plan has weighed it.
    pub serial: Option<u64>,
    pub since: Time,
    /// To this order.
    pub answer: Answer,
    /// When the answer became one of its kind.
    pub answered: Time,
    /// The last that it was granted.
    pub flavors: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    /// It is to have a copy of the Workload, and no job.
    Offer(Terms),
    /// It is to have the job too.
    Run,
    Withdraw,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    /// The pools that it may use.
    pub flavors: Vec<String>,
    /// Whether it may preempt and ask for nodes.
    pub may_disturb: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Silent,
    Waiting(String),
    /// It could not run there, whatever else ended.
    Never(String),
    /// Nodes are being made for it, or other work is leaving for it.
    Preparing {
        flavors: Vec<String>,
        message: String,
    },
    Admitted(Grant),
    Failed {
        cause: Cause,
        message: String,
    },
    /// Nothing of it is left there, and none of its pods runs.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// It got no nodes.
    StockOut,
    /// It had some, and they went.
    NodesLost,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub flavors: Vec<String>,
    pub footing: Footing,
    /// Whether its pods have all been ready, or have ended.
    pub is_ready: bool,
    pub bound: u32,
    pub unbound: u32,
    /// Since when the scheduler has refused one of its pods, and in what words.
    pub refused: Option<(Time, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Footing {
    #[default]
    QuotaAlone,
    /// Nodes have been chosen for it. If it loses them, the worker will say.
    Placed,
    /// An autoscaler is expected to add nodes for its pods.
    AwaitsNodes,
}

impl Dispatch {
    /// Returns whether it is news.
    pub(super) fn order(&mut self, worker: &str, order: Order, now: Time) -> bool {
        let old = self.posts.get_mut(worker);
        if old.as_ref().is_some_and(|it| it.order == order) {
            return false;
        }
        let flavors = old.map(|it| std::mem::take(&mut it.flavors)).unwrap_or_default();
        self.orders_given += 1;
        let post =
            Post { order, serial: Some(self.orders_given), since: now, answer: Answer::Silent, answered: now, flavors };
        self.posts.insert(worker.into(), post);
        true
    }

    /// With its number, for the answer. One worker's orders must be carried out one at a time.
    pub fn order_for(&self, worker: &str) -> Option<(u64, Order)> {
        self.posts.get(worker).and_then(|it| Some((it.serial?, it.order.clone())))
    }

    /// Returns whether it is news.
    pub fn hear(&mut self, worker: &str, serial: u64, answer: Answer, now: Time) -> bool {
        let Some(post) = self.posts.get_mut(worker).filter(|it| it.serial == Some(serial) && it.answer != answer)
        else {
            return false;
        };
        if std::mem::discriminant(&post.answer) != std::mem::discriminant(&answer) {
            post.answered = now;
        }
        if let Answer::Preparing { flavors, .. } | Answer::Admitted(Grant { flavors, .. }) = &answer
            && !flavors.is_empty()
        {
            post.flavors.clone_from(flavors);
        }
        post.answer = answer;
        true
    }

    /// For something of the job's that is seen on a worker. With `terms` it is an earlier leader's offer, which stands.
    pub fn find(&mut self, worker: &str, terms: Option<Terms>, now: Time) {
        if !self.posts.contains_key(worker) {
            self.order(worker, terms.map_or(Order::Withdraw, Order::Offer), now);
            self.posts.entry(worker.into()).and_modify(|it| it.serial = None);
        }
    }

    /// The last that the worker has given it.
    pub fn flavors_in(&self, worker: &str) -> &[String] {
        self.posts.get(worker).map_or(&[], |it| &it.flavors)
    }

    pub fn workers(&self) -> impl Iterator<Item = &String> {
        self.posts.keys()
    }
}
