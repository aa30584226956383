//! The catalog's queue of webhooks: one for each receiver, bounded in length.

use rusqlite::params;

use super::{Catalog, Transaction};
use crate::model::{Delivery, Name, Result, Timestamp};

/// A receiver's oldest message is dropped once this many later ones have been queued.
const DELIVERIES_KEPT: u32 = 10_000;

impl Catalog {
    /// New messages in their order, and then retries by when they are due.
    pub fn next_delivery(&self, receiver: &Name) -> Result<Option<Delivery>> {
        let sql = "SELECT record FROM deliveries WHERE receiver = ? ORDER BY due, seq LIMIT 1";
        Ok(self.select(sql, [receiver.as_str()])?.pop())
    }

    /// For each receiver that has a queue, when its oldest message was made.
    pub fn oldest_deliveries(&self) -> Result<Vec<(Name, Timestamp)>> {
        let sql = "SELECT json_array(receiver, min(created)) FROM deliveries GROUP BY receiver";
        let oldest = self.select::<(Name, u64)>(sql, [])?.into_iter();
        Ok(oldest.map(|(receiver, millis)| (receiver, Timestamp::from_millis(millis))).collect())
    }
}

impl Transaction<'_> {
    /// Gives it the next place. One whose id is still queued is not queued again.
    pub fn add_delivery(&self, receiver: &Name, delivery: &Delivery) -> Result<()> {
        let Delivery { id, created_at, .. } = delivery;
        self.execute(
            "INSERT OR IGNORE INTO deliveries
            SELECT ?1, coalesce(max(seq), 0) + 1, ?2, ?3, 0, ?4 FROM deliveries WHERE receiver = ?1",
            params![receiver.as_str(), id, created_at.millis() as i64, serde_json::to_string(delivery)?],
        )?;
        self.execute(
            "DELETE FROM deliveries
            WHERE receiver = ?1 AND seq <= (SELECT max(seq) FROM deliveries WHERE receiver = ?1) - ?2",
            params![receiver.as_str(), DELIVERIES_KEPT],
        )
    }

    pub fn postpone_delivery(&self, receiver: &Name, delivery: &Delivery) -> Result<()> {
        self.execute(
            "UPDATE deliveries SET due = ?, record = ? WHERE receiver = ? AND id = ?",
            params![
                delivery.due.millis() as i64,
                serde_json::to_string(delivery)?,
                receiver.as_str(),
                delivery.id
            ],
        )
    }

    pub fn delete_delivery(&self, receiver: &Name, id: &str) -> Result<()> {
        self.execute("DELETE FROM deliveries WHERE receiver = ? AND id = ?", [receiver.as_str(), id])
    }

    pub fn delete_deliveries_before(&self, time: Timestamp) -> Result<()> {
        self.execute("DELETE FROM deliveries WHERE created < ?", [time.millis() as i64])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delivery(id: impl ToString) -> Delivery {
        let (created_at, due) = Default::default();
        Delivery { id: id.to_string(), body: "{}".into(), created_at, attempts: 0, due }
    }

    #[test]
    fn a_queue_is_bounded_puts_retries_last_and_leaves_other_queues_alone() {
        let directory = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&directory.path().join("catalog.db"), false).unwrap();
        let (full, other) = ("full".parse().unwrap(), "other".parse().unwrap());
        let next = |receiver| catalog.next_delivery(receiver).unwrap().map(|it| it.id);
        let filled = catalog.commit(|transaction| {
            (0..2).try_for_each(|_| transaction.add_delivery(&other, &delivery("only")))?;
            (0..DELIVERIES_KEPT + 5).try_for_each(|id| transaction.add_delivery(&full, &delivery(id)))
        });
        filled.unwrap();
        assert_eq!(next(&full).unwrap(), "5");
        let retry = Delivery { due: Timestamp::from_millis(1), ..delivery(5) };
        catalog.commit(|it| it.postpone_delivery(&full, &retry)).unwrap();
        assert_eq!(next(&full).unwrap(), "6");

        assert_eq!(next(&other).unwrap(), "only");
        catalog.commit(|it| it.delete_delivery(&other, "only")).unwrap();
        assert_eq!(next(&other), None);
    }
}
