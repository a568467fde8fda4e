//! Makes the application its own admin tool.

mod arguments;
mod dead;
mod output;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::IsTerminal;

use arguments::{Arguments, Command, Name, Output, Publish};
use clap::{CommandFactory, FromArgMatches};
use output::Printer;
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::app::{Application, consumers};
use crate::codec::Format;
use crate::{App, AppBuilder, BootError, MemoryBus, Result, text};

const IN_MEMORY: &str = "is in this command's own memory, and reaches no other process: run it with the service's environment";

impl<C: Application> AppBuilder<C> {
    /// Does what the process's arguments say. With none, it is [`run`](Self::run). `--help` lists the rest.
    ///
    /// Data goes to stdout and logs to stderr, through a subscriber that it installs if there is none.
    /// A failed boot is returned. Any other failure exits the process: 1 if a command failed, 2 for wrong
    /// usage, 3 if an id matched no dead letter.
    pub async fn cli(self) -> Result<(), BootError> {
        let matches = Arguments::command()
            .name(C::PACKAGE.0)
            .version(C::PACKAGE.1)
            .get_matches();
        let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let command = arguments.command.unwrap_or(Command::Run(arguments.run));
        install_logging(match command {
            // RabbitMQ's client logs what Clove handles and reports itself, with no limit on the rate.
            Command::Run(_) => Targets::new()
                .with_default(LevelFilter::INFO)
                .with_target("lapin", LevelFilter::OFF),
            // A broker's client may log an error for what was only a question.
            _ => Targets::new()
                .with_target(env!("CARGO_CRATE_NAME"), LevelFilter::WARN)
                .with_target(C::PACKAGE.0.replace('-', "_"), LevelFilter::WARN),
        });
        match command {
            Command::Run(run) => {
                let builder = self.only(run.selection.only).except(run.selection.except);
                #[cfg(feature = "axum")]
                let builder = run.probes.into_iter().fold(builder, Self::serve_probes);
                return builder.run().await;
            }
            Command::Consumers(output) => list_consumers::<C>(output),
            #[cfg(feature = "asyncapi")]
            Command::Asyncapi => Printer::new().line(&format!("{:#}", self.asyncapi())),
            Command::Check(selection) => {
                let checked = self
                    .only(selection.only)
                    .except(selection.except)
                    .administer(true, async |app| {
                        Ok(app.inspect_brokers().await.map(|()| app.health().len()))
                    });
                Printer::new().line(&format!(
                    "OK: every bus connects, and {} consumer(s) pass their checks",
                    checked.await??
                ));
            }
            Command::Publish(message) => {
                self.administer(false, async |app| publish(app, message).await)
                    .await?
            }
            Command::Status(output) => {
                self.administer(false, async |app| status(app, output).await)
                    .await?
            }
            Command::Pause(Name { name }) => {
                self.administer(false, async |app| shared(app)?.pause(&name).await)
                    .await?;
                Printer::new().line(&format!("Paused {name:?}"));
            }
            Command::Resume(Name { name }) => {
                self.administer(false, async |app| shared(app)?.resume(&name).await)
                    .await?;
                Printer::new().line(&format!("Resumed {name:?}"));
            }
            Command::Dead(command) => {
                let missing: BTreeSet<_> = self
                    .administer(false, async |app| dead::run(app, command).await)
                    .await?;
                if !missing.is_empty() {
                    let ids = Vec::from_iter(missing).join(", ");
                    exit(
                        3,
                        format_args!("no dead letter of this application has the id {ids}"),
                    );
                }
            }
        }
        Ok(())
    }

    /// Boots with no consumer or task running, does the job, and shuts down. Without `checks`, one
    /// misconfigured consumer does not keep an operator from the others.
    async fn administer<T>(
        self,
        checks: bool,
        job: impl AsyncFnOnce(&App<C>) -> Result<T>,
    ) -> Result<T, BootError> {
        let app = self.for_admin(checks).start().await?;
        if !checks && app.has_only_memory_buses() {
            tracing::warn!("every bus {IN_MEMORY}");
        }
        let result = job(&app).await;
        app.shutdown().await;
        Ok(result.unwrap_or_else(|error| exit(1, error)))
    }
}

