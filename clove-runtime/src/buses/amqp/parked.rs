//! Retries that came due while their queue did not exist. Once it may be back, they are routed again.

use lapin::options::BasicGetOptions;

use super::Shared;
use super::copier::{Copier, Copy};
use super::delay::{EXIT, PARKED};
use super::flow::{Flow, tracker};
use super::topology::{Lane, quorum_queue};
use crate::Result;

impl Shared {
    /// One pass over every subscription's. Those that still have no queue are parked again.
    pub(super) async fn unpark(&self) -> Result<()> {
        let (link, copier) = (&self.consuming, Copier::default());
        let flow = Flow::new(link.channel().await?, Lane::Retry, PARKED, &tracker());
        for _ in 0..link.ask(quorum_queue(&flow.channel, PARKED, None)).await? {
            let getting = flow.channel.basic_get(PARKED.into(), BasicGetOptions::default());
            let Some(parked) = link.ask(getting).await?.map(|got| got.delivery) else { break };
            let tag = flow.receipt(parked.delivery_tag, parked.properties.clone()).tag;
            let copy = Copy {
                exchange: EXIT.to_owned(),
                key: parked.routing_key.to_string(),
                body: parked.data.into(),
                properties: parked.properties,
            };
            copier.write(&self.publishing, copy).await?;
            link.ask(flow.settle(vec![tag], false)).await?;
        }
        Ok(())
    }
}
