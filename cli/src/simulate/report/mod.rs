//! What a simulation found, for a terminal, a program or a browser.

mod html;
mod timeline;

use std::{fmt::Write as _, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
pub use timeline::Timeline;

use super::sheet::Faults;
use crate::page::tame;

#[derive(Args)]
pub struct Output {
    /// [default: by the ending of --out, or else table]
    #[arg(short = 'o', long = "output", value_enum)]
    format: Option<Format>,
    /// Writes the report here, and not to standard output.
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
    /// One file, with charts.
    Html,
}

pub struct Report {
    pub title: String,
    pub tables: Vec<Table>,
    pub charts: Vec<Chart>,
    pub notes: Vec<String>,
    pub data: serde_json::Value,
}

/// Its first row is the header.
pub struct Table(Vec<Vec<String>>);

pub type Line = (String, Vec<(f64, f64)>);

pub enum Chart {
    Lines { title: &'static str, across: &'static str, lines: Vec<Line> },
    Bars { title: &'static str, bars: Vec<(String, f64)> },
}

impl Table {
    pub fn new(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self([header.iter().map(|it| (*it).into()).collect()].into_iter().chain(rows).collect())
    }

    fn is_numeric(&self, column: usize) -> bool {
        column > 0 && self.0[1..].iter().all(|row| row[column].starts_with(|it: char| it.is_ascii_digit() || it == '-'))
    }
}

impl Chart {
    pub fn lines(title: &'static str, across: &'static str, lines: impl IntoIterator<Item = Line>) -> Self {
        Self::Lines { title, across, lines: lines.into_iter().collect() }
    }

    pub fn bars(title: &'static str, bars: impl IntoIterator<Item = (String, f64)>) -> Self {
        Self::Bars { title, bars: bars.into_iter().collect() }
    }
}

/// To two or three digits.
pub fn briefly(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..90.0 => format!("{seconds:.0} s"),
        seconds @ ..5400.0 => format!("{:.0} min", seconds / 60.0),
        seconds @ ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        seconds => format!("{:.1} d", seconds / 86_400.0),
    }
}

impl Output {
    pub fn write(&self, mut report: Report, faults: &Faults) -> Result<()> {
        report.notes.extend((faults.count() > 0).then(|| format!("{}.", faults.summary())));
        report.data["rowsLeftOut"] = faults.count().into();
        let by_ending = || Format::from_str(self.out.as_ref()?.extension()?.to_str()?, true).ok();
        let text = match self.format.or_else(by_ending).unwrap_or(Format::Table) {
            Format::Table => plain(&report),
            Format::Json => format!("{:#}\n", report.data),
            Format::Html => html::page(&report),
        };
        match &self.out {
            Some(path) => std::fs::write(path, text).with_context(|| format!("writing {}", path.display())),
            None => Ok(std::io::stdout().write_all(text.as_bytes())?),
        }
    }
}

fn plain(Report { title, tables, notes, .. }: &Report) -> String {
    let mut text = format!("{}\n", tame(title));
    for table @ Table(rows) in tables {
        let column = |at: usize| {
            (rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(200), table.is_numeric(at))
        };
        let columns = Vec::from_iter((0..rows[0].len()).map(column));
        for row in rows {
            let cells = row.iter().map(|it| tame(it)).zip(&columns).map(|(cell, &(width, is_numeric))| {
                if is_numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") }
            });
            _ = write!(text, "\n{}", Vec::from_iter(cells).join("   ").trim_end());
        }
        text.push('\n');
    }
    notes.iter().for_each(|it| _ = write!(text, "\n{}", tame(it)));
    text + if notes.is_empty() { "" } else { "\n" }
}
