//! The one transition table: what each request does in each state.

use super::{Error, FullName, VmState, word_enum};

word_enum! {
    Verb {
        Hibernate = "hibernate",
        /// Also what a command, a shell or a copy needs first.
        Restore = "restore",
        Rollback = "roll back",
        Snapshot = "snapshot",
        Fork = "fork",
        Retain = "set the retention of",
        Set = "change",
        Rename = "rename",
        Hold = "hold",
        Reboot = "reboot",
        Recover = "recover",
        Remove = "remove",
        Expire = "expire",
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transition {
    /// Do the work; on success the VM is in this state.
    To(VmState),
    /// The VM is already as asked.
    AlreadyThere,
    /// Decide again once the change under way has settled.
    Unsettled,
    Refused(Refusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Expired,
    Removed,
    Failed,
    /// The request is for a VM in another state.
    NotApplicable(VmState),
}

pub fn transition(state: VmState, verb: Verb) -> Transition {
    use Transition::{AlreadyThere, Refused, To, Unsettled};
    use VmState::{Creating, Expired, Failed, Hibernated, Hibernating, Removed, Restoring, Running};
    match (state, verb) {
        (Creating | Hibernating | Restoring, _) => Unsettled,

        (Removed, Verb::Remove) | (Expired, Verb::Expire) => AlreadyThere,
        (_, Verb::Remove) => To(Removed),
        (Expired | Removed, Verb::Recover) => To(Hibernated),
        (Expired, _) => Refused(Refusal::Expired),
        (Removed, _) => Refused(Refusal::Removed),

        (Hibernated, Verb::Expire) => To(Expired),
        (_, Verb::Recover | Verb::Expire) => Refused(Refusal::NotApplicable(state)),
        (_, Verb::Rollback | Verb::Reboot) => To(Running),
        (Running, Verb::Hold) => To(Hibernated),
        (_, Verb::Retain | Verb::Set | Verb::Rename | Verb::Hold) => To(state),
        (Failed, _) => Refused(Refusal::Failed),

        (_, Verb::Snapshot | Verb::Fork) => To(state),
        (Running, Verb::Restore) | (Hibernated, Verb::Hibernate) => AlreadyThere,
        (Running, Verb::Hibernate) => To(Hibernated),
        (Hibernated, Verb::Restore) => To(Running),
    }
}

pub const KEPT_AFTER_FAILURE: &str = "its snapshots are kept, and so is a microVM's disk";

impl Refusal {
    pub fn explain(self, verb: Verb, vm: &FullName) -> Error {
        let recover = format!("torpor recover {vm}");
        let error = match self {
            Self::Expired => {
                Error::conflict("it has expired").safe("its data is kept for the grace period").hint(recover)
            }
            Self::Removed => Error::conflict("it was removed").hint(recover),
            Self::Failed => Error::conflict("it has failed")
                .safe(KEPT_AFTER_FAILURE)
                .hint(format!("torpor reboot {vm} to boot its disk, or torpor snapshots {vm} to roll back")),
            Self::NotApplicable(state) => Error::conflict(format!("it is {state}")),
        };
        error.context(format!("cannot {verb} {vm}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn after(state: VmState, verb: Verb) -> VmState {
        match transition(state, verb) {
            Transition::To(next) => next,
            _ => state,
        }
    }

    #[test]
    fn only_recover_brings_back_an_expired_or_removed_vm() {
        for state in [VmState::Expired, VmState::Removed] {
            for &verb in Verb::ALL {
                let alive = matches!(after(state, verb), VmState::Running | VmState::Hibernated);
                assert_eq!(alive, verb == Verb::Recover, "{verb} when {state}");
            }
        }
    }

    #[test]
    fn a_failed_vm_runs_again_only_when_told_how() {
        let revives = |verb: &&Verb| after(VmState::Failed, **verb) == VmState::Running;
        assert_eq!(Verb::ALL.iter().filter(revives).collect::<Vec<_>>(), [&Verb::Rollback, &Verb::Reboot]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn requests_settle_repeat_harmlessly_and_never_strand_a_vm(
            start in select(&[VmState::Running, VmState::Failed][..]),
            verbs in prop::collection::vec(select(Verb::ALL), 0..30),
        ) {
            let mut state = start;
            for verb in verbs {
                prop_assert_ne!(transition(state, verb), Transition::Unsettled);
                state = after(state, verb);
                prop_assert_eq!(after(state, verb), state);
                prop_assert_eq!(after(after(state, Verb::Recover), Verb::Reboot), VmState::Running);
            }
        }
    }
}
