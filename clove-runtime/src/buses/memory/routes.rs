//! Finds the queues that want a channel, without trying every pattern.

use std::collections::HashMap;

use smol_str::SmolStr;

use super::queue::Queue;
use crate::adapter::{Subscription, topic_matches};

/// Indices of queues. It is built at the first publish after the subscriptions change.
#[derive(Default)]
pub(super) struct Routes {
    /// Each queue, under the segments of its selector that come before any wildcard.
    by_prefix: Option<HashMap<&'static str, Vec<usize>>>,
    /// Publishers tend to repeat a channel.
    latest: Option<SmolStr>,
    route: Vec<usize>,
}

fn fixed_prefix(
    &Subscription {
        channel, pattern, ..
    }: &Subscription,
) -> &'static str {
    let fixed = channel
        .split('.')
        .take_while(|segment| !pattern || !matches!(*segment, "*" | "#" | ">"));
    &channel[..fixed
        .map(|segment| segment.len() + 1)
        .sum::<usize>()
        .saturating_sub(1)]
}

impl Routes {
    pub(super) fn of(&mut self, channel: &str, queues: &[Queue]) -> &[usize] {
        if self.latest.as_deref() == Some(channel) {
            return &self.route;
        }
        let by_prefix = self.by_prefix.get_or_insert_with(|| {
            let mut by_prefix = HashMap::<_, Vec<_>>::new();
            for (index, queue) in queues
                .iter()
                .enumerate()
                .filter(|(_, queue)| queue.members > 0)
            {
                by_prefix
                    .entry(fixed_prefix(&queue.subscription))
                    .or_default()
                    .push(index);
            }
            by_prefix
        });
        let ends = channel
            .match_indices('.')
            .map(|(dot, _)| dot)
            .chain([channel.len()])
            .filter(|&end| end > 0);
        let candidates = [0]
            .into_iter()
            .chain(ends)
            .filter_map(|end| by_prefix.get(&channel[..end]))
            .flatten();
        self.route.clear();
        self.route.extend(
            candidates.filter(|&&index| match queues[index].subscription {
                Subscription {
                    pattern: true,
                    channel: pattern,
                    ..
                } => topic_matches(pattern, channel),
                literal => literal.channel == channel,
            }),
        );
        self.latest = Some(channel.into());
        &self.route
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::noise;

    #[test]
    fn it_finds_what_trying_every_subscription_would() {
        let mut rng = fastrand::Rng::with_seed(22);
        let subscription = |n| Subscription {
            pattern: n % 3 > 0,
            ..Subscription::new(noise(&mut rng, "a...*#>", 1..6).leak(), "s")
        };
        let mut queues: Vec<_> = (0..300).map(subscription).map(Queue::new).collect();
        queues.iter_mut().for_each(|queue| queue.members = 1);
        let mut routes = Routes::default();
        for _ in 0..500 {
            let channel = noise(&mut rng, "aa..*", 1..6);
            let wants = |it: Subscription| {
                if it.pattern {
                    topic_matches(it.channel, &channel)
                } else {
                    it.channel == channel
                }
            };
            let mut found = routes.of(&channel, &queues).to_vec();
            found.sort_unstable();
            assert!(
                found
                    .into_iter()
                    .eq((0..300).filter(|&index| wants(queues[index].subscription))),
                "{channel}"
            );
        }
    }
}
