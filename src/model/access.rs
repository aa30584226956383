//! Who is asking, and what their roles let them do where.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, word_enum};

word_enum! {
    Role {
        Viewer = "viewer",
        Agent = "agent",
        Approver = "approver",
        Operator = "operator",
    }
}

word_enum! {
    /// What a route asks of its caller.
    Permission {
        /// Nothing: it tells only that an orchestrator answers.
        Connect = "connect",
        /// Read state, and change nothing.
        View = "view",
        /// Create, fork, snapshot, hibernate, wake, and ask the gate.
        Work = "work",
        /// Stop an action before it runs.
        Cancel = "cancel",
        /// Approve or deny.
        Decide = "decide",
        /// Everything else, and all that goes round the gate.
        Operate = "operate",
    }
}

impl Role {
    pub fn gives(self, permission: Permission) -> bool {
        match permission {
            Permission::Connect | Permission::View => true,
            Permission::Work => matches!(self, Self::Agent | Self::Operator),
            Permission::Cancel => self != Self::Viewer,
            Permission::Decide => matches!(self, Self::Approver | Self::Operator),
            Permission::Operate => self == Self::Operator,
        }
    }
}

impl Permission {
    pub fn roles(self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(move |role| role.gives(self))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub role: Role,
    /// Absent for every namespace.
    pub namespaces: Option<Vec<Name>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Caller {
    /// What records show as who asked or who decided.
    pub name: String,
    pub grants: Vec<Grant>,
}

impl Caller {
    /// Holds one role in every namespace.
    pub fn everywhere(name: String, role: Role) -> Self {
        Self { name, grants: vec![Grant { role, namespaces: None }] }
    }

    pub fn may(&self, permission: Permission, namespace: &Name) -> bool {
        self.giving(permission).any(|grant| grant.namespaces.as_ref().is_none_or(|it| it.contains(namespace)))
    }

    pub fn may_everywhere(&self, permission: Permission) -> bool {
        self.giving(permission).any(|grant| grant.namespaces.is_none())
    }

    pub fn may_somewhere(&self, permission: Permission) -> bool {
        self.giving(permission).next().is_some()
    }

    pub fn sees(&self, namespace: &Name) -> bool {
        self.may(Permission::View, namespace)
    }

    pub fn sees_everything(&self) -> bool {
        self.may_everywhere(Permission::View)
    }

    fn giving(&self, permission: Permission) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(move |grant| grant.role.gives(permission))
    }
}
