//! One pass over a bus's dead letters, page by page.

use super::admin::Admin;
use crate::subscription::Subscription;
use crate::{DeadLetter, Result};

const FIRST_PAGE: usize = 8;
const MAX_PAGE: usize = 500;
const MAX_PAGE_BYTES: usize = 4 * 1024 * 1024;

/// What a pass does to the letters that it takes.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Keep,
    Redrive,
    Purge,
}

/// Shows `take` the subscriptions' dead letters until it has taken `limit`, and applies `action`
/// to those. Returns how many it took.
pub(crate) async fn pass(
    admin: &dyn Admin,
    subscriptions: &[Subscription],
    action: Action,
    limit: u64,
    mut take: impl FnMut(&Subscription, DeadLetter) -> bool,
) -> Result<u64> {
    let mut count = 0;
    for mut cursor in admin.dead_letters(subscriptions).await? {
        let mut page_size = FIRST_PAGE;
        while count < limit {
            let page = cursor.next_page(page_size).await?;
            let Some(largest) = page.iter().map(|(_, letter)| letter.body.len()).max() else {
                break;
            };
            // Pages grow only as far as the letters turn out to be small.
            page_size = (MAX_PAGE_BYTES / largest.max(1))
                .min(page_size * 4)
                .clamp(1, MAX_PAGE);
            let mut taken = Vec::new();
            for (position, (subscription, letter)) in page.into_iter().enumerate() {
                if count < limit && take(&subscription, letter) {
                    taken.push(position);
                    count += 1;
                }
            }
            match action {
                Action::Redrive if !taken.is_empty() => cursor.redrive(&taken).await?,
                Action::Purge if !taken.is_empty() => cursor.purge(&taken).await?,
                _ => {}
            }
        }
        cursor.close().await?;
    }
    Ok(count)
}
