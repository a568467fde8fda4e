//! Prints data: tables for people, and JSON lines for programs. Neither lets a control character through.

use std::io::{BufWriter, ErrorKind, Stdout, Write};

use serde::Serialize;

use crate::text;

/// Columns are sized for this many rows at a time, so a long table needs no more memory than a short one.
const ROWS_AT_ONCE: usize = 500;

pub(super) struct Printer {
    out: BufWriter<Stdout>,
    rows: Vec<Vec<String>>,
    widths: Vec<usize>,
}

impl Printer {
    pub(super) fn new() -> Self {
        Self {
            out: BufWriter::new(std::io::stdout()),
            rows: Vec::new(),
            widths: Vec::new(),
        }
    }

    pub(super) fn line(&mut self, line: &str) {
        let written = writeln!(self.out, "{line}");
        exit_if_failed(written);
    }

    pub(super) fn json(&mut self, value: &impl Serialize) {
        self.line(&escape_json(
            &serde_json::to_string(value).unwrap_or_default(),
        ));
    }

    pub(super) fn row<const N: usize>(&mut self, cells: [&str; N]) {
        self.rows.push(cells.map(text::printable).into());
        if self.rows.len() == ROWS_AT_ONCE {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        let rows = std::mem::take(&mut self.rows);
        for row in &rows {
            self.widths.resize(row.len().max(self.widths.len()), 0);
            self.widths.iter_mut().zip(row).for_each(|(width, cell)| {
                *width = cell.chars().count().clamp(*width, 200.max(*width))
            });
        }
        for row in rows {
            let cells: Vec<_> = row
                .iter()
                .zip(&self.widths)
                .map(|(cell, width)| format!("{cell:width$}"))
                .collect();
            self.line(cells.join("  ").trim_end());
        }
        exit_if_failed(self.out.flush());
    }
}

impl Drop for Printer {
    fn drop(&mut self) {
        self.flush();
    }
}

/// JSON leaves DEL and the C1 controls as they are, and terminals act on those.
pub(super) fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

fn exit_if_failed(written: std::io::Result<()>) {
    match written {
        Ok(()) => {}
        // As when piped to `head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => super::exit(1, format_args!("cannot write the output: {error}")),
    }
}
