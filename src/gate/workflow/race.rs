//! Lets a caller who must go through the gate race. The attempts run in forks, and the original never changes.

use super::places::place_of;
use super::services::Services;
use crate::gate::subject::Work;
use crate::model::{Error, ErrorKind, RaceRequest, Result, Risk, VmRef};

/// Refuses an attempt or a judge that would need a person. The winner is kept, with all that it did.
pub async fn check(services: &Services, vm: &VmRef, request: &RaceRequest) -> Result<()> {
    let vm = services.fleet.vm(vm)?;
    services.fleet.check_can_act(&vm.id)?;
    services.rate_limit.check(&services.fleet, &vm.id)?;
    let place = place_of(&services.fleet, &vm).await?;
    // An attempt is always an argument list, even if it is one word, which `env` spells out.
    let attempt = match request.argv.as_slice() {
        [program] => vec!["env".into(), program.clone()],
        argv => argv.to_vec(),
    };
    for (name, command) in [("attempt", attempt), ("judge", vec![request.judge.clone()])] {
        let subject = place.subject(request.cwd.as_deref(), Work::Command(command.into()))?;
        let verdict = tokio::task::block_in_place(|| {
            services.policy.rules().verdict(&place, &subject, None, &services.redactor())
        })?;
        if verdict.risk > Risk::Medium {
            let why = format!(
                "its {name} is {} risk, and only an operator may race that: {}",
                verdict.risk, verdict.reason
            );
            return Err(Error::new(ErrorKind::Forbidden, why)
                .safe("no fork was made")
                .hint("torpor fork, and torpor act in each fork"));
        }
    }
    Ok(())
}
