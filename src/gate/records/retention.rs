//! Deletes the evidence and the records of ended actions when their time has come.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::Ledger;
use crate::host;

const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);
const SWEPT_AT_ONCE: u32 = 100;

pub async fn sweep_forever(ledger: Arc<Ledger>) {
    loop {
        let ledger = ledger.clone();
        match host::blocking(move || ledger.sweep(SWEPT_AT_ONCE)).await {
            Ok(SWEPT_AT_ONCE) => continue,
            Ok(_) => {}
            Err(error) => tracing::warn!("cannot clear old actions: {error}"),
        }
        tokio::time::sleep(BETWEEN_SWEEPS).await;
    }
}
