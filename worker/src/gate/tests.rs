use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const FOR_EVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq)]
struct Model {
    number: usize,
    most: usize,
    yields: bool,
    width: Rc<Cell<usize>>,
}

impl Tenant for Model {
    fn most_slots(&self) -> usize {
        self.most
    }

    fn yields(&self) -> bool {
        self.yields
    }
}

impl Resizable for Model {
    fn set_width(&self, slots: usize) {
        self.width.set(slots);
    }
}

fn model(number: usize, most: usize, yields: bool) -> Model {
    Model { number, most, yields, width: Rc::default() }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

type Entering = Pin<Box<dyn Future<Output = Result<Pass<Model>, Refused>>>>;

/// Is polled only when woken, so that a lost wake-up leaves it waiting.
struct Visitor {
    model: Model,
    step: Step,
    rank: u8,
    entering: Entering,
    woken: Arc<Woken>,
    pass: Option<Pass<Model>>,
}

impl Visitor {
    fn new(gate: &Arc<Gate<Model>>, model: &Model, step: Step, rank: u8) -> Self {
        let (gate, own) = (gate.clone(), model.clone());
        let entering = Box::pin(async move { gate.enter(&own, step, rank, FOR_EVER).await });
        Self { model: model.clone(), step, rank, entering, woken: Arc::new(Woken(true.into())), pass: None }
    }

    /// True if it has just been admitted.
    fn advance(&mut self) -> bool {
        if self.pass.is_none()
            && self.woken.0.swap(false, Relaxed)
            && let Poll::Ready(pass) =
                self.entering.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
        {
            self.pass = Some(pass.unwrap());
            return true;
        }
        false
    }
}

/// `visitors` are in order of arrival.
fn advance_and_check(gate: &Gate<Model>, visitors: &mut [Visitor], models: &[Model], total: usize) {
    let admitted: Vec<bool> = visitors.iter_mut().map(Visitor::advance).collect();
    let is_fenced = |index: usize| {
        let visitor = &visitors[index];
        let is_barrier_between = |older: &Visitor| older.step != Step::Run || visitor.step != Step::Run;
        visitors[..index].iter().any(|older| older.model == visitor.model && is_barrier_between(older))
    };
    let runs_inside = |model: &Model| {
        visitors
            .iter()
            .filter(|visitor| visitor.model == *model && visitor.step != Step::Manage && visitor.pass.is_some())
            .count()
    };
    let present = || models.iter().filter(|model| visitors.iter().any(|visitor| visitor.model == **model));
    let slots = gate.slots();

    assert!(present().map(|model| model.width.get()).sum::<usize>() <= total, "a slot is held twice");
    for model in present() {
        assert!(model.width.get() <= model.most);
        assert!(model.yields || runs_inside(model) <= model.width.get(), "an occupied slot was taken");
    }
    for (index, visitor) in visitors.iter().enumerate() {
        assert!(visitor.pass.is_none() || !is_fenced(index), "a barrier was passed");
        if visitor.pass.is_some() || is_fenced(index) {
            continue;
        }
        assert_ne!(visitor.step, Step::Manage, "a management step sleeps through its turn");
        if runs_inside(&visitor.model) < visitor.model.most {
            assert_eq!(slots.free, 0, "a run sleeps beside a free slot");
            // Riders take no slot, so only a model that does not yield shows who was given one.
            let overtook = |(later, other): (usize, &Visitor)| {
                admitted[later]
                    && other.step != Step::Manage
                    && !other.model.yields
                    && (other.rank, later) > (visitor.rank, index)
            };
            assert!(!visitors.iter().enumerate().any(overtook), "a slot was given out of order");
        }
    }
    let count = |wanted: fn(&Visitor) -> bool| visitors.iter().filter(|visitor| wanted(visitor)).count();
    assert_eq!(slots.waiting_management, count(|visitor| visitor.step == Step::Manage && visitor.pass.is_none()));
    assert_eq!(slots.active + slots.waiting_runs, count(|visitor| visitor.step != Step::Manage));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(10), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn order_and_barriers_hold_and_no_slot_or_wake_up_is_lost(
        total in 1..5usize,
        terms in prop::collection::vec((1..5usize, any::<bool>()), 1..4),
        moves in prop::collection::vec((0..12u8, 0..100usize, 0..3u8), 1..80),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let _timers = runtime.enter();
        let models: Vec<Model> = terms.iter().enumerate().map(|(number, &(most, yields))| model(number, most, yields)).collect();
        let (gate, mut visitors) = (Gate::new(total), Vec::<Visitor>::new());
        for (kind, pick, rank) in moves {
            let step = match kind {
                0 => Some(Step::Manage),
                1 => Some(Step::RunAlone),
                2..=6 => Some(Step::Run),
                _ => None,
            };
            match step {
                Some(step) => visitors.push(Visitor::new(&gate, &models[pick % models.len()], step, rank)),
                // Anyone may go: one that has finished, or one that is still waiting.
                None if !visitors.is_empty() => drop(visitors.remove(pick % visitors.len())),
                None => {}
            }
            advance_and_check(&gate, &mut visitors, &models, total);
        }
        while !visitors.is_empty() {
            let inside = visitors.iter().position(|visitor| visitor.pass.is_some());
            visitors.remove(inside.expect("all are waiting for each other"));
            advance_and_check(&gate, &mut visitors, &models, total);
        }
        prop_assert_eq!(gate.slots().free, total);
    }
}

#[tokio::test]
async fn a_waiter_that_expires_frees_its_place_for_the_next() {
    let (gate, model) = (Gate::new(2), model(0, 2, false));
    let _older = gate.enter(&model, Step::Run, 0, FOR_EVER).await.unwrap();
    let (unload, newer) = tokio::join!(biased; gate.enter(&model, Step::Manage, 0, Duration::from_millis(1)), gate.enter(&model, Step::Run, 0, FOR_EVER));
    assert_eq!((unload.err(), newer.is_ok()), (Some(Refused::Expired), true));
}

#[tokio::test]
async fn newcomers_are_refused_at_once_behind_steps_that_have_overrun() {
    let (gate, [first, second]) = (Gate::new(2), [0, 1].map(|number| model(number, 2, false)));
    let at_once = |model: &Model| gate.enter(model, Step::Run, 0, FOR_EVER).now_or_never();
    let slots = [at_once(&first).unwrap().unwrap(), at_once(&first).unwrap().unwrap()];
    slots[0].due_in(Duration::ZERO);
    assert!(at_once(&second).is_none());
    slots[1].due_in(Duration::ZERO);
    assert_eq!(at_once(&second).unwrap().err(), Some(Refused::Stuck));
    drop(slots);
    let load = gate.enter(&first, Step::Manage, 0, FOR_EVER).await.unwrap();
    load.due_in(Duration::ZERO);
    assert_eq!(at_once(&first).unwrap().err(), Some(Refused::Stuck));
    assert!(at_once(&second).unwrap().is_ok());
}

#[tokio::test]
async fn a_better_job_takes_a_slot_from_a_model_that_yields_and_gives_it_back() {
    let (gate, backlog, urgent) = (Gate::new(1), model(0, 1, true), model(1, 1, false));
    let _low = gate.enter(&backlog, Step::Run, 5, FOR_EVER).await.unwrap();
    assert!(gate.enter(&urgent, Step::Run, 5, FOR_EVER).now_or_never().is_none());
    let high = gate.enter(&urgent, Step::Run, 1, FOR_EVER).now_or_never().unwrap();
    assert_eq!((backlog.width.get(), urgent.width.get()), (0, 1));
    drop(high);
    assert_eq!(backlog.width.get(), 1);
}
