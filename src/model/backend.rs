//! The list of backends, what each of them cannot do, and which one a new VM gets.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Error, Name, Result, word_enum};

word_enum! {
    Backend {
        Firecracker = "firecracker",
        Qemu = "qemu",
        Gvisor = "gvisor",
    }
}

word_enum! {
    Accelerator {
        Kvm = "kvm",
        /// QEMU's emulation.
        Tcg = "tcg",
        /// gVisor runs a guest's code on the host's processor, and traps its system calls.
        Systrap = "systrap",
    }
}

word_enum! {
    #[derive(Default)]
    BackendChoice {
        /// The best microVM that works on the host. It is never gVisor.
        #[default]
        Auto = "auto",
        Firecracker = "firecracker",
        Qemu = "qemu",
        Gvisor = "gvisor",
    }
}

word_enum! {
    /// Something that not every backend can do. `docs/backends.md` has a row for each.
    Capability {
        OwnKernel = "own-kernel",
        Reboot = "reboot",
        ObservedDryRuns = "observed-dry-runs",
        HardLimits = "hard-limits",
        SharedMemory = "shared-memory",
        Setuid = "setuid",
        OwnClock = "own-clock",
        Freezer = "freezer",
    }
}

/// What a user is told on a host whose guests would be emulated.
pub const EMULATION_ADVICE: &str = "Guests are emulated here. The gvisor backend runs them several times as fast, but \
    isolates them less than a VM does, and a crash loses what they wrote since their last snapshot.";

impl Backend {
    pub fn lacks(self) -> &'static [Capability] {
        match self {
            Self::Firecracker | Self::Qemu => &[],
            Self::Gvisor => Capability::ALL,
        }
    }

    pub fn has(self, capability: Capability) -> bool {
        !self.lacks().contains(&capability)
    }

    pub fn require(self, capability: Capability) -> Result<()> {
        if self.has(capability) {
            return Ok(());
        }
        Err(Error::conflict(format!("the {self} backend lacks {capability}: {}", capability.consequence())))
    }
}

impl Capability {
    /// What it means for a guest that its backend lacks this.
    pub fn consequence(self) -> &'static str {
        match self {
            Self::OwnKernel => "its guests are not microVMs, and have no Linux kernel of their own",
            Self::Reboot => {
                "its guests' files are kept only in snapshots, with their processes, so a crash loses the rest"
            }
            Self::ObservedDryRuns => {
                "an approval is bound only to the files that its command names or changes"
            }
            Self::HardLimits => {
                "a guest's own agent holds it to its memory size, and nothing limits its CPU use"
            }
            Self::SharedMemory => "forks share no memory, and standby holds all of a guest's",
            Self::Setuid => "no program gains privileges, so only root can use sudo",
            Self::OwnClock => "a guest's clock is the host's, and its timers run on while it sleeps",
            Self::Freezer => "workloads are frozen with SIGSTOP, and get SIGCONT afterwards",
        }
    }
}

impl BackendChoice {
    /// `None` leaves the choice among the microVMs to the host.
    pub fn named(self) -> Option<Backend> {
        match self {
            Self::Auto => None,
            Self::Firecracker => Some(Backend::Firecracker),
            Self::Qemu => Some(Backend::Qemu),
            Self::Gvisor => Some(Backend::Gvisor),
        }
    }

    /// This choice, or `auto` if this one lacks the capability.
    pub fn or_one_with(self, capability: Capability) -> Self {
        if self.named().is_none_or(|backend| backend.has(capability)) { self } else { Self::Auto }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BackendsConfig {
    /// For each of these namespaces, the backend of a VM that names none.
    pub default: BTreeMap<Name, BackendChoice>,
    /// The namespaces whose VMs are created and woken only on a microVM.
    pub require_microvm: Vec<Name>,
}

impl BackendsConfig {
    /// What was asked for, or else the namespace's default, or else the host's.
    pub fn choose(
        &self,
        namespace: &Name,
        asked: Option<BackendChoice>,
        of_host: BackendChoice,
    ) -> Result<BackendChoice> {
        let Some(choice) = asked.or(self.default.get(namespace).copied()) else {
            let requires_microvm = self.require_microvm.contains(namespace);
            return Ok(if requires_microvm { of_host.or_one_with(Capability::OwnKernel) } else { of_host });
        };
        if let Some(backend) = choice.named() {
            self.check_allowed(namespace, backend)?;
        }
        Ok(choice)
    }

    pub fn check_allowed(&self, namespace: &Name, backend: Backend) -> Result<()> {
        if backend.has(Capability::OwnKernel) || !self.require_microvm.contains(namespace) {
            return Ok(());
        }
        Err(Error::conflict(format!(
            "the namespace {namespace} requires a microVM, and {backend} is not one"
        ))
        .hint("a new VM on another backend, or take the namespace off backends.require_microvm"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_overrides_the_namespace_which_overrides_the_host_and_none_overrides_the_policy() {
        use BackendChoice::{Auto, Gvisor, Qemu};
        let config: BackendsConfig =
            toml::from_str("default.ci = 'gvisor'\nrequire_microvm = ['prod']").unwrap();
        let choose =
            |namespace: &str, asked, of_host| config.choose(&namespace.parse().unwrap(), asked, of_host).ok();
        assert_eq!(choose("ci", None, Qemu), Some(Gvisor));
        assert_eq!(choose("ci", Some(Auto), Gvisor), Some(Auto));
        assert_eq!(choose("other", None, Gvisor), Some(Gvisor));
        assert_eq!(choose("prod", None, Qemu), Some(Qemu));
        assert_eq!(choose("prod", None, Gvisor), Some(Auto));
        assert_eq!(choose("prod", Some(Gvisor), Auto), None);
    }

    #[test]
    fn the_manual_has_a_row_for_each_capability() {
        for capability in Capability::ALL {
            assert!(
                include_str!("../../docs/backends.md").contains(&format!("\n| `{capability}` |")),
                "{capability}"
            );
        }
    }
}
