//! Describes a SQLite database in lines that can be compared: its schema, and each table's rows in sum.
//!
//! The bytes come from a guest, so they are read here, with every access checked, and never given to SQLite.

use std::collections::{BTreeMap, HashSet};

use crate::guest::SQLITE_MAGIC;
use crate::model::text::count;

const FILE_HEADER: usize = 100;
const INDEX_INTERIOR: u8 = 2;
const TABLE_INTERIOR: u8 = 5;
const INDEX_LEAF: u8 = 10;
const TABLE_LEAF: u8 = 13;

struct Database<'a> {
    bytes: &'a [u8],
    page_size: usize,
    usable: usize,
    /// No page is read twice, and no more is read than there is, so a cycle cannot make work.
    seen: HashSet<usize>,
    budget: usize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Description {
    pub lines: String,
    rows_by_table: BTreeMap<String, usize>,
}

impl Description {
    /// The tables and rows that this database has and a later one lacks, the most rows first.
    pub fn losses(&self, later: &Self) -> Vec<String> {
        let mut losses = Vec::new();
        for (table, &rows) in &self.rows_by_table {
            match later.rows_by_table.get(table) {
                None => losses.push((rows, format!("the table {table}, with {}", count(rows, "row")))),
                Some(&left) if left < rows => {
                    losses
                        .push((rows - left, format!("{} of {} of {table}", rows - left, count(rows, "row"))));
                }
                Some(_) => {}
            }
        }
        losses.sort_by_key(|(rows, _)| std::cmp::Reverse(*rows));
        losses.into_iter().map(|(_, loss)| loss).collect()
    }
}

/// Returns `None` if the bytes are not a sound database.
pub fn describe(bytes: &[u8]) -> Option<Description> {
    let page_size = match number(bytes.strip_prefix(SQLITE_MAGIC)?, 0, 2)? {
        1 => 1 << 16,
        size => size,
    };
    let usable = page_size.checked_sub(number(bytes, 20, 1)?).filter(|usable| *usable >= 480)?;
    let mut database = Database { bytes, page_size, usable, seen: HashSet::new(), budget: bytes.len() };
    let mut schema = Vec::new();
    database.rows(1, &mut |row| schema.push(row.to_vec()))?;
    let mut lines = format!("PRAGMA user_version = {};\n", number(bytes, 60, 4)?);
    let mut rows_by_table = BTreeMap::new();
    for row in &schema {
        let [kind, name, _, root, sql] = columns(row)?;
        if !sql.is_empty() {
            lines += &format!("{};\n", String::from_utf8_lossy(sql));
        }
        if let (b"table", root @ 1..) = (kind, number(root, 0, root.len().min(4))?) {
            // The rows are summed, so that the result does not depend on the order in which pages are visited.
            let mut sum = 0u32;
            let mut rows = 0;
            database.rows(root, &mut |row| {
                rows += 1;
                sum = sum.wrapping_add(u32::from_le_bytes(blake3::hash(row).as_bytes().as_chunks().0[0]));
            })?;
            let name = String::from_utf8_lossy(name);
            lines += &format!("-- {name}: {}, checksum {sum:08x}\n", count(rows, "row"));
            rows_by_table.insert(name.into_owned(), rows);
        }
    }
    Some(Description { lines, rows_by_table })
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<usize> {
    Some(bytes.get(at..at + length)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        number = number << 7 | usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(number);
        }
    }
    Some(number << 8 | usize::from(*bytes.split_off_first()?))
}

/// The raw values of a row of the schema table.
fn columns(row: &[u8]) -> Option<[&[u8]; 5]> {
    let mut types = row;
    let mut values = row.get(varint(&mut types)?..)?;
    let mut columns = [&row[..0]; 5];
    for column in &mut columns {
        let length = match varint(&mut types)? {
            small @ 0..12 => [0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0][small],
            text_or_blob => (text_or_blob - 12) / 2,
        };
        *column = values.split_off(..length)?;
    }
    Some(columns)
}

