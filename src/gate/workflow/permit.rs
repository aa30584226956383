//! What an approved command is given, and nothing else in its VM is.

use std::collections::BTreeMap;

use crate::fleet::{Fleet, Granted};
use crate::model::{Allowance, Context, Error, Name, Result};

#[derive(Default)]
pub struct Permit {
    pub granted: Granted,
    /// The credentials, by the names of their variables.
    pub variables: BTreeMap<String, String>,
}

impl Permit {
    /// Fetches fresh credentials.
    pub async fn issue(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<Self> {
        let granted = parse(fleet, namespace, allowance)?;
        let mut variables = BTreeMap::new();
        for (name, secret) in fleet.fetch_credentials(namespace, &granted.credentials).await? {
            let value = String::from_utf8(secret.0).ok().filter(|value| !value.contains('\0'));
            let value = value.ok_or_else(|| Error::invalid(format!("the credential {name} is not text")))?;
            variables
                .insert(format!("TORPOR_CREDENTIAL_{}", name.to_uppercase().replace(['-', '.'], "_")), value);
        }
        Ok(Self { granted, variables })
    }

    /// Makes a permit without credentials, for a command that has them already or to check that an allowance can be
    /// given.
    pub fn egress_only(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<Self> {
        Ok(Self { granted: parse(fleet, namespace, allowance)?, variables: BTreeMap::new() })
    }
}

fn parse(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<Granted> {
    let parsed = || -> Result<Granted> {
        let rules = allowance.egress.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
        let credentials: Vec<Name> =
            allowance.credentials.iter().map(|name| name.parse()).collect::<Result<_>>()?;
        fleet.check_credentials(namespace, &credentials)?;
        Ok(Granted { rules, credentials })
    };
    parsed().context("policy grants what cannot be given")
}
