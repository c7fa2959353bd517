//! All that counting needs of a menu. Most classes of a cluster have one of a few, which then stay in the processor's cache.

use super::{Choice, Menu};
use crate::{Needs, quota::Load, shelf::Shared};

/// By course: the options that suit it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Sketch(pub Vec<Vec<Serving>>);

/// The fewest pods of a course, in one flavor.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Serving {
    pub load: Load,
    pub pods: u32,
    /// Absent if it is not for the nodes that there are to say whether they have room.
    pub needs: Option<Shared<Needs>>,
    /// The flavor, if it gains nodes.
    pub elastic: Option<String>,
}

impl Sketch {
    pub fn new(menu: &Menu) -> Self {
        let serving = |choice: &Choice, pods| {
            let wish = choice.wish.as_ref().filter(|_| pods > 0 && !choice.is_checked);
            let elastic = wish.filter(|it| it.policy.is_elastic).map(|_| choice.name.clone());
            Serving {
                load: choice.amounts(pods).collect(),
                pods,
                needs: wish.map(|it| Shared(it.ask.needs.clone())),
                elastic,
            }
        };
        let courses = menu.courses.iter().map(|course| {
            course.options.iter().filter(|it| it.unsuitable.is_none()).map(|it| serving(it, course.fewest)).collect()
        });
        Self(courses.collect())
    }
}
