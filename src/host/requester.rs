//! Who asked for the work that the present task does, so that the timeline can say who did it.

use std::sync::Arc;

/// Absent for what Torpor does by itself.
pub type Requester = Option<Arc<str>>;

tokio::task_local! {
    static REQUESTER: Requester;
}

pub fn current() -> Requester {
    REQUESTER.try_with(Requester::clone).ok().flatten()
}

/// A task that `work` spawns does not inherit the requester, unless `host::finish` spawns it.
pub fn on_behalf_of<Work: Future>(requester: Requester, work: Work) -> impl Future<Output = Work::Output> {
    REQUESTER.scope(requester, work)
}
