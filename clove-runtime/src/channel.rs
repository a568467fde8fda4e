//! Channel names that know their payload's type.

use std::fmt;
use std::marker::PhantomData;

/// A channel that carries `T`. Publishing or consuming another type on it does not compile.
///
/// ```
/// # use clove_runtime::Channel;
/// # struct OrderCreated;
/// const ORDER_CREATED: Channel<OrderCreated> = Channel::new("orders.created");
/// ```
pub struct Channel<T: ?Sized> {
    name: &'static str,
    payload: PhantomData<fn(&T)>,
}

impl<T: ?Sized> Channel<T> {
    /// The channel called `name`.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            payload: PhantomData,
        }
    }

    /// The name on the broker.
    pub const fn name(&self) -> &'static str {
        self.name
    }
}

impl<T: ?Sized> Clone for Channel<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Channel<T> {}

impl<T: ?Sized> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.name).finish()
    }
}

/// Names a channel that may carry `T`: any string, or a [`Channel<T>`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a channel for `{T}`",
    label = "expected a string or a `Channel<{T}>`"
)]
pub trait ChannelFor<T: ?Sized> {
    /// The name on the broker.
    fn name(&self) -> &str;
}

impl<T: ?Sized> ChannelFor<T> for Channel<T> {
    fn name(&self) -> &str {
        self.name
    }
}

impl<T: ?Sized> ChannelFor<T> for str {
    fn name(&self) -> &str {
        self
    }
}

impl<T: ?Sized> ChannelFor<T> for String {
    fn name(&self) -> &str {
        self
    }
}

impl<T: ?Sized, C: ChannelFor<T> + ?Sized> ChannelFor<T> for &C {
    fn name(&self) -> &str {
        C::name(self)
    }
}

/// Compiles only when a handler's payload is the one that its channel carries.
pub fn consumed_as<T>(_channel: impl ChannelFor<T>, payload: T) -> T {
    payload
}

/// The name of a consumer's typed channel. Evaluated at compile time.
pub const fn bare_channel<T>(channel: Channel<T>) -> &'static str {
    let mut rest = channel.name.as_bytes();
    assert!(!rest.is_empty(), "a channel's name cannot be empty");
    while let [first, tail @ ..] = rest {
        assert!(
            !matches!(first, b'*' | b'#' | b'>'),
            "a typed channel cannot contain `*`, `#` or `>`: write `pattern(\"..\")` or `literal(\"..\")`"
        );
        rest = tail;
    }
    channel.name
}
