//! What an approved command is given, and nothing else in its VM is.

use std::collections::BTreeMap;

use crate::fleet::Fleet;
use crate::model::{Allowance, Context, EgressRule, Error, Name, Result};

#[derive(Default)]
pub struct Permit {
    pub egress: Vec<EgressRule>,
    /// The credentials, by the names of their variables.
    pub variables: BTreeMap<String, String>,
}

impl Permit {
    /// Fetches fresh credentials.
    pub async fn issue(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<Self> {
        let (egress, names) = parse(fleet, namespace, allowance)?;
        let mut variables = BTreeMap::new();
        for (name, secret) in fleet.fetch_credentials(namespace, &names).await? {
            let value = String::from_utf8(secret.0).ok().filter(|value| !value.contains('\0'));
            let value = value.ok_or_else(|| Error::invalid(format!("the credential {name} is not text")))?;
            variables
                .insert(format!("TORPOR_CREDENTIAL_{}", name.to_uppercase().replace(['-', '.'], "_")), value);
        }
        Ok(Self { egress, variables })
    }

    /// Makes a permit without credentials, for a command that has them already or to check that an allowance can be
    /// given.
    pub fn egress_only(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<Self> {
        Ok(Self { egress: parse(fleet, namespace, allowance)?.0, variables: BTreeMap::new() })
    }
}

fn parse(fleet: &Fleet, namespace: &Name, allowance: &Allowance) -> Result<(Vec<EgressRule>, Vec<Name>)> {
    let parsed = || -> Result<(Vec<EgressRule>, Vec<Name>)> {
        let egress = allowance.egress.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
        let names: Vec<Name> =
            allowance.credentials.iter().map(|name| name.parse()).collect::<Result<_>>()?;
        fleet.check_credentials(namespace, &names)?;
        Ok((egress, names))
    };
    parsed().context("policy grants what cannot be given")
}
