//! The command line.

use std::time::SystemTime;

use clap::{Args, Parser, Subcommand};

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 an id matched no dead letter.";

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, after_help = EXIT_CODES, about = None, long_about = None)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    #[command(flatten)]
    pub(super) run: Run,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run the consumers until SIGINT or SIGTERM (the default)
    Run(Run),
    /// Connect and make every boot check, subscribing to nothing
    Check(Selection),
    /// List the consumers, without connecting
    Consumers(Output),
    /// Publish one message
    Publish(Publish),
    /// Show each subscription's backlog, pending, delayed and dead counts
    Status(Output),
    /// Stop a consumer on every replica, until it is resumed
    Pause(Name),
    /// End a pause
    Resume(Name),
    /// List, show, redrive or purge dead letters
    #[command(subcommand)]
    Dead(Dead),
    /// Print the AsyncAPI document, without connecting
    #[cfg(feature = "asyncapi")]
    Asyncapi,
}

#[derive(Args)]
pub(super) struct Run {
    #[command(flatten)]
    pub(super) selection: Selection,
    /// Serve /livez and /readyz here, as in 0.0.0.0:9000
    #[cfg(feature = "axum")]
    #[arg(long, value_name = "ADDRESS")]
    pub(super) probes: Option<String>,
}

#[derive(Args)]
pub(super) struct Selection {
    /// Only these consumers, by display name or folder
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1..)]
    pub(super) only: Vec<String>,
    /// All but these consumers, by display name or folder
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1..)]
    pub(super) except: Vec<String>,
}

#[derive(Args)]
pub(super) struct Name {
    /// A consumer's display name, or a folder
    pub(super) name: String,
}

#[derive(Args, Clone, Copy)]
pub(super) struct Output {
    /// Print one JSON object a line
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Args)]
pub(super) struct Publish {
    /// The name of a file in src/bus/
    pub(super) bus: String,
    /// The channel
    pub(super) channel: String,
    /// JSON, or - to read it from standard input
    #[arg(allow_hyphen_values = true)]
    pub(super) payload: String,
    /// The message's id
    #[arg(long)]
    pub(super) id: Option<String>,
    /// The partition key
    #[arg(long)]
    pub(super) key: Option<String>,
    /// A header; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = header)]
    pub(super) header: Vec<(String, String)>,
}

#[derive(Subcommand)]
pub(super) enum Dead {
    /// List dead letters
    List {
        #[command(flatten)]
        filter: Filter,
        /// Stop after this many
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        #[command(flatten)]
        output: Output,
    },
    /// Show dead letters in full
    Show {
        /// Ids of letters, or of messages
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Deliver dead letters again, each only to the subscription that rejected it
    Redrive(Change),
    /// Delete dead letters
    Purge(Change),
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("choice").required(true).multiple(true).args(["ids", "bus", "consumer", "reason", "since", "until", "all"]))]
pub(super) struct Change {
    /// Ids of letters, or of messages
    #[arg(value_name = "ID")]
    pub(super) ids: Vec<String>,
    #[command(flatten)]
    pub(super) filter: Filter,
    /// Every dead letter of this application
    #[arg(long)]
    pub(super) all: bool,
    /// Stop after this many
    #[arg(long, value_name = "N")]
    pub(super) limit: Option<u64>,
    /// Count them, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
}

#[derive(Args)]
pub(super) struct Filter {
    /// Only on this bus
    #[arg(long)]
    pub(super) bus: Option<String>,
    /// Only of this consumer, or of those in this folder
    #[arg(long, value_name = "NAME")]
    pub(super) consumer: Option<String>,
    /// Only with this text in the reason
    // An unset shell variable must not come to mean "all".
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) reason: Option<String>,
    /// Only rejected since then: 2027-01-31T09:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(super) since: Option<SystemTime>,
    /// Only rejected before then
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(super) until: Option<SystemTime>,
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write NAME=VALUE")
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    humantime::parse_rfc3339_weak(text)
        .ok()
        .or_else(ago)
        .ok_or("write a UTC time such as 2027-01-31T09:00:00Z, or an age such as 2h")
}
