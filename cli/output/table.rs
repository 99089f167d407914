//! Aligned columns.

use std::io;

use unicode_width::UnicodeWidthStr;

use super::{Output, Style, plain};

/// Text that has been made plain, and its style.
pub struct Cell(Style, String);

impl Cell {
    /// A cell with a style.
    pub fn styled(style: Style, text: &str) -> Self {
        Self(style, plain(text).into())
    }

    /// A cell that shows a dash for nothing.
    pub fn maybe(text: Option<impl AsRef<str>>) -> Self {
        text.map_or_else(|| Self::styled(Style::Dim, "-"), Self::from)
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(Style::Plain, text.as_ref())
    }
}

/// Rows whose columns are as wide as their widest cell.
#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Cell>>,
    widths: Vec<usize>,
}

impl Table {
    /// A table with a heading.
    pub fn new(headings: &[&str]) -> Self {
        let mut table = Self::default();
        table.row(headings.iter().map(|heading| Cell::styled(Style::Bold, heading)));
        table
    }

    /// Adds a row.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells: Vec<_> = cells.into_iter().collect();
        self.widths.resize(self.widths.len().max(cells.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.1.width().max(*width);
        }
        self.rows.push(cells);
    }

    /// Adds a name and its value, if there is one.
    pub fn field(&mut self, name: &str, value: Option<impl Into<Cell>>) {
        if let Some(value) = value {
            self.row([Cell::styled(Style::Dim, name), value.into()]);
        }
    }

    /// Prints the rows added so far. Later ones keep these widths, or widen them.
    pub fn print(&mut self, out: &Output) -> io::Result<()> {
        let mut text = String::new();
        for row in self.rows.drain(..) {
            for (Cell(style, cell), width) in row.iter().zip(&self.widths) {
                text += &out.paint(*style, cell);
                text.extend(std::iter::repeat_n(' ', width - cell.width() + 2));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        out.write(text.as_bytes())
    }
}
