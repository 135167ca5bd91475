//! Columns for a terminal.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::net::{IpAddr, SocketAddr};

use crate::model::printable;

/// A title that starts with `>` puts its column flush right.
pub struct Table<const N: usize> {
    flush_right: [bool; N],
    /// Every cell, the titles first.
    text: String,
    /// Where each cell ends in `text`, and how many characters it has.
    rows: Vec<[(usize, usize); N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(titles: [&'static str; N]) -> Self {
        let flush_right = titles.map(|title| title.starts_with('>'));
        let mut table = Self { flush_right, text: String::new(), rows: Vec::new() };
        table.row(titles.map(|title| title.trim_start_matches('>')).each_ref().map(|title| title as _));
        table
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        let text = &mut self.text;
        self.rows.push(cells.map(|cell| {
            let start = text.len();
            write!(text, "{cell}").expect("a string takes anything");
            if let Cow::Owned(safe) = printable(&text[start..]) {
                text.replace_range(start.., &safe);
            }
            (text.len(), text[start..].chars().count())
        }));
    }

    pub fn len(&self) -> usize {
        self.rows.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: [usize; N] =
            std::array::from_fn(|column| self.rows.iter().map(|row| row[column].1).max().unwrap_or(0));
        let spaces = " ".repeat(widths.into_iter().max().unwrap_or(0));
        let (mut start, mut line) = (0, String::new());
        for row in &self.rows {
            line.clear();
            for ((&(end, len), width), flush_right) in row.iter().zip(widths).zip(self.flush_right) {
                let (cell, padding) = (&self.text[start..end], &spaces[..width - len]);
                line.extend(if flush_right { [padding, cell, "  "] } else { [cell, padding, "  "] });
                start = end;
            }
            writeln!(f, "{}", line.trim_ascii_end())?;
        }
        Ok(())
    }
}

/// A number with a decimal prefix, such as `1.25 G`.
pub fn scaled(number: u64) -> String {
    let prefix = [(1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')]
        .into_iter()
        .find(|(size, _)| number as f64 >= *size);
    prefix.map_or(number.to_string(), |(size, prefix)| format!("{:.2} {prefix}", number as f64 / size))
}

/// An address, with its port if it has one.
pub fn endpoint(ip: IpAddr, port: Option<u16>) -> impl Display {
    fmt::from_fn(move |f| match port {
        Some(port) => SocketAddr::new(ip, port).fmt(f),
        None => ip.fmt(f),
    })
}
