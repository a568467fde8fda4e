//! Finds the settings of a stream or a consumer that would lose or stall messages.

use serde_json::Value;

use super::builder::Options;
use super::error::invalid;
use super::names::{Lane, OWN_STREAMS};
use super::streams::StreamInfo;
use super::subjects;
use crate::Result;

pub(super) fn check_stream(stream: &StreamInfo, options: &Options) -> Result<()> {
    let name = stream.name();
    if let Some(problem) = unusable(stream) {
        return Err(invalid(format!("the stream {name:?} {problem}")));
    }
    match loss(stream) {
        Some(problem) if !options.allow_message_loss => Err(invalid(format!(
            "the stream {name:?} {problem}, or accept the loss with `allow_message_loss()`"
        ))),
        _ => Ok(()),
    }
}

/// An age limit is the usual way to bound a channel's stream, so it is not refused.
pub(super) fn warn_of_max_age(stream: &StreamInfo, options: &Options) {
    if is_set(&stream.config["max_age"]) && !options.allow_message_loss {
        tracing::warn!(
            stream = stream.name(),
            "the stream's `max_age` deletes messages that no handler has seen yet: remove it and \
                 give the bus a `max_len(..)`, or accept the loss with `allow_message_loss()`"
        );
    }
}

fn unusable(stream: &StreamInfo) -> Option<String> {
    let own = OWN_STREAMS.iter().find(|own| own.name == stream.name());
    if stream.config["no_ack"] == true {
        return Some("has `no_ack`, so it confirms no write: turn that off".to_owned());
    }
    let subject = own?.subject();
    let is_missing = !subjects::list_covers(&stream.subjects(), &subject);
    is_missing.then(|| format!("lacks the subject {subject:?}: add it"))
}

fn loss(stream: &StreamInfo) -> Option<String> {
    let config = &stream.config;
    let is_own = OWN_STREAMS.iter().any(|own| own.name == stream.name());
    let limit = ["max_msgs", "max_bytes"]
        .into_iter()
        .find(|limit| is_set(&config[limit]));
    if let Some(limit) = limit
        && config["discard"] != "new"
    {
        return Some(format!(
            "has `discard: old` and a `{limit}`, so it drops its oldest messages, handled or not: \
             set `discard: new`"
        ));
    }
    let problem = if is_set(&config["max_msgs_per_subject"])
        && config["discard_new_per_subject"] != true
    {
        "has a `max_msgs_per_subject`, so it drops its oldest messages, handled or not: set \
         `discard_new_per_subject`"
    } else if is_set(&config["consumer_limits"]["inactive_threshold"]) {
        "has an `inactive_threshold`, so it deletes a subscription that is stopped for a while: remove it"
    } else if config["storage"] == "memory" {
        "has `storage: memory`, so a restart empties it: create it with `storage: file`"
    } else if is_own && is_set(&config["max_age"]) {
        "has a `max_age`, so it deletes retries or dead letters: remove it"
    } else if is_own && config["retention"] == "interest" {
        "has `retention: interest`, so it confirms writes that it does not keep: delete it"
    } else {
        return None;
    };
    Some(problem.to_owned())
}

pub(super) fn consumer_problem(config: &Value, filter: &str, lane: Lane) -> Option<String> {
    if config["filter_subject"] != filter {
        return Some(format!(
            "has the filter {}, and not {filter:?}",
            config["filter_subject"]
        ));
    }
    let problem = if config["ack_policy"] != "explicit" || !config["deliver_subject"].is_null() {
        "is not a pull consumer with explicit acks"
    } else if is_set(&config["max_deliver"]) {
        "has a `max_deliver`, past which messages would be dropped without a dead letter"
    } else if config["headers_only"] == true {
        "has `headers_only`, so messages would come without their bodies"
    } else if config["deliver_policy"] == "last_per_subject" {
        "has `deliver_policy: last_per_subject`, so it skips messages"
    } else if lane == Lane::Delayed && is_set(&config["max_ack_pending"]) {
        "has a `max_ack_pending`, so long delays would hold up short ones"
    } else {
        return None;
    };
    Some(problem.to_owned())
}

/// A stream can impose this on its consumers, so it is accepted where a stream's losses are.
pub(super) fn expires(consumer_config: &Value) -> bool {
    is_set(&consumer_config["inactive_threshold"])
}

/// JetStream writes "no limit" as 0 or -1, or leaves it out.
pub(super) fn limit(setting: &Value) -> Option<u64> {
    setting.as_u64().filter(|&limit| limit > 0)
}

fn is_set(setting: &Value) -> bool {
    limit(setting).is_some()
}
