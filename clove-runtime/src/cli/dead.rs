//! `dead list`, `dead show`, `dead redrive` and `dead purge`.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::arguments::{Change, Dead, Filter};
use super::output::{Printer, escape_json};
use crate::{App, DeadLetter, DeadLetters, Result, text};

/// Returns the ids that were asked for and matched nothing.
pub(super) async fn run<C>(app: &App<C>, command: Dead) -> Result<BTreeSet<String>> {
    let (mut printer, mut missing) = (Printer::new(), BTreeSet::new());
    match command {
        Dead::List { filter, limit, output } => {
            if !output.json {
                printer.row(["ID", "DEAD AT", "CONSUMER", "CHANNEL", "MESSAGE", "REASON"]);
            }
            let print = |letter: DeadLetter| {
                if output.json {
                    printer.json(&Listed::new(&letter))
                } else {
                    row(&mut printer, &letter)
                }
            };
            choose(app, filter, limit).for_each(print).await?;
        }
        Dead::Show { ids, output } => {
            missing.extend(ids.clone());
            let letters = app.dead_letters().ids(ids).inspect(|letter| found(&mut missing, letter));
            letters
                .for_each(|letter| {
                    if output.json {
                        printer.json(&Listed::new(&letter))
                    } else {
                        show(&mut printer, &letter)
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
    Ok(format!("{verb} {count} dead letter{}", if count == 1 { "" } else { "s" }))
}

fn choose<C>(app: &App<C>, filter: Filter, limit: Option<u64>) -> DeadLetters<'_> {
    let letters = filter.bus.into_iter().fold(app.dead_letters(), DeadLetters::bus);
    let letters = filter.consumer.into_iter().fold(letters, DeadLetters::consumer);
    let letters = filter.reason.into_iter().fold(letters, DeadLetters::reason);
    let letters = filter.since.into_iter().fold(letters, DeadLetters::since);
    let letters = filter.until.into_iter().fold(letters, DeadLetters::until);
    limit.into_iter().fold(letters, DeadLetters::limit)
}

fn found(missing: &mut BTreeSet<String>, letter: &DeadLetter) {
    missing.remove(&letter.id);
    letter.message_id.as_ref().map(|id| missing.remove(id));
}

/// A letter whose body does not decode also has the body itself.
#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    letter: &'a DeadLetter,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl<'a> Listed<'a> {
    fn new(letter: &'a DeadLetter) -> Self {
        let text = letter.payload.is_null().then(|| str::from_utf8(&letter.body));
        let body_base64 =
            text.is_some_and(|text| text.is_err()).then(|| BASE64_STANDARD.encode(&letter.body));
        Self { letter, body: text.and_then(|text| text.ok()), body_base64 }
    }
}

fn row(printer: &mut Printer, letter: &DeadLetter) {
    let (time, message) = (
        text::format_time(letter.dead_at),
        format!("{:.40}", letter.message_id.as_deref().unwrap_or("-")),
    );
    printer.row([
        &letter.id,
        &time,
        &letter.consumer,
        &format!("{:.60}", letter.channel),
        &message,
        &format!("{:.120}", letter.reason),
    ]);
}

fn show(printer: &mut Printer, letter: &DeadLetter) {
    let DeadLetter { id, bus, consumer, channel, subscription, reason, .. } = letter;
    let (time, failures) = (text::format_time(letter.dead_at), letter.failures.to_string());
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
    match letter.payload.is_null() {
        true => printer.line(&format!("{}\n", letter.body.escape_ascii())),
        false => printer.line(&escape_json(&format!("{:#}\n", letter.payload))),
    }
}
