//! Columns for a terminal.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

use crate::model::printable;

/// A title that starts with `>` puts its column flush right.
pub struct Table<const N: usize> {
    titles: [&'static str; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(titles: [&'static str; N]) -> Self {
        Self { titles, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.rows.push(cells.map(|cell| printable(&cell.to_string()).into()));
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = self.titles.map(|title| title.trim_start_matches('>').to_owned());
        let rows = || std::iter::once(&head).chain(&self.rows);
        let widths: [usize; N] =
            std::array::from_fn(|column| rows().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for row in rows() {
            let cell = |((cell, title), width): ((&String, &str), usize)| match title.starts_with('>') {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:width$}  "),
            };
            writeln!(
                f,
                "{}",
                row.iter().zip(self.titles).zip(widths).map(cell).collect::<String>().trim_end()
            )?;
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
pub fn endpoint(ip: IpAddr, port: Option<u16>) -> String {
    port.map_or_else(|| ip.to_string(), |port| SocketAddr::new(ip, port).to_string())
}
