//! An application's consumers, named and checked against their buses.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use super::boot::{Boot, Connected};
use super::registration::{Application, Registration};
use super::{Location, Problem};
use crate::adapter::Subscription;
use crate::{Bus, Retries};

pub(crate) struct Planned<C: 'static> {
    pub(crate) registration: &'static Registration<C>,
    pub(crate) name: &'static str,
    pub(crate) location: Location,
    siblings: &'static [Subscription],
}

/// Every consumer, in the order of its file and line.
pub(crate) fn consumers<C: Application>() -> Vec<Planned<C>> {
    let registrations = C::registrations();
    let mut per_module = BTreeMap::<_, usize>::new();
    registrations
        .iter()
        .for_each(|it| *per_module.entry(it.module).or_default() += 1);

    let plan = |&registration: &&'static Registration<C>| {
        let path = registration.module.replace("r#", "");
        let path = path.split_once("::").map_or("", |(_, path)| path);
        let file = C::CONSUMER_FILES.iter().find(|(module, _)| *module == path);
        let mut name: Vec<_> = path.split("::").skip(1).collect();
        if name.is_empty() || per_module[registration.module] > 1 {
            name.push(registration.function);
        }
        let location = Location {
            file: file.map_or("src/consumers", |(_, file)| file),
            line: registration.line,
        };
        let name = registration.name.get_or_init(|| name.join("/"));
        Planned {
            registration,
            name,
            location,
            siblings: &[],
        }
    };
    let mut planned: Vec<_> = registrations.iter().map(plan).collect();
    planned.sort_by_key(|it| (it.location, it.name));
    let buses: BTreeSet<_> = registrations.iter().map(|it| it.bus).collect();
    for bus in buses {
        let on_bus = planned.iter().filter(|it| it.registration.bus == bus);
        let siblings = intern(on_bus.map(Planned::subscription).collect());
        for consumer in planned.iter_mut().filter(|it| it.registration.bus == bus) {
            consumer.siblings = siblings;
        }
    }
    planned
}

/// Keeps each distinct list for the life of the process, however often the application boots.
fn intern(subscriptions: Vec<Subscription>) -> &'static [Subscription] {
    static KEPT: Mutex<Vec<&[Subscription]>> = Mutex::new(Vec::new());
    let mut kept = KEPT.lock();
    if let Some(known) = kept.iter().find(|known| **known == subscriptions) {
        return known;
    }
    let leaked = subscriptions.leak();
    kept.push(leaked);
    leaked
}

/// Whatever keeps one of these consumers from working on its bus.
pub(super) fn check<C>(consumers: &[Planned<C>], boot: &Boot) -> Vec<Problem> {
    let mut problems = Vec::new();
    for consumer in consumers {
        let Registration { bus, flaw, .. } = *consumer.registration;
        if let Some(flaw) = flaw() {
            problems.push(Problem::new(
                format!("`{}` cannot run: {flaw}", consumer.name),
                [consumer.location],
            ));
        }
        if let Some(bus) = boot.connected(bus) {
            let files = [consumer.location, bus.location];
            problems.extend(
                consumer
                    .mismatches(bus)
                    .into_iter()
                    .map(|text| Problem::new(text, files)),
            );
        }
    }
    problems
}

pub(super) fn duplicates<C>(consumers: &[Planned<C>]) -> Vec<Problem> {
    let (mut problems, mut triples) = (Vec::new(), BTreeMap::<_, Vec<Location>>::new());
    for consumer in consumers {
        let Registration {
            bus,
            channel,
            subscription,
            ..
        } = *consumer.registration;
        triples
            .entry((bus, channel, subscription))
            .or_default()
            .push(consumer.location);
    }
    for ((bus, channel, subscription), files) in
        triples.into_iter().filter(|(_, files)| files.len() > 1)
    {
        let message = format!(
            "{} consumers claim bus `{bus}`, channel {channel:?}, subscription {subscription:?}, and would split \
             its messages between them. Give each its own `subscription`.",
            files.len()
        );
        problems.push(Problem::new(message, files));
    }
    problems
}

impl<C> Planned<C> {
    pub(super) fn subscription(&self) -> Subscription {
        let it = self.registration;
        Subscription {
            channel: it.channel,
            pattern: it.pattern,
            name: it.subscription,
            max_in_flight: it.max_in_flight,
            exclusive: it.ordered || it.rate.is_some_and(|rate| !rate.per_replica),
            ordered: it.ordered,
            siblings: self.siblings,
        }
    }

    fn mismatches(&self, connected: &Connected) -> Vec<String> {
        let consumer = self.name;
        let bus = connected.name;
        let capabilities = connected.bus.capabilities();
        let features = &connected.bus.features;
        let Registration {
            retry,
            pattern,
            channel,
            ordered,
            breaker,
            ..
        } = *self.registration;
        let mut found = Vec::new();
        match capabilities.retries {
            Retries::None if retry.retries() => found.push(format!(
                "`{consumer}` asks for {}, but the bus `{bus}` never redelivers (retries: none). \
                 Remove `retry(..)`, or use a bus that retries.",
                retry.attempts.map_or("retries".to_owned(), |count| format!("{count} attempts"))
            )),
            Retries::Immediate if retry.backoff.is_some() => found.push(format!(
                "`{consumer}` asks for a backoff, but the bus `{bus}` would drop the delay (retries: immediate). \
                 Remove `{}`, or use a bus with delayed retries.",
                if retry.within.is_some() { "within" } else { "backoff(..)" }
            )),
            _ => {}
        }
        if breaker.is_some() && capabilities.retries == Retries::None {
            found.push(format!(
                "`{consumer}` has a breaker, but the bus `{bus}` keeps no message while it is open \
                 (retries: none). Remove `breaker`, or use a bus that retries."
            ));
        }
        if ordered && !(features.ordering && features.lock) {
            found.push(format!(
                "`{consumer}` is `ordered`, but the bus `{bus}` cannot keep order over replicas. \
                 Remove `ordered`, or use a bus that can."
            ));
        } else if self.subscription().exclusive && !features.lock {
            found.push(format!(
                "`{consumer}` has a rate over all replicas, but the bus `{bus}` cannot make them take \
                 turns. Write `rate(per_replica = \"..\")`, or use a bus that can."
            ));
        }
        if pattern && !capabilities.patterns {
            found.push(format!(
                "`{consumer}` subscribes to the pattern {channel:?}, but the bus `{bus}` has no patterns. \
                 Write a consumer for each channel, or use a bus with patterns."
            ));
        } else if let Err(error) = connected.bus.check(&self.subscription()) {
            found.push(format!(
                "`{consumer}` cannot subscribe on the bus `{bus}`: {error}"
            ));
        }
        found
    }
}
