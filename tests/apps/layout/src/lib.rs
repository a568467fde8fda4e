//! Every way to declare a module, and every lifetime. Each value logs when it is made and destroyed.

clove_runtime::app!();

mod bus;
pub mod services {
    pub mod log;
    pub mod notifier;
    pub mod r#type;
    pub mod billing {
        pub mod invoices;
    }
}
pub mod di {
    pub mod cart;
    pub mod limits;
    pub mod tracer;
    pub mod unit_of_work;
}
mod consumers {
    mod billing;
    #[cfg(any())]
    mod disabled;
    mod r#match;
}
