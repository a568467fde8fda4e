//! Macros through which generated code follows this crate's features, which it cannot see.

macro_rules! switch {
    ($dollar:tt $name:ident $feature:literal) => {
        /// Expands to its first block if the feature is on, and otherwise to its second.
        #[cfg(feature = $feature)]
        #[doc(hidden)]
        #[macro_export]
        macro_rules! $name {
                            ({ $dollar($on:tt)* } else { $dollar($off:tt)* }) => { $dollar($on)* };
                        }

        /// Expands to its first block if the feature is on, and otherwise to its second.
        #[cfg(not(feature = $feature))]
        #[doc(hidden)]
        #[macro_export]
        macro_rules! $name {
                            ({ $dollar($on:tt)* } else { $dollar($off:tt)* }) => { $dollar($off)* };
                        }
    };
}

switch!($ __if_validate "validate");
switch!($ __if_asyncapi "asyncapi");
switch!($ __if_axum "axum");

pub use {__if_asyncapi as if_asyncapi, __if_axum as if_axum, __if_validate as if_validate};
