//! Named points between durable steps, where tests crash the orchestrator or make a step fail.
//!
//! They exist in debug builds only. `TORPOR_FAILPOINTS` names a directory; a file in it with a
//! point's name and the word `crash`, `fail` or `stall` arms that point once.

use crate::model::Result;

#[cfg(not(debug_assertions))]
pub fn failpoint(_name: &str) -> Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub fn failpoint(name: &str) -> Result<()> {
    let Some(directory) = std::env::var_os("TORPOR_FAILPOINTS") else { return Ok(()) };
    let trigger = std::path::Path::new(&directory).join(name);
    let Ok(word) = std::fs::read_to_string(&trigger) else { return Ok(()) };
    if std::fs::remove_file(&trigger).is_err() {
        return Ok(());
    }
    if word.trim() == "stall" {
        tokio::task::block_in_place(|| std::thread::sleep(std::time::Duration::from_millis(1500)));
        return Ok(());
    }
    if word.trim() == "crash" {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    Err(crate::model::Error::failed(format!("the failure point {name} was armed")))
}
