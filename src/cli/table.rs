//! Lays text out in aligned columns. Every cell is escaped here, so callers pass raw text.

use unicode_width::UnicodeWidthStr;

use crate::model::text;

const GAP: usize = 2;

/// A column that is empty, title and all, takes no room.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    align(std::iter::once(header.map(String::from)).chain(rows))
}

/// The details of one thing: a label and a value a line.
#[derive(Default)]
pub struct Fields(Vec<[String; 2]>);

impl Fields {
    pub fn add(&mut self, label: &str, value: impl ToString) -> &mut Self {
        self.each(label, [value])
    }

    /// A line for each value, and so none for `None`.
    pub fn each(&mut self, label: &str, values: impl IntoIterator<Item = impl ToString>) -> &mut Self {
        let labels = std::iter::once(label).chain(std::iter::repeat(""));
        self.0.extend(labels.zip(values).map(|(label, value)| [label.into(), value.to_string()]));
        self
    }

    pub fn render(&self) -> String {
        align(self.0.iter().cloned())
    }
}

fn align<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| text::escape(&cell).into_owned())).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            line += cell;
            if column + 1 < N && widths[column] > 0 {
                line += &" ".repeat(widths[column] - cell.width() + GAP);
            }
        }
        line
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let rows = [["日本語", "wide"], ["a\nb", "escaped"]].map(|row| row.map(String::from));
        assert_eq!(table(["A", "B"], rows), "A       B\n日本語  wide\na\\nb    escaped");
    }
}
