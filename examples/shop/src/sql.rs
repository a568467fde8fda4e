//! SQL that both databases take.

use sqlx::AssertSqlSafe;

/// `template` with its `?` replaced by `($1, $2), ($3, $4), ..`: placeholders only, never values.
pub fn with_rows(template: &'static str, rows: usize, columns: usize) -> AssertSqlSafe<String> {
    let row = |row| {
        (1..=columns)
            .map(|column| format!("${}", row * columns + column))
            .collect::<Vec<_>>()
            .join(", ")
    };
    AssertSqlSafe(template.replace(
        '?',
        &format!("({})", (0..rows).map(row).collect::<Vec<_>>().join("), (")),
    ))
}
