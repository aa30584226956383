//! The table of a guest's processes, the busiest first.

use std::cmp::Ordering;

use super::size;
use crate::model::GuestProcess;
use crate::model::filter::{Key, Kind, Value};
use crate::tui::data::Data;
use crate::tui::list::{Column, Item, SortKey, Width};

impl Item for GuestProcess {
    type Id = u32;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("PID", 5),
        Column {
            title: "USER",
            width: Width::Left(8),
            priority: 3,
            cell: |process, paint| paint.glimpse(&process.user).into(),
            key: |process, _| SortKey::text(&process.user),
        },
        Column {
            title: "CPU",
            width: Width::Right(4),
            priority: 7,
            cell: |process, _| format!("{:.0}%", process.cpu_percent).into(),
            key: |process, _| SortKey::largest((process.cpu_percent * 10.0) as u64),
        },
        Column {
            title: "MEMORY",
            width: Width::Right(8),
            priority: 6,
            cell: |process, _| size(process.memory_bytes),
            key: |process, _| SortKey::size(process.memory_bytes),
        },
        Column {
            title: "COMMAND",
            width: Width::Fill(16),
            priority: 8,
            cell: |process, paint| paint.glimpse(&process.command).into(),
            key: |process, _| SortKey::text(&process.command),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["command"], Kind::Searched),
        Key::new(&["user"], Kind::Searched),
        Key::new(&["pid"], Kind::Number),
        Key::new(&["cpu"], Kind::Percent),
        Key::new(&["memory", "mem"], Kind::Size),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.inspection.processes.iter().flatten()
    }

    fn find<'a>(data: &'a Data, pid: &u32) -> Option<&'a Self> {
        Self::all(data).find(|process| process.pid == *pid)
    }

    fn id(&self) -> &u32 {
        &self.pid
    }

    fn label(&self) -> String {
        self.pid.to_string()
    }

    fn value(&self, key: &str, _: &Data) -> Value {
        match key {
            "command" => Value::text(&self.command),
            "user" => Value::text(&self.user),
            "pid" => Value::Number(self.pid.into()),
            "cpu" => Value::Number(self.cpu_percent.into()),
            "memory" => Value::Number(self.memory_bytes as f64),
            _ => Value::Absent,
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.cpu_percent.total_cmp(&self.cpu_percent).then(other.memory_bytes.cmp(&self.memory_bytes))
    }
}
