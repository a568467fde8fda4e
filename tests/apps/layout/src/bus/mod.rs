mod events;
mod rabbit {
    mod orders;
}

mod r#async {
    use clove_runtime::prelude::*;

    #[cfg(any())]
    #[bus]
    fn connect() -> impl Bus {
        unreachable!()
    }

    #[cfg(not(any()))]
    #[bus]
    fn connect() -> impl Bus {
        MemoryBus::new()
    }
}
