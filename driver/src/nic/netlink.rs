//! Reads and changes the links of one network namespace.

use std::{
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
    path::Path,
};

use futures::TryStreamExt;
use nix::sched::{CloneFlags, setns};
use rtnetlink::{
    Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteType},
    },
};
use tokio::task::JoinHandle;

use super::{
    Error,
    link::{Cidr, Placed, Route, Settings},
};

pub(super) struct Namespace {
    file: File,
    handle: Handle,
    connection: JoinHandle<()>,
}

impl Drop for Namespace {
    /// An open socket would keep a pod's namespace alive, and the NIC in it.
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Namespace {
    pub fn own() -> Result<Self, Error> {
        let path = Path::new("/proc/self/ns/net");
        let open = || Ok(Self::new(File::open(path)?, connect()?));
        open().map_err(|error| Error::Namespace(path.into(), error))
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = File::open(path)?;
            let runtime = tokio::runtime::Handle::current();
            // A socket stays in the namespace where it was made. The thread that goes there ends there.
            let enter = || {
                let _runtime = runtime.enter();
                setns(&file, CloneFlags::CLONE_NEWNET)?;
                connect()
            };
            let socket =
                std::thread::scope(|scope| scope.spawn(enter).join().expect("opening a socket does not panic"))?;
            Ok(Self::new(file, socket))
        };
        open().map_err(|error| Error::Namespace(path.into(), error))
    }

    fn new(file: File, (handle, connection): (Handle, JoinHandle<()>)) -> Self {
        Self { file, handle, connection }
    }

    pub async fn links(&self) -> Result<Vec<Placed>, Error> {
        let failed = |error| Error::Netlink("list links".into(), Box::new(error));
        let mut links: Vec<_> = self.handle.link().get().execute().map_ok(link).try_collect().await.map_err(failed)?;

        let mut addresses = self.handle.address().get().execute();
        while let Some(message) = addresses.try_next().await.map_err(failed)? {
            if let Some(placed) = links.iter_mut().find(|placed| placed.index == message.header.index) {
                placed.link.settings.addresses.extend(address(&message));
            }
        }
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let mut messages = self.handle.route().get(request).execute();
            while let Some(message) = messages.try_next().await.map_err(failed)? {
                for (index, route) in routes(&message) {
                    if let Some(placed) = links.iter_mut().find(|placed| placed.index == index) {
                        placed.link.settings.routes.push(route);
                    }
                }
            }
        }
        Ok(links)
    }

    /// Moves a link to `to` and renames it there, in one request. It arrives down, without addresses.
    pub async fn send(&self, placed: &Placed, to: &Self, name: &str) -> Result<(), Error> {
        let request = LinkUnspec::new_with_index(placed.index).setns_by_fd(to.file.as_raw_fd()).name(name);
        self.set(request.build(), format!("move {} to another namespace", placed.link.settings.name)).await
    }

    /// Gives a link what it lacks of `wanted`, so that a second call changes nothing.
    pub async fn configure(&self, placed: &Placed, wanted: &Settings) -> Result<(), Error> {
        let (index, found, name) = (placed.index, &placed.link.settings, &wanted.name);
        let change = || LinkUnspec::new_with_index(index);
        let mut up = found.up;
        if found.name != *name || found.mac != wanted.mac {
            self.set(change().down().build(), format!("set {} down", found.name)).await?;
            up = false;
        }
        if found.name != *name {
            self.set(change().name(name).build(), format!("rename {} to {name}", found.name)).await?;
        }
        if found.mac != wanted.mac {
            self.set(change().address(wanted.mac.clone()).build(), format!("set the MAC address of {name}")).await?;
        }
        if found.mtu != wanted.mtu {
            self.set(change().mtu(wanted.mtu).build(), format!("set the MTU of {name}")).await?;
        }
        for address in wanted.addresses.iter().filter(|address| !found.addresses.contains(address)) {
            let mut request = self.handle.address().add(index, address.ip, address.prefix);
            // It is this NIC's already, and no route can name it as a source while duplicates are looked for.
            request.message_mut().header.flags.set(AddressHeaderFlags::Nodad, address.ip.is_ipv6());
            unless_present(request.execute().await, || format!("add {address} to {name}"))?;
        }
        if up != wanted.up {
            let request = if wanted.up { change().up() } else { change().down() };
            self.set(request.build(), format!("set the state of {name}")).await?;
        }
        // A gateway must be reachable before a route can name it.
        let mut missing: Vec<_> = wanted.routes.iter().filter(|route| !up || !found.routes.contains(route)).collect();
        missing.sort_by_key(|route| route.gateway.is_some());
        for route in missing {
            let added = self.handle.route().add(route_message(index, route)).execute().await;
            unless_present(added, || format!("add the route to {} on {name}", route.destination))?;
        }
        Ok(())
    }

    async fn set(&self, message: LinkMessage, action: String) -> Result<(), Error> {
        self.handle.link().set(message).execute().await.map_err(|error| Error::Netlink(action, Box::new(error)))
    }
}

