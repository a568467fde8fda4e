use std::collections::VecDeque;
use std::sync::Mutex;

use clove_runtime::prelude::*;

/// The hundred customers seen most recently, on any replica.
#[derive(Default)]
pub struct Online(Mutex<VecDeque<String>>);

#[service]
fn online() -> Online {
    Online::default()
}

impl Online {
    pub fn add(&self, customer: String) {
        let mut customers = self.0.lock().unwrap();
        customers.retain(|known| *known != customer);
        customers.push_front(customer);
        customers.truncate(100);
    }

    pub fn list(&self) -> Vec<String> {
        self.0.lock().unwrap().iter().cloned().collect()
    }
}
