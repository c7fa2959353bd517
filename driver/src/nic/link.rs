//! A network namespace's links as plain data, and which of them the namespace itself depends on.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

pub(super) const MAIN_TABLE: u32 = 254;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cidr {
    pub ip: IpAddr,
    pub prefix: u8,
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub destination: Cidr,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub table: u32,
    pub metric: u32,
    pub scope: u8,
    pub protocol: u8,
    pub onlink: bool,
}

impl Route {
    /// Whether traffic with nowhere else to go takes it.
    pub(super) fn is_default(&self) -> bool {
        self.destination.prefix == 0 && self.table == MAIN_TABLE
    }
}

/// What a link loses, or may have changed, when it visits another namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    pub mac: Vec<u8>,
    pub mtu: u32,
    pub up: bool,
    /// Those of global scope.
    pub addresses: Vec<Cidr>,
    /// Those that the kernel does not derive from the addresses.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub settings: Settings,
    /// `device` for hardware, else the kind of virtual link.
    pub kind: String,
    pub encapsulation: String,
    /// The operational state, such as `up`.
    pub state: String,
    pub alias: String,
}

/// A link, with what holds only within its present namespace.
#[derive(Clone, Debug, Default)]
pub(super) struct Placed {
    pub index: u32,
    pub link: Link,
    /// The bond or bridge that it belongs to.
    pub controller: Option<u32>,
    /// The link that it is stacked on, as a VLAN is.
    pub lower: Option<u32>,
}

/// The links that the host cannot do without: its uplinks, and those that are part of another link.
pub(super) fn in_use(links: &[Placed], own: &[IpAddr]) -> BTreeSet<u32> {
    let parts = links.iter().flat_map(|placed| [placed.controller.map(|_| placed.index), placed.lower]).flatten();
    uplinks(links, own).into_iter().chain(parts).collect()
}

/// The links that carry one of `own` addresses or a default route, and all that those are made of.
pub(super) fn uplinks(links: &[Placed], own: &[IpAddr]) -> BTreeSet<u32> {
    let defaults = |placed: &Placed| -> Vec<(bool, u32)> {
        let routes = placed.link.settings.routes.iter().filter(|route| route.is_default());
        routes.map(|route| (route.destination.ip.is_ipv4(), route.metric)).collect()
    };
    // DHCP gives data NICs default routes too, but behind the uplink's.
    let all: Vec<_> = links.iter().flat_map(defaults).collect();
    let wins = |(v4, metric): (bool, u32)| all.iter().all(|other| other.0 != v4 || other.1 >= metric);

    let carries = |placed: &&Placed| {
        placed.link.settings.addresses.iter().any(|address| own.contains(&address.ip))
            || defaults(placed).into_iter().any(wins)
    };
    let (mut found, mut next) = (BTreeSet::new(), Vec::from_iter(links.iter().filter(carries)));
    while let Some(upper) = next.pop() {
        if found.insert(upper.index) {
            next.extend(links.iter().filter(|it| it.controller == Some(upper.index) || upper.lower == Some(it.index)));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(index: u32, edit: impl FnOnce(&mut Placed)) -> Placed {
        let mut placed = Placed { index, ..Placed::default() };
        edit(&mut placed);
        placed
    }

    fn default_route(index: u32, ip: &str, table: u32, metric: u32) -> Placed {
        let destination = Cidr { ip: ip.parse().unwrap(), prefix: 0 };
        let route =
            Route { destination, gateway: None, source: None, table, metric, scope: 0, protocol: 0, onlink: false };
        link(index, |placed| placed.link.settings.routes.push(route))
    }

    #[test]
    fn only_the_winning_default_route_of_each_family_makes_an_uplink() {
        let links = [
            default_route(1, "0.0.0.0", MAIN_TABLE, 100),
            default_route(2, "0.0.0.0", MAIN_TABLE, 200),
            default_route(3, "::", MAIN_TABLE, 1024),
            default_route(4, "0.0.0.0", 7, 0),
            default_route(5, "0.0.0.0", MAIN_TABLE, 100),
        ];
        assert_eq!(in_use(&links, &[]), [1, 3, 5].into());
    }

    #[test]
    fn the_nodes_address_a_bond_and_a_vlan_each_hold_a_link() {
        let own = "10.0.0.5".parse().unwrap();
        let links = [
            link(1, |placed| placed.link.settings.addresses.push(Cidr { ip: own, prefix: 24 })),
            link(2, |placed| placed.controller = Some(9)),
            link(3, |_| ()),
            link(4, |placed| placed.lower = Some(3)),
            link(5, |_| ()),
        ];
        assert_eq!(in_use(&links, &[own]), [1, 2, 3].into());
        assert_eq!(uplinks(&links, &[own]), [1].into());
    }

    #[test]
    fn the_ports_of_a_bond_under_the_nodes_vlan_are_uplinks() {
        let mut vlan = default_route(4, "0.0.0.0", MAIN_TABLE, 0);
        vlan.lower = Some(3);
        let links = [link(1, |port| port.controller = Some(3)), link(2, |_| ()), link(3, |_| ()), vlan];
        assert_eq!(uplinks(&links, &[]), [1, 3, 4].into());
    }
}
