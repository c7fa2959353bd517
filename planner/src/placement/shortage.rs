//! Why a gang does not fit, in numbers.

use std::cmp::Reverse;

use super::{Book, Cluster, Wish, allocator::Rails, counts::Counts, kit::Gap, room::Miss, trial::layers};
use crate::{Amount, Key, Reach};

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub pod_set: String,
    pub lack: Lack,
    /// Whether it would not fit on these nodes if they were empty. The numbers are then those of empty nodes.
    pub is_permanent: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Lack {
    /// None has its labels, is ready, and has no taint against it.
    NoNode,
    /// `node` has the most, here and in the next.
    Devices {
        what: String,
        needed: usize,
        most: usize,
        node: String,
    },
    Resource {
        resource: String,
        needed: Amount,
        most: Amount,
        node: String,
    },
    /// There are enough devices, but not as its claims must have them.
    Constraints {
        node: String,
    },
    Ports,
    /// Some pods fit. `each` is what one asks for first, and `domain` is a level and its value with the most room.
    Pods {
        needed: u32,
        each: Option<(u32, String)>,
        most: u64,
        domain: Option<(String, String)>,
        slice: Option<(String, u32)>,
    },
    /// There is room for the pods, but not beside the other sets, or not where other pods let them go.
    Company,
    /// The room is kept for this workload.
    Kept(Key),
    /// The planner is [terse](crate::Settings::is_terse).
    Unexplained,
}

impl Cluster {
    pub fn shortage(&mut self, wishes: &[Wish], failed: usize) -> Shortage {
        self.hopeless(wishes).unwrap_or_else(|| {
            let lack = self.lack(&wishes[failed], Book::Both).unwrap_or(Lack::Company);
            Shortage { pod_set: wishes[failed].name.clone(), lack, is_permanent: false }
        })
    }

    /// Of a set that would not fit on these nodes if they were empty.
    pub fn hopeless(&mut self, wishes: &[Wish]) -> Option<Shortage> {
        let (wish, lack) =
            wishes.iter().filter(|it| it.count > 0).find_map(|it| Some((it, self.lack(it, Book::Empty)?)))?;
        Some(Shortage { pod_set: wish.name.clone(), lack, is_permanent: true })
    }

    /// `None` if there is room for its pods, as far as counting tells.
    fn lack(&mut self, wish: &Wish, book: Book) -> Option<Lack> {
        let (key, needs) = (self.prepare(&wish.ask.needs, Rails::MAX, book), &wish.ask.needs);
        let tree = wish.topology.is_binding().then(|| self.tree(&wish.levels));
        tree.iter().for_each(|tree| self.sum(&key, tree));
        let view = &self.views[&key];
        if view.total == 0 {
            let Some(&(miss, Reverse(node))) = view.misses.last() else { return Some(Lack::NoNode) };
            let node = self.name(node).to_string();
            return Some(match miss {
                Miss::Devices(Gap::Count { request, free, needed }) => {
                    Lack::Devices { what: needs.wants.requests[request][0].what.clone(), needed, most: free, node }
                }
                Miss::Devices(Gap::Constraints) => Lack::Constraints { node },
                Miss::Resource(at, most) => {
                    let (resource, needed) = needs.requests.iter().nth(at)?;
                    Lack::Resource { resource: resource.clone(), needed: *needed, most, node }
                }
                Miss::Port => Lack::Ports,
            });
        }
        let (mut most, mut domain) = (view.total, None);
        if let Some(tree) = tree {
            let level = if let Reach::Required(level) = &wish.topology.reach { Some(level) } else { None };
            let (counts, layers) = (Counts::new(view, [].into_iter(), None), layers(wish, &tree).0);
            let room = |it| (tree.room(it, &counts, &layers), Reverse(it.index));
            let best = tree.domains(level.map_or(0, |it| tree.depth_of(it))).max_by_key(|it| room(*it))?;
            let labels = &self.sites[tree.nodes(best)[0]].node.as_ref()?.labels;
            (most, domain) = (room(best).0, level.map(|it| (it.clone(), labels.get(it).cloned().unwrap_or_default())));
        }
        let asks = || needs.wants.requests.iter().filter_map(|it| it.first());
        let each = asks().next().and_then(|first| {
            let mut counts = asks().filter(|it| it.what == first.what).map(|it| it.count);
            Some((counts.try_fold(0, |sum: u32, it| Some(sum.saturating_add(it?)))?, first.what.clone()))
        });
        let slice = wish.topology.slices.first().cloned();
        (most < wish.count.into()).then_some(Lack::Pods { needed: wish.count, each, most, domain, slice })
    }
}
