//! The annotations by which work is sent to other clusters.

use std::time::Duration;

use berth_api::names::{
    CLUSTERS_ANNOTATION, FAILOVER_ANNOTATION, MOST_LOSSES_ANNOTATION, PREEMPTIBLE_ANNOTATION, PREFER_ANNOTATION,
    PRICE_ANNOTATION, SPOT_ANNOTATION,
};
use berth_planner::{
    Labels,
    fleet::{Pool, Spot, Wishes},
};

use crate::{Span, queues::annotated};

/// Of a job or its Workload.
pub fn wishes(all: &Labels) -> Result<Wishes, String> {
    let spot = annotated(all, SPOT_ANNOTATION, |text| match text {
        "never" => Ok(Spot::Never),
        "allowed" => Ok(Spot::Allowed),
        "only" => Ok(Spot::Only),
        _ => Err("write never, allowed or only".into()),
    });
    let failover = annotated(all, FAILOVER_ANNOTATION, |text| {
        let lease = Span::try_from(text.to_owned())?.0;
        let is_sane = (Duration::from_secs(10)..=Duration::from_hours(24)).contains(&lease);
        is_sane.then_some(lease).ok_or("write a time from 10s to 24h".into())
    });
    let most_losses =
        annotated(all, MOST_LOSSES_ANNOTATION, |it| it.parse().map_err(|_| "write a whole number".into()));
    Ok(Wishes {
        only: names(all, CLUSTERS_ANNOTATION),
        preferred: names(all, PREFER_ANNOTATION),
        spot: spot?.unwrap_or_default(),
        most_losses: most_losses?,
        failover: failover?,
    })
}

pub fn names(all: &Labels, key: &str) -> Vec<String> {
    let names = all.get(key).into_iter().flat_map(|it| it.split([',', ';'])).map(str::trim);
    names.filter(|it| !it.is_empty()).map(Into::into).collect()
}

/// Of a flavor, or of a worker that tells of none. It has no nodes. An annotation that cannot be read counts as absent.
pub fn tariff(all: &Labels) -> Pool {
    Pool {
        price: price(all).unwrap_or_default(),
        is_preemptible: is_preemptible(all) == Ok(Some(true)),
        ..Pool::default()
    }
}

pub fn check_tariff(all: &Labels) -> Result<(), String> {
    price(all).and(is_preemptible(all)).map(drop)
}

fn price(all: &Labels) -> Result<Option<f64>, String> {
    annotated(all, PRICE_ANNOTATION, |text| {
        let price = text.parse().ok().filter(|it| (0.0..1e12).contains(it));
        price.ok_or("write what one accelerator costs for an hour, as a plain number like 2.50".into())
    })
}

fn is_preemptible(all: &Labels) -> Result<Option<bool>, String> {
    annotated(all, PREEMPTIBLE_ANNOTATION, |it| it.parse().map_err(|_| "write true or false".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wish_or_a_price_that_cannot_be_read_is_named() {
        let one = |key: &str, text: &str| Labels::from([(key.into(), text.into())]);
        assert_eq!(wishes(&one(PREFER_ANNOTATION, " a, b;")).unwrap().preferred, ["a", "b"]);
        assert_eq!(tariff(&one(PRICE_ANNOTATION, "2.5")).price, Some(2.5));
        for (key, text) in [(SPOT_ANNOTATION, "true"), (FAILOVER_ANNOTATION, "1s"), (MOST_LOSSES_ANNOTATION, "-1")] {
            assert!(wishes(&one(key, text)).unwrap_err().starts_with(&format!("the annotation {key}: write")));
        }
        for text in ["$2", "2,5", "NaN", "-1"] {
            let all = one(PRICE_ANNOTATION, text).into_iter().chain(one(PREEMPTIBLE_ANNOTATION, "true")).collect();
            assert!(check_tariff(&all).unwrap_err().ends_with("like 2.50"));
            assert_eq!((tariff(&all).price, tariff(&all).is_preemptible), (None, true));
        }
    }
}
