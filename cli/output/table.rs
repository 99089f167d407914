//! Aligned columns.

use std::io;

use unicode_width::UnicodeWidthStr;

use super::{Output, Style, plain};

/// Text that has been made plain, and how it is set.
pub struct Cell {
    style: Style,
    text: String,
    is_figure: bool,
}

impl Cell {
    /// A cell with a style.
    pub fn styled(style: Style, text: &str) -> Self {
        Self { style, text: plain(text).into(), is_figure: false }
    }

    /// The same against the column's right edge, as a figure is.
    pub fn right(self) -> Self {
        Self { is_figure: true, ..self }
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
    /// A column with one figure in it is set to the right, with its heading.
    has_figures: Vec<bool>,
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
        self.has_figures.resize(self.widths.len(), false);
        for ((width, has_figures), cell) in self.widths.iter_mut().zip(&mut self.has_figures).zip(&cells) {
            *has_figures |= cell.is_figure;
            *width = cell.text.width().max(*width);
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
            for ((cell, width), is_figure) in row.iter().zip(&self.widths).zip(&self.has_figures) {
                let (padding, painted) =
                    (" ".repeat(width - cell.text.width()), out.paint(cell.style, &cell.text));
                text.extend(if *is_figure { [&padding, &painted, "  "] } else { [&painted, &padding, "  "] });
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        out.write(text.as_bytes())
    }
}
