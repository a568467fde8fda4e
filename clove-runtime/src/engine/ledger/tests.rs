//! Drives a ledger with random steps, beside a model that only records where each message is.

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Message;
use crate::engine::poison::Order;
use crate::engine::terms::{Release, Terms};
use crate::engine::unsettled::Ticket;
use crate::subscription::Subscription;

const SLOTS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Receive { count: u32, suspects: u32 },
    Start(usize),
    Finish { slot: usize, rejects: bool },
    AnswerAcks { refuses_first: bool },
    AnswerWrite { which: usize, refuses: bool },
    Revoke { multiples_of: u32 },
    BeginFetch,
    EndFetch,
    Apply(Event),
}

fn step() -> impl Strategy<Value = Step> {
    let events = [
        Event::WaitedTooLong,
        Event::QuarantineDue,
        Event::QuarantineEmpty,
    ];
    prop_oneof![
        8 => (0_u32..5, 0_u32..9).prop_map(|(count, n)| Step::Receive { count, suspects: n / 7 }),
        16 => (0..SLOTS).prop_map(Step::Start),
        16 => (0..SLOTS, any::<bool>()).prop_map(|(slot, rejects)| Step::Finish { slot, rejects }),
        8 => any::<bool>().prop_map(|refuses_first| Step::AnswerAcks { refuses_first }),
        12 => (0..9_usize, any::<bool>()).prop_map(|(which, refuses)| Step::AnswerWrite { which, refuses }),
        2 => (2_u32..5).prop_map(|multiples_of| Step::Revoke { multiples_of }),
        2 => Just(Step::BeginFetch),
        4 => Just(Step::EndFetch),
        8 => proptest::sample::select(events.to_vec()).prop_map(Step::Apply),
        1 => Just(Step::Apply(Event::Stop)),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Waiting,
    Suspect,
    Running,
    /// A handler has run on it.
    Judged,
    Moving,
}

struct Model {
    ledger: Ledger<u32>,
    places: BTreeMap<u32, Place>,
    last_received: u32,
    last_started: u32,
    running: [Option<Delivery<u32>>; SLOTS],
    sent: Vec<(Ticket, Arc<Write<u32>>)>,
    fetches: usize,
}

impl Model {
    fn new() -> Self {
        let terms = Terms::default().release(Release::Free).max_deliveries(10);
        Self {
            ledger: Ledger::new(Policy::new(&terms, Order::Any, SLOTS), Throttle::default()),
            places: BTreeMap::new(),
            last_received: 0,
            last_started: 0,
            running: [const { None }; SLOTS],
            sent: Vec::new(),
            fetches: 0,
        }
    }

    fn arrivals(&mut self, count: u32, place: Place) -> Vec<Delivery<u32>> {
        let arrive = |_| {
            self.last_received += 1;
            self.places.insert(self.last_received, place);
            let message = Message::new(&Subscription::new("c", "s"), "body");
            Delivery {
                message,
                receipt: self.last_received,
            }
        };
        (0..count).map(arrive).collect()
    }

    fn shift(&mut self, receipt: u32, from: Place, to: Place) {
        assert_eq!(
            self.places.insert(receipt, to),
            Some(from),
            "message {receipt}"
        );
    }

    fn take(&mut self, step: Step) {
        let now = Instant::now();
        match step {
            Step::Receive { count, suspects } => {
                let suspects = self.arrivals(suspects, Place::Suspect);
                self.ledger.waiting_mut().push_suspects(suspects);
                let deliveries = self.arrivals(count, Place::Waiting);
                self.ledger.receive(deliveries, now);
            }
            Step::Start(slot) if self.running[slot].is_none() => {
                let is_expected = self.ledger.startable() > 0;
                self.running[slot] = self.ledger.start(slot, now);
                assert_eq!(self.running[slot].is_some(), is_expected);
                if let Some(Delivery { receipt, .. }) = self.running[slot] {
                    assert!(receipt > self.last_started && self.ledger.gate().is_open());
                    self.last_started = receipt;
                    self.shift(receipt, Place::Waiting, Place::Running);
                }
            }
            Step::Finish { slot, rejects } => {
                let Some(delivery) = self.running[slot].take() else {
                    return;
                };
                self.shift(delivery.receipt, Place::Running, Place::Judged);
                let reject = Outcome::Reject {
                    reason: String::new(),
                    failures: 0,
                };
                self.ledger.finish(
                    slot,
                    delivery,
                    if rejects { reject } else { Outcome::Ack },
                    now,
                );
            }
            Step::AnswerAcks { refuses_first } => {
                let acks = self.ledger.unsettled().acks().to_vec();
                let (failed, acked) = acks.split_at(usize::from(refuses_first).min(acks.len()));
                self.ledger
                    .unsettled_mut()
                    .acks_answered(acks.len(), &[0][..failed.len()]);
                for receipt in acked {
                    assert_eq!(self.places.remove(receipt), Some(Place::Judged));
                }
            }
            Step::AnswerWrite { which, refuses } if !self.sent.is_empty() => {
                let which = which % self.sent.len();
                if refuses {
                    return self.ledger.unsettled_mut().mark_refused(self.sent[which].0);
                }
                let (ticket, write) = self.sent.remove(which);
                self.ledger.unsettled_mut().mark_accepted(ticket);
                let place = if write.is_move() {
                    Place::Moving
                } else {
                    Place::Judged
                };
                for receipt in write.receipts() {
                    assert_eq!(self.places.remove(receipt), Some(place));
                }
            }
            Step::Revoke { multiples_of } => {
                let is_lost = |receipt: &u32| receipt.is_multiple_of(multiples_of);
                self.ledger.waiting_mut().remove(is_lost);
                self.places.retain(|receipt, place| {
                    !(is_lost(receipt) && matches!(place, Place::Waiting | Place::Suspect))
                });
            }
            Step::BeginFetch if self.ledger.gate().is_open() => {
                self.fetches += 1;
                self.ledger.begin_fetch();
            }
            Step::EndFetch if self.fetches > 0 => {
                self.fetches -= 1;
                self.ledger.end_fetch();
            }
            Step::Apply(event) => self.ledger.apply(event),
            _ => {}
        }
    }

    fn take_and_check(&mut self, step: Step) {
        self.take(step);
        self.ledger.advance();
        for (ticket, write) in self.ledger.unsettled_mut().take_unsent() {
            if write.is_move() {
                assert_eq!(self.fetches, 0, "the broker would send them straight back");
                let is_release = matches!(*write, Write::Release(_));
                let from = if is_release {
                    Place::Waiting
                } else {
                    Place::Suspect
                };
                assert!(write.receipts().is_sorted());
                for receipt in write.receipts() {
                    self.shift(*receipt, from, Place::Moving);
                }
            }
            self.sent.push((ticket, write));
        }

        let mut held: Vec<_> = self.ledger.receipts().copied().collect();
        held.sort_unstable();
        assert_eq!(held, Vec::from_iter(self.places.keys().copied()));
        assert_eq!(self.ledger.is_empty(), held.is_empty());
        let is_moving = |place: &Place| matches!(place, Place::Moving | Place::Suspect);
        if self.places.values().any(is_moving) && !self.ledger.unsettled().has_refusals() {
            assert_eq!(self.ledger.room(0), 0, "newer messages would overtake them");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn each_message_is_in_one_place_and_a_stop_settles_all(
        steps in proptest::collection::vec(step(), 0..200),
    ) {
        let mut model = Model::new();
        for step in steps {
            model.take_and_check(step);
        }

        model.take_and_check(Step::Apply(Event::Stop));
        for round in 0..400 {
            model.take_and_check(Step::EndFetch);
            model.take_and_check(Step::Finish { slot: round % SLOTS, rejects: false });
            model.take_and_check(Step::AnswerAcks { refuses_first: false });
            model.take_and_check(Step::AnswerWrite { which: 0, refuses: false });
            if model.places.is_empty() && model.fetches == 0 {
                break;
            }
        }
        prop_assert_eq!(model.ledger.abandon(), (Vec::new(), 0));
        prop_assert!(model.ledger.is_settled() && !model.ledger.unsettled().has_refusals());
    }
}
