//! `dead list`, `dead show`, `dead redrive` and `dead purge`.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::arguments::{Change, Dead, Filter};
use super::output::{Printer, escape_json};
use crate::{App, DeadLetter, DeadLetters, Result, text};

/// Returns the ids that were asked for and matched nothing.
pub(super) async fn run<C: Sync>(app: &App<C>, command: Dead) -> Result<BTreeSet<String>> {
    let (mut printer, mut missing) = (Printer::new(), BTreeSet::new());
    match command {
        Dead::List {
            filter,
            limit,
            output,
        } => {
            if !output.json {
                printer.row(["ID", "DEAD AT", "CONSUMER", "CHANNEL", "MESSAGE", "REASON"]);
            }
            let print = |letter: DeadLetter| {
                if output.json {
                    printer.json(&with_body(app, &letter))
                } else {
                    row(&mut printer, &letter)
                }
            };
            choose(app, filter, limit).for_each(print).await?;
        }
        Dead::Show { ids, output } => {
            missing.extend(ids.clone());
            let letters = app
                .dead_letters()
                .ids(ids)
                .inspect(|letter| found(&mut missing, letter));
            letters
                .for_each(|letter| {
                    if output.json {
                        printer.json(&with_body(app, &letter))
                    } else {
                        show(&mut printer, app, &letter)
                    }
                })
                .await?;
        }
        Dead::Redrive(change) => printer.line(&apply(app, change, true, &mut missing).await?),
        Dead::Purge(change) => printer.line(&apply(app, change, false, &mut missing).await?),
    }
    Ok(missing)
}

/// Returns the summary.
async fn apply<C>(
    app: &App<C>,
    change: Change,
    redrive: bool,
    missing: &mut BTreeSet<String>,
) -> Result<String> {
    // It draws only on a terminal.
    let progress = ProgressBar::new_spinner().with_style(ProgressStyle::with_template(
        "{spinner} {human_pos} dead letters ({elapsed})",
    )?);
    missing.extend(change.ids.clone());
    let mut letters = choose(app, change.filter, change.limit).inspect(|letter| {
        found(missing, letter);
        progress.inc(1);
    });
    if !change.ids.is_empty() {
        letters = letters.ids(change.ids);
    }
    let (verb, count) = match (redrive, change.dry_run) {
        (true, false) => ("Redrove", letters.redrive().await),
        (true, true) => ("Would redrive", letters.count().await),
        (false, false) => ("Purged", letters.purge().await),
        (false, true) => ("Would purge", letters.count().await),
    };
    progress.finish_and_clear();
    let count = count
        .map_err(|error| format!("{error}. Nothing is lost: run the command again for the rest"))?;
    Ok(format!(
        "{verb} {count} dead letter{}",
        if count == 1 { "" } else { "s" }
    ))
}

fn choose<C>(app: &App<C>, filter: Filter, limit: Option<u64>) -> DeadLetters<'_> {
    let letters = filter
        .bus
        .into_iter()
        .fold(app.dead_letters(), DeadLetters::bus);
    let letters = filter
        .consumer
        .into_iter()
        .fold(letters, DeadLetters::consumer);
    let letters = filter.reason.into_iter().fold(letters, DeadLetters::reason);
    let letters = filter.since.into_iter().fold(letters, DeadLetters::since);
    let letters = filter.until.into_iter().fold(letters, DeadLetters::until);
    limit.into_iter().fold(letters, DeadLetters::limit)
}

fn found(missing: &mut BTreeSet<String>, letter: &DeadLetter) {
    missing.remove(&letter.id);
    letter.message_id.as_ref().map(|id| missing.remove(id));
}

/// The body's own text, if that is JSON. Unlike `letter.payload`, it has every number as it was sent.
fn exact_payload<C>(app: &App<C>, letter: &DeadLetter) -> Option<Box<RawValue>> {
    let text = str::from_utf8(&letter.body)
        .ok()
        .filter(|_| app.speaks_json(&letter.bus))?;
    // A line break in JSON can only be padding, and the output has one object a line.
    RawValue::from_string(
        text.trim_start_matches('\u{feff}')
            .replace(['\r', '\n', '\t'], " "),
    )
    .ok()
}

/// The letter's fields. One whose body does not decode also has the body itself.
fn with_body<C>(app: &App<C>, letter: &DeadLetter) -> IndexMap<String, Box<RawValue>> {
    let serialized = serde_json::to_string(letter).unwrap_or_default();
    let mut fields: IndexMap<_, _> = serde_json::from_str(&serialized).unwrap_or_default();
    let (name, value) = match str::from_utf8(&letter.body) {
        _ if !letter.payload.is_null() => ("payload", exact_payload(app, letter)),
        Ok(text) => ("body", to_raw_value(text).ok()),
        Err(_) => (
            "body_base64",
            to_raw_value(&BASE64_STANDARD.encode(&letter.body)).ok(),
        ),
    };
    fields.extend(value.map(|value| (name.to_owned(), value)));
    fields
}

fn row(printer: &mut Printer, letter: &DeadLetter) {
    printer.row([
        &letter.id,
        &text::format_time(letter.dead_at),
        &letter.consumer,
        &shortened(&letter.channel, 60),
        &shortened(letter.message_id.as_deref().unwrap_or("-"), 40),
        &shortened(&letter.reason, 120),
    ]);
}

fn shortened(text: &str, characters: usize) -> String {
    if text.chars().count() <= characters {
        return text.to_owned();
    }
    format!("{text:.*}…", characters - 1)
}

fn show<C>(printer: &mut Printer, app: &App<C>, letter: &DeadLetter) {
    let DeadLetter {
        id,
        bus,
        consumer,
        channel,
        subscription,
        reason,
        ..
    } = letter;
    let (time, failures) = (
        text::format_time(letter.dead_at),
        letter.failures.to_string(),
    );
    for (name, value) in [
        ("id", id),
        ("dead at", &time),
        ("bus", bus),
        ("consumer", consumer),
        ("channel", channel),
        ("subscription", subscription),
        ("failures", &failures),
        ("reason", reason),
    ] {
        printer.row([name, value]);
    }
    for (name, value) in [("message id", &letter.message_id), ("key", &letter.key)] {
        value.iter().for_each(|value| printer.row([name, value]));
    }
    letter
        .headers
        .iter()
        .for_each(|(name, value)| printer.row(["header", &format!("{name}: {value}")]));
    printer.flush();
    let has_large_integer = |exact: &RawValue| {
        serde_json::from_str::<Value>(exact.get()).is_ok_and(|rounded| rounded != letter.payload)
    };
    let payload = match exact_payload(app, letter) {
        _ if letter.payload.is_null() => letter.body.escape_ascii().to_string(),
        Some(exact) if has_large_integer(&exact) => exact.get().to_owned(),
        _ => format!("{:#}", letter.payload),
    };
    printer.line(&escape_json(&format!("{payload}\n")));
}
