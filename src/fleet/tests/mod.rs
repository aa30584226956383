//! The fleet's rules of order and time, on a fake runtime whose steps a test can hold up or fail.

mod auto_idle;
mod events;
mod layout;
mod ordering;
mod standby;
mod timers;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::task::JoinHandle;

use super::{Bus, Fleet};
use crate::host::settings::{Reloadable, Settings};
use crate::model::config::parse_toml;
use crate::model::*;
use crate::runtime::Runtimes;
use crate::runtime::fake::FakeRuntime;
use crate::store::Store;

/// Only a test that hangs waits this long.
const PATIENCE: Duration = Duration::from_secs(600);
/// The host's own memory must not decide what a test may run.
const BASE_CONFIG: &str =
    "memory.reserve = \"1MiB\"\ndefaults.memory = \"128MiB\"\ndefaults.idle = \"never\"\n";

struct TestFleet {
    fleet: Arc<Fleet>,
    fake: Arc<FakeRuntime>,
    home: TempDir,
}

impl Deref for TestFleet {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

fn settings(home: &TempDir, config: &str) -> Settings {
    Settings {
        home: home.path().into(),
        cache: home.path().join("cache"),
        remote_socket: None,
        context: None,
        config: parse_toml(format!("{BASE_CONFIG}{config}").as_bytes()).unwrap(),
        config_file: None,
    }
}

impl TestFleet {
    async fn new(config: &str) -> Self {
        let fleet = Self::without_background_work(config).await;
        fleet.start();
        fleet
    }

    /// Such a fleet does only what it is asked, so each of its events comes from a request.
    async fn without_background_work(config: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(home.path()).unwrap());
        let fake = FakeRuntime::new(store.clone());
        let settings = Arc::new(Reloadable::from(settings(&home, config)));
        let runtimes = Runtimes::only(fake.clone());
        let fleet = Fleet::open_with(settings, store, Arc::new(Bus::default()), runtimes).await.unwrap();
        Self { fleet, fake, home }
    }

    async fn running(&self, name: &str) -> VmRef {
        let request = CreateRequest { name: name.parse().unwrap(), ..CreateRequest::default() };
        self.create(request).await.unwrap().id.into()
    }

    async fn sleeping(&self, name: &str) -> VmRef {
        let vm = self.running(name).await;
        self.hibernate(&vm, HibernateRequest::default()).await.unwrap();
        vm
    }

    async fn sleeping_forks(&self, vm: &VmRef, count: u32) -> Vec<VmRef> {
        let request = ForkRequest { count: Some(count), hibernated: true, ..ForkRequest::default() };
        self.fork(vm, request).await.unwrap().map(|fork| fork.id.into()).collect()
    }

    fn begin_wake(&self, vm: &VmRef) -> JoinHandle<Result<Restore>> {
        let (fleet, vm) = (self.fleet.clone(), vm.clone());
        tokio::spawn(async move { fleet.restore(&vm, RestoreRequest::default()).await })
    }

    async fn wake(&self, vm: &VmRef) -> Restore {
        self.restore(vm, RestoreRequest::default()).await.unwrap()
    }

    fn standby_pid(&self, vm: &VmRef) -> Option<u32> {
        self.vm(vm).unwrap().standby_pid
    }

    fn state(&self, vm: &VmRef) -> VmState {
        self.vm(vm).unwrap().state
    }

    /// Moves the fleet's clock ahead, so that timers fall due without any waiting.
    fn skip(&self, duration: Duration) {
        self.shared.clock.skip(duration);
        self.services.timers.reschedule_all();
    }
}

async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{what} never finished"))
}

async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    in_time(&format!("the wait until {what}"), wait).await;
}