/// Refuses to change what no other process would see.
fn shared<C>(app: &App<C>) -> Result<&App<C>> {
    if app.has_only_memory_buses() {
        Err(format!("every bus {IN_MEMORY}").into())
    } else {
        Ok(app)
    }
}

fn exit(code: i32, error: impl Display) -> ! {
    eprintln!("error: {}", text::printable(&error.to_string()));
    std::process::exit(code)
}

/// `RUST_LOG` replaces the default, as in `debug` or `clove_runtime=debug,info`.
fn install_logging(default: Targets) {
    let chosen = std::env::var("RUST_LOG")
        .ok()
        .filter(|it| !it.is_empty())
        .and_then(|it| it.parse().ok());
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal());
    // An error means that the application has its own.
    let _ = tracing_subscriber::registry()
        .with(lines)
        .with(chosen.unwrap_or(default))
        .try_init();
}

fn list_consumers<C: Application>(output: Output) {
    let mut printer = Printer::new();
    if !output.json {
        printer.row([
            "CONSUMER",
            "BUS",
            "CHANNEL",
            "SUBSCRIPTION",
            "IN FLIGHT",
            "ATTEMPTS",
            "FILE",
        ]);
    }
    for consumer in consumers::<C>() {
        let (it, file) = (consumer.registration, consumer.location.to_string());
        match output.json {
            true => printer.json(&json!({
                "consumer": consumer.name, "bus": it.bus, "channel": it.channel, "pattern": it.pattern,
                "subscription": it.subscription, "max_in_flight": it.max_in_flight, "attempts": it.retry.attempts, "file": file,
            })),
            false => printer.row([consumer.name, it.bus, it.channel, it.subscription, &it.max_in_flight.to_string(), &it.retry.attempts.map_or_else(|| it.retry.to_string(), |count| count.to_string()), &file]),
        }
    }
}

async fn status<C>(app: &App<C>, output: Output) -> Result<()> {
    let (rows, mut printer) = (app.status().await?, Printer::new());
    if output.json {
        rows.iter().for_each(|row| printer.json(row));
        return Ok(());
    }
    printer.row([
        "CONSUMER",
        "BUS",
        "CHANNEL",
        "SUBSCRIPTION",
        "BACKLOG",
        "PENDING",
        "DELAYED",
        "DEAD",
    ]);
    for row in rows {
        let counts = [
            row.counts.backlog,
            row.counts.pending,
            row.counts.delayed,
            row.counts.dead,
        ];
        let [mut backlog, pending, delayed, dead] =
            counts.map(|count| count.map_or("-".to_owned(), |count| count.to_string()));
        if row.counts.absent {
            backlog = "absent".to_owned();
        }
        printer.row([
            row.consumer,
            row.bus,
            row.channel,
            row.subscription,
            &backlog,
            &pending,
            &delayed,
            &dead,
        ]);
    }
    Ok(())
}

async fn publish<C>(app: &App<C>, message: Publish) -> Result<()> {
    let text = if message.payload == "-" {
        std::io::read_to_string(std::io::stdin())?
    } else {
        message.payload
    };
    let text = text.trim_start_matches('\u{feff}').trim();
    let value: serde_json::Value =
        serde_json::from_str(text).map_err(|error| format!("the payload is not JSON: {error}"))?;
    let publisher = app.publisher(&message.bus)?;
    if publisher.bus().downcast::<MemoryBus>().is_some() {
        return Err(format!("the bus `{}` {IN_MEMORY}", message.bus).into());
    }
    // JSON goes as it was written, so that no number loses digits.
    let publish = if app.speaks_json(&message.bus) {
        publisher.publish_raw(&message.channel, text.to_owned())
    } else if Format::default().view(text.as_bytes()) == value {
        publisher.publish(&message.channel, &value)
    } else {
        return Err("this bus's codec cannot carry an integer over 64 bits".into());
    };
    let publish = message.id.iter().fold(publish, crate::Publish::id);
    let publish = message.key.iter().fold(publish, crate::Publish::key);
    message
        .header
        .into_iter()
        .fold(publish, |publish, (name, value)| {
            publish.header(name, value)
        })
        .await?;
    if !app.consumes(&message.bus, &message.channel) {
        tracing::warn!(
            "no consumer of this application reads {:?}",
            message.channel
        );
    }
    Printer::new().line(&format!("Published to {:?}", message.channel));
    Ok(())
}
