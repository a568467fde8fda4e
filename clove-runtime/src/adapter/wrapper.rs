//! Finds the bus inside a wrapper that forwards only the required methods.
//!
//! Such a wrapper would otherwise drop the codec, the limit and the dead letters without a word. The
//! one call that is sure to reach the inner bus and to change nothing is `capabilities`, whose result
//! has no room for more. So the inner bus answers on the side, through a thread-local.

use std::any::TypeId;
use std::cell::Cell;

use super::boxed::BoxBus;
use super::bus::Bus;

struct Search {
    wrapper: TypeId,
    found: Vec<BoxBus>,
}

thread_local!(static SEARCH: Cell<Option<Search>> = const { Cell::new(None) });

/// Lets a wrapper round `bus` inherit its optional methods. Call it in [`Bus::capabilities`]. An
/// adapter that does not is inherited from only if it is [boxed](Bus::boxed) before it is wrapped.
pub fn reveal<B: Bus + Clone>(bus: &B) {
    if let Some(mut search) = SEARCH.take() {
        if search.wrapper != TypeId::of::<B>() {
            search.found.push(bus.clone().boxed());
        }
        SEARCH.set(Some(search));
    }
}

/// The bus that `wrapper` forwards to, if there is exactly one.
pub(super) fn wrapped_by<B: Bus>(wrapper: &B) -> Option<BoxBus> {
    let outer = SEARCH.replace(Some(Search {
        wrapper: TypeId::of::<B>(),
        found: Vec::new(),
    }));
    wrapper.capabilities();
    let [inner] = SEARCH.replace(outer)?.found.try_into().ok()?;
    Some(inner)
}
