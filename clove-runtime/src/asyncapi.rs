//! Describes an application as an AsyncAPI 3 document, from its registrations alone.

use std::marker::PhantomData;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::AppBuilder;
use crate::app::{Application, consumers};

/// `Probe::<T>::new().schema(..)` finds the inherent method if `T` has a schema, and else the trait's.
pub struct Probe<T>(pub PhantomData<T>);

impl<T: JsonSchema> Probe<T> {
    /// The schema of `T`.
    pub fn schema(&self, generator: &mut SchemaGenerator) -> Option<Schema> {
        Some(generator.subschema_for::<T>())
    }
}

/// See [`Probe`].
pub trait NoSchema {
    /// None.
    fn schema(&self, _generator: &mut SchemaGenerator) -> Option<Schema> {
        None
    }
}

impl<T> NoSchema for Probe<T> {}

impl<C: Application> AppBuilder<C> {
    /// An AsyncAPI 3 document of what the application consumes. It connects to nothing.
    ///
    /// Handlers' doc comments describe the operations. A payload is described if its type implements
    /// `schemars::JsonSchema`.
    pub fn asyncapi(&self) -> Value {
        let settings = SchemaSettings::draft07()
            .for_deserialize()
            .with(|it| it.definitions_path = "/components/schemas".into());
        let (mut generator, mut channels, mut operations) =
            (settings.into_generator(), Map::new(), Map::new());
        for consumer in consumers::<C>() {
            let registration = consumer.registration;
            let (bus, address) = (registration.bus, registration.channel);
            let is_this = |it: &Value| it["x-clove-bus"] == bus && it["title"] == address;
            let channel_id = identifier(&format!("{bus}.{address}"), |id| {
                channels.get(id).is_none_or(is_this)
            });
            let channel = channels
                .entry(&channel_id)
                .or_insert_with(|| channel(bus, address, registration.pattern));

            let id = identifier(consumer.name, |id| !operations.contains_key(id));
            channel["messages"][&id] = match (registration.description.schema)(&mut generator) {
                Some(schema) => json!({ "payload": schema }),
                None => json!({}),
            };
            let mut operation = json!({
                "action": "receive",
                "title": consumer.name,
                "channel": { "$ref": format!("#/channels/{channel_id}") },
                "messages": [{ "$ref": format!("#/channels/{channel_id}/messages/{id}") }],
                "x-clove-subscription": registration.subscription,
                "x-clove-attempts": registration.retry.attempts,
            });
            let lines = registration
                .description
                .docs
                .lines()
                .map(|line| line.strip_prefix(' ').unwrap_or(line));
            if !registration.description.docs.is_empty() {
                operation["description"] = lines.collect::<Vec<_>>().join("\n").into();
            }
            operations.insert(id, operation);
        }
        json!({
            "asyncapi": "3.0.0",
            "info": { "title": C::PACKAGE.0, "version": C::PACKAGE.1 },
            "defaultContentType": "application/json",
            "channels": channels,
            "operations": operations,
            "components": { "schemas": generator.take_definitions(true) },
        })
    }
}

fn channel(bus: &str, name: &str, is_pattern: bool) -> Value {
    // AsyncAPI reads these characters as parameters, a query or a fragment. The title has the name.
    let address = Some(name).filter(|name| !name.contains(['{', '}', '?', '#']));
    json!({ "address": address, "title": name, "x-clove-bus": bus, "x-clove-pattern": is_pattern, "messages": {} })
}

/// `name` in the characters that a reference can hold, made unique.
fn identifier(name: &str, is_free: impl Fn(&str) -> bool) -> String {
    let mut id = name.replace('/', ".").replace(
        |c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c),
        "_",
    );
    while !is_free(&id) {
        id.push('_');
    }
    id
}