impl<'a> Database<'a> {
    fn page(&mut self, number: usize) -> Option<&'a [u8]> {
        let start = number.checked_sub(1)? * self.page_size;
        if !self.seen.insert(number) {
            return None;
        }
        self.bytes.get(start..start + self.usable)
    }

    fn rows(&mut self, root: usize, take: &mut dyn FnMut(&[u8])) -> Option<()> {
        let mut pending = vec![root];
        while let Some(at) = pending.pop() {
            let page = self.page(at)?;
            let header = &page[if at == 1 { FILE_HEADER } else { 0 }..];
            let is_interior = match header[0] {
                INDEX_INTERIOR | TABLE_INTERIOR => true,
                INDEX_LEAF | TABLE_LEAF => false,
                _ => return None,
            };
            let mut children = Vec::new();
            for cell in 0..number(header, 3, 2)? {
                self.budget = self.budget.checked_sub(2)?;
                let mut cell = page.get(number(header, if is_interior { 12 } else { 8 } + 2 * cell, 2)?..)?;
                if is_interior {
                    children.push(number(cell.split_off(..4)?, 0, 4)?);
                }
                if header[0] != TABLE_INTERIOR {
                    take(&self.payload(cell, header[0] == TABLE_LEAF)?);
                }
            }
            if is_interior {
                children.extend(number(header, 8, 4));
            }
            pending.extend(children.into_iter().rev());
        }
        Some(())
    }

    fn payload(&mut self, mut cell: &[u8], has_rowid: bool) -> Option<Vec<u8>> {
        let length = varint(&mut cell)?;
        self.budget = self.budget.checked_sub(length)?;
        if has_rowid {
            varint(&mut cell)?;
        }
        let most = if has_rowid { self.usable - 35 } else { (self.usable - 12) * 64 / 255 - 23 };
        if length <= most {
            return Some(cell.get(..length)?.to_vec());
        }
        let least = (self.usable - 12) * 32 / 255 - 23;
        let fitting = least + (length - least) % (self.usable - 4);
        let local = if fitting <= most { fitting } else { least };
        let mut payload = cell.get(..local)?.to_vec();
        let mut next = number(cell, local, 4)?;
        while payload.len() < length {
            let page = self.page(next)?;
            next = number(page, 0, 4)?;
            payload.extend(page[4..].iter().take(length - payload.len()));
        }
        Some(payload)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;

    use super::*;

    fn database(more: &str) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let sql = format!(
            "PRAGMA page_size = 512; PRAGMA synchronous = OFF;
             CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT UNIQUE);
             CREATE TABLE tags (tag TEXT PRIMARY KEY) WITHOUT ROWID;
             WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 90)
             INSERT INTO users SELECT i, i || printf('%.*c', i * 9, 'x') FROM n;
             INSERT INTO tags SELECT name FROM users WHERE id > 20; {more}"
        );
        rusqlite::Connection::open(file.path()).unwrap().execute_batch(&sql).unwrap();
        std::fs::read(file.path()).unwrap()
    }

    #[test]
    fn schema_counts_and_contents_show_and_the_layout_does_not() {
        let plain = describe(&database("")).unwrap().lines;
        assert!(
            plain.contains("name TEXT UNIQUE);\n-- users: 90 rows") && plain.contains("-- tags: 70 rows"),
            "{plain}"
        );
        assert_eq!(describe(&database("PRAGMA page_size = 65536; VACUUM")).unwrap().lines, plain);
        assert_ne!(
            describe(&database("UPDATE users SET name = name || '!' WHERE id = 90")).unwrap().lines,
            plain
        );
        let long = format!("a{}", "b".repeat(2000));
        assert!(describe(&database(&format!("ALTER TABLE users ADD {long}"))).unwrap().lines.contains(&long));
    }

    #[test]
    fn lost_tables_and_rows_are_named_and_gains_are_not() {
        let before = describe(&database("")).unwrap();
        let after = describe(&database("DROP TABLE tags; DELETE FROM users WHERE id > 80")).unwrap();
        assert_eq!(before.losses(&after), ["the table tags, with 70 rows", "10 of 90 rows of users"]);
        assert_eq!(after.losses(&before), Vec::<String>::new());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(200))]

        #[test]
        fn a_damaged_database_is_described_or_declined(
            damage in prop::collection::vec((0..150usize, 0..24usize, any::<u8>()), 1..6),
            cut in any::<bool>(),
        ) {
            static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| database(""));
            let mut bytes = SOUND.clone();
            for &(page, at, byte) in &damage {
                bytes[(page * 512 + at + if page == 0 { 95 } else { 0 }) % SOUND.len()] = byte;
            }
            bytes.truncate(if cut { damage[0].0 * 300 } else { usize::MAX });
            if let Some(Description { lines, .. }) = describe(&bytes) {
                prop_assert!(lines.starts_with("PRAGMA") && lines.len() < SOUND.len());
            }
        }
    }
}
