//! An adapter for a very small broker: a tokio broadcast channel. It never retries, and says so.

use std::time::Duration;

use clove_runtime::adapter::{BoxSource, Delivery, Inbox, Outgoing, Source, Subscription};
use clove_runtime::{Bus, Capabilities, Headers, Message, PublishError, Result, Retries};
use tokio::sync::{Mutex, broadcast};

pub struct Broadcast(pub broadcast::Sender<Outgoing>);

impl Bus for Broadcast {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            retries: Retries::None,
            patterns: false,
        }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        // It fails only when nobody listens, which is no error.
        let _ = self.0.send(message);
        Ok(())
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        Ok(Listener(*subscription, Mutex::new(self.0.subscribe())).boxed())
    }
}

struct Listener(Subscription, Mutex<broadcast::Receiver<Outgoing>>);

impl Source for Listener {
    type Receipt = ();

    /// After an error, such as falling behind, Clove logs it, shows it in health and calls again.
    async fn read(&self, inbox: &Inbox<()>) -> Result<()> {
        let mut receiver = self.1.lock().await;
        inbox.connected();
        loop {
            inbox.room(0).await;
            let sent = receiver.recv().await?;
            if sent.channel() == self.0.channel {
                let message = Message::new(&self.0, sent.body().clone())
                    .with_id(sent.id())
                    .with_key(sent.key());
                inbox.push([Delivery {
                    message: message.with_headers(sent.headers().clone()),
                    receipt: (),
                }]);
            }
        }
    }

    async fn ack(&self, _: &[()]) -> Result<()> {
        Ok(())
    }

    async fn retry(&self, _: &Delivery<()>, _: Duration, _: &Headers) -> Result<()> {
        Ok(())
    }

    async fn reject(&self, _: &Delivery<()>, _reason: &str, _failures: u32) -> Result<()> {
        Ok(())
    }
}
