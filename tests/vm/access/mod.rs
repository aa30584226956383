//! Callers, roles, namespaces and quotas, and what agents and webhook receivers see.

mod callers;
pub mod http;
pub mod python;
mod quotas;
mod roles;
mod runners;
pub mod webhooks;

use crate::common::Home;

/// Makes a token. With no namespaces it is for all.
pub fn token(home: &Home, name: &str, role: &str, namespaces: &[&str]) -> String {
    let scope = namespaces.iter().flat_map(|namespace| ["--namespace", namespace]);
    home.ok(&Vec::from_iter(["token", "create", name, "--role", role].into_iter().chain(scope)))
}