fn connect() -> io::Result<(Handle, JoinHandle<()>)> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    Ok((handle, tokio::spawn(connection)))
}

/// The host's DHCP client may be faster, and two NICs in one subnet have the same routes.
fn unless_present(result: Result<(), rtnetlink::Error>, action: impl FnOnce() -> String) -> Result<(), Error> {
    match result {
        Err(rtnetlink::Error::NetlinkError(error)) if error.to_io().kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.map_err(|error| Error::Netlink(action(), Box::new(error))),
    }
}

fn link(message: LinkMessage) -> Placed {
    let mut placed = Placed { index: message.header.index, ..Placed::default() };
    let link = &mut placed.link;
    link.settings.up = message.header.flags.contains(LinkFlags::Up);
    link.kind = "device".into();
    link.encapsulation = message.header.link_layer_type.to_string().to_lowercase();
    let foreign = message.attributes.iter().any(|attribute| matches!(attribute, LinkAttribute::LinkNetNsId(_)));
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.settings.name = name,
            LinkAttribute::Address(mac) => link.settings.mac = mac,
            LinkAttribute::Mtu(mtu) => link.settings.mtu = mtu,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::OperState(state) => link.state = format!("{state:?}").to_lowercase(),
            LinkAttribute::Controller(index) => placed.controller = Some(index),
            // A veth's peer in another namespace is named by that namespace's index.
            LinkAttribute::Link(index) if !foreign && index != placed.index => placed.lower = Some(index),
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    if let LinkInfo::Kind(kind) = info {
                        link.kind = kind.to_string();
                    }
                }
            }
            _ => {}
        }
    }
    placed
}

fn address(message: &AddressMessage) -> Option<Cidr> {
    // IPv4 has the link's own address in Local; IPv6 has only Address.
    let ips = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Local(ip) => Some((0, *ip)),
        AddressAttribute::Address(ip) => Some((1, *ip)),
        _ => None,
    });
    let (_, ip) = ips.min().filter(|_| message.header.scope == AddressScope::Universe)?;
    Some(Cidr { ip, prefix: message.header.prefix_len })
}

/// The route once for each link that it leaves by.
fn routes(message: &RouteMessage) -> Vec<(u32, Route)> {
    let header = &message.header;
    if header.kind != RouteType::Unicast || header.protocol == RouteProtocol::Kernel {
        return Vec::new();
    }
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(*ip)),
        _ => None,
    };
    let gateway = |attributes: &[RouteAttribute]| {
        attributes.iter().find_map(|attribute| if let RouteAttribute::Gateway(to) = attribute { ip(to) } else { None })
    };
    let v4 = header.address_family == AddressFamily::Inet;
    let anywhere = if v4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let mut route = Route {
        destination: Cidr { ip: anywhere, prefix: header.destination_prefix_length },
        gateway: None,
        source: None,
        table: header.table.into(),
        metric: 0,
        scope: header.scope.into(),
        protocol: header.protocol.into(),
        onlink: header.flags.contains(RouteFlags::Onlink),
    };
    let mut hops = Vec::new();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => route.destination.ip = ip(address).unwrap_or(anywhere),
            RouteAttribute::PrefSource(address) => route.source = ip(address),
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Oif(index) => hops.push((*index, gateway(&message.attributes))),
            RouteAttribute::MultiPath(paths) => {
                hops.extend(paths.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))));
            }
            _ => {}
        }
    }
    hops.into_iter().map(|(index, gateway)| (index, Route { gateway, ..route.clone() })).collect()
}

fn route_message(index: u32, route: &Route) -> RouteMessage {
    let builder = RouteMessageBuilder::<IpAddr>::new().output_interface(index).table_id(route.table);
    let mut message = builder.priority(route.metric).scope(route.scope.into()).protocol(route.protocol.into()).build();
    let Cidr { ip, prefix } = route.destination;
    message.header.address_family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.header.destination_prefix_length = prefix;
    message.header.flags.set(RouteFlags::Onlink, route.onlink);
    message.attributes.push(RouteAttribute::Destination(ip.into()));
    message.attributes.extend(route.gateway.map(|ip| RouteAttribute::Gateway(ip.into())));
    message.attributes.extend(route.source.map(|ip| RouteAttribute::PrefSource(ip.into())));
    message
}
