//! Tells a test's own servers from those outside it.

use rustc_hash::FxHashSet;
use std::net::SocketAddr;
use testimpact_trace::Endpoint;

#[derive(Default)]
pub struct Endpoints {
    pub own: FxHashSet<Endpoint>,
    pub contacted: FxHashSet<Endpoint>,
}

/// Whether a connection to `wanted` reaches a socket that is bound to `bound`.
pub fn reaches(wanted: &Endpoint, bound: &Endpoint) -> bool {
    let (Endpoint::Network(wanted), Endpoint::Network(bound)) = (wanted, bound) else { return wanted == bound };
    let is_local = |address: &SocketAddr| address.ip().is_loopback() || address.ip().is_unspecified();
    wanted.port() == bound.port() && (wanted.ip() == bound.ip().to_canonical() || (is_local(wanted) && is_local(bound)))
}

impl Endpoints {
    /// Those that it contacted and did not bind itself.
    pub fn outside(&self) -> impl Iterator<Item = &Endpoint> {
        self.contacted
            .iter()
            .filter(|wanted| !self.own.contains(wanted) && !self.own.iter().any(|bound| reaches(wanted, bound)))
    }
}

/// The address as people write it, in messages and in testimpact.toml.
pub fn address(endpoint: &Endpoint) -> String {
    match endpoint {
        Endpoint::Network(address) => address.to_string(),
        Endpoint::Path(path) => path.display().to_string(),
        Endpoint::Named(name) => name.clone(),
    }
}

/// What two tests that bind `endpoint` would fight over. The kernel gives each its own port for port 0.
pub fn contested(endpoint: &Endpoint) -> Option<String> {
    match endpoint {
        Endpoint::Network(address) => (address.port() != 0).then(|| format!("port {}", address.port())),
        Endpoint::Named(name) => Some(name.clone()),
        Endpoint::Path(_) => None,
    }
}
