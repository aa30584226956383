//! The tables behind the graphs. Each measurement is added to its step at every resolution, so the coarse
//! ones are always up to date and a restart interrupts no sum.

use std::time::Duration;

use rusqlite::{Connection, Row, params};

use super::to_sql;
use crate::model::{GraphPoint, Graphs, RESOLUTIONS, Resolution, Restore, Result, Timestamp, VmId, text};

/// The most rows at each resolution. The points allow for about 130 VMs that never sleep.
const POINTS_KEPT: u32 = 100_000;
const WAKES_KEPT: u32 = 4000;
/// A wake is kept with this many of its checks, the slowest ones.
const CHECKS_KEPT: usize = 6;
/// What stands in a row for the host as a whole.
const HOST: &str = "";

pub struct Measurement {
    /// Absent for the host as a whole.
    pub vm: Option<VmId>,
    pub point: GraphPoint,
}

pub struct GraphTables<'a>(pub(super) &'a Connection);

fn start_of_step(at: Timestamp, resolution: Resolution) -> i64 {
    let step = resolution.step.as_millis() as u64;
    to_sql(at.millis() / step * step)
}

fn resolutions() -> impl Iterator<Item = (u8, Resolution)> {
    (0..).zip(RESOLUTIONS)
}

impl GraphTables<'_> {
    pub(super) fn add(&self, Measurement { vm, point }: &Measurement) -> Result<()> {
        let mut upsert = self.0.prepare_cached(
            "INSERT INTO points VALUES (?1, ?2, ?3, 1, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT DO UPDATE SET
             samples = samples + 1, cpu = cpu + ?4, memory = max(memory, ?5), released = max(released, ?6),
             guest_memory = max(guest_memory, ?7), guest_disk = max(guest_disk, ?8),
             received = received + ?9, sent = sent + ?10",
        )?;
        for (number, resolution) in resolutions() {
            upsert.execute(params![
                number,
                vm.as_ref().map_or(HOST, VmId::as_str),
                start_of_step(point.at, resolution),
                point.cpu_percent,
                to_sql(point.memory_bytes),
                to_sql(point.released_bytes),
                to_sql(point.guest_memory_bytes),
                to_sql(point.guest_disk_bytes),
                point.received_bytes_per_second as f64,
                point.sent_bytes_per_second as f64,
            ])?;
        }
        Ok(())
    }

    pub(super) fn add_wake(&self, wake: &Restore) -> Result<()> {
        let record = serde_json::to_string(&abridged(wake))?;
        let mut upsert = self.0.prepare_cached(
            "INSERT INTO wakes VALUES (?1, ?2, ?3, ?4, ?5, ?6)
             ON CONFLICT DO UPDATE SET latency = ?5, record = ?6 WHERE ?5 > latency",
        )?;
        for (number, resolution) in resolutions() {
            let at = start_of_step(wake.at, resolution);
            upsert.execute(params![
                number,
                at,
                wake.namespace.as_str(),
                wake.temperature.as_str(),
                wake.latency_ms,
                record
            ])?;
        }
        Ok(())
    }

    /// Past the limit on points only those of VMs go, so the host's graphs keep their whole reach.
    pub(super) fn trim(&self, now: Timestamp) -> Result<()> {
        for (number, resolution) in resolutions() {
            let oldest = start_of_step(now.before(resolution.reach), resolution);
            for (table, kept, condition) in
                [("points", POINTS_KEPT, "vm_id != ''"), ("wakes", WAKES_KEPT, "TRUE")]
            {
                let too_old = format!("DELETE FROM {table} WHERE resolution = ?1 AND at < ?2");
                self.0.prepare_cached(&too_old)?.execute(params![number, oldest])?;
                let too_many = format!(
                    "DELETE FROM {table} WHERE resolution = ?1 AND {condition}
                     AND at <= (SELECT at FROM {table} WHERE resolution = ?1 ORDER BY at DESC LIMIT 1 OFFSET ?2)"
                );
                self.0.prepare_cached(&too_many)?.execute(params![number, kept])?;
            }
        }
        Ok(())
    }

    /// The graphs of a VM or of the host, at the finest resolution that reaches back for `span`.
    pub fn read(&self, vm: Option<&VmId>, span: Duration, now: Timestamp) -> Result<Graphs> {
        let coarsest = (RESOLUTIONS.len() as u8 - 1, RESOLUTIONS[RESOLUTIONS.len() - 1]);
        let (number, resolution) =
            resolutions().find(|(_, resolution)| resolution.reach >= span).unwrap_or(coarsest);
        let from = start_of_step(now.before(span), resolution);

        // Each step is looked up by its key, because a scan would read the points of every other VM too.
        let mut select = self.0.prepare_cached(
            "WITH RECURSIVE steps (at) AS (SELECT ?2 UNION ALL SELECT at + ?3 FROM steps WHERE at + ?3 <= ?4)
             SELECT points.* FROM steps CROSS JOIN points
             ON resolution = ?1 AND points.at = steps.at AND vm_id = ?5",
        )?;
        let (step, of) = (to_sql(resolution.step.as_millis() as u64), vm.map_or(HOST, VmId::as_str));
        let points = select.query_map(params![number, from, step, to_sql(now.millis()), of], read_point)?;
        let points = points.collect::<rusqlite::Result<_>>()?;

        let mut wakes: Vec<Restore> = Vec::new();
        if vm.is_none() {
            let mut select =
                self.0.prepare_cached("SELECT record FROM wakes WHERE resolution = ? AND at >= ?")?;
            for record in select.query_map(params![number, from], |row| row.get::<_, String>(0))? {
                // One that a later version wrote may be unreadable here.
                wakes.extend(serde_json::from_str(&record?).ok());
            }
            wakes.sort_by_key(|wake| wake.at);
        }
        Ok(Graphs { step_seconds: resolution.step.as_secs(), points, wakes })
    }
}

fn read_point(row: &Row) -> rusqlite::Result<GraphPoint> {
    let samples: f64 = row.get("samples")?;
    let mean = |column: &str| row.get::<_, f64>(column).map(|sum| sum / samples);
    let peak = |column: &str| row.get::<_, i64>(column).map(|peak| peak as u64);
    Ok(GraphPoint {
        at: Timestamp::from_millis(peak("at")?),
        cpu_percent: mean("cpu")? as f32,
        memory_bytes: peak("memory")?,
        released_bytes: peak("released")?,
        guest_memory_bytes: peak("guest_memory")?,
        guest_disk_bytes: peak("guest_disk")?,
        received_bytes_per_second: mean("received")? as u64,
        sent_bytes_per_second: mean("sent")? as u64,
    })
}

/// A wake without the texts that a guest can make long.
fn abridged(wake: &Restore) -> Restore {
    let mut checks = wake.checks.clone();
    checks.sort_by(|a, b| {
        a.ok.cmp(&b.ok).then(b.duration_ms.unwrap_or(0.0).total_cmp(&a.duration_ms.unwrap_or(0.0)))
    });
    checks.truncate(CHECKS_KEPT);
    for check in &mut checks {
        check.name = text::shorten(&check.name, 32).into_owned();
        check.detail.clear();
    }
    Restore { checks, blocked: None, warnings: Vec::new(), ..wake.clone() }
}
