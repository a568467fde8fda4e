//! Pauses and resumes consumers, on every replica.

use super::selection::selects;
use super::{App, Member};
use crate::Result;
use crate::telemetry::Labels;

impl<C> App<C> {
    /// Stops the consumer with this display name, or those in this folder, from taking messages.
    /// Handlers that are running finish.
    ///
    /// The broker keeps the pause, so it reaches every replica within a few seconds, and lasts through
    /// restarts until [`resume`](Self::resume).
    pub async fn pause(&self, name: &str) -> Result<()> {
        self.set_paused(name, true).await
    }

    /// Ends a [`pause`](Self::pause).
    pub async fn resume(&self, name: &str) -> Result<()> {
        self.set_paused(name, false).await
    }

    async fn set_paused(&self, name: &str, is_paused: bool) -> Result<()> {
        // Every one is checked first, so that a folder is not left half paused by a mistake.
        let mut chosen = Vec::new();
        for (
            index,
            Member {
                consumer,
                bus,
                files,
            },
        ) in self.shared.members.iter().enumerate()
        {
            let Labels {
                name: consumer,
                bus: bus_name,
                subscription,
                ..
            } = &consumer.labels;
            if selects(name, consumer) {
                let admin = bus.features.admin.as_ref().filter(|_| bus.features.pause);
                let admin = admin.ok_or_else(|| {
                    let [file, bus_file] = files;
                    format!(
                        "`{consumer}` ({file}) cannot be paused, because the bus `{bus_name}` \
                         ({bus_file}) has nowhere to keep a pause: stop it with `--except`"
                    )
                })?;
                chosen.push((index, admin, subscription));
            }
        }
        if chosen.is_empty() {
            return Err(self.shared.no_such_consumer(name).into());
        }
        for (index, admin, subscription) in chosen {
            admin.set_paused(subscription, is_paused).await?;
            if let Some(group) = self.shared.running() {
                group.set_paused(index, is_paused);
            }
        }
        Ok(())
    }
}
