//! Carries out an operator's orders.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::caller::{Caller, json};
use ortyard_shared::limits::{HEARTBEAT, MAX_MODEL_SLOTS};
use ortyard_shared::operator::{Inspection, Order};
use ortyard_shared::{Code, Failure, Name};

use crate::mode::Stage;
use crate::models::Model;
use crate::{State, adverts, drain};

const ORDERS_AT_ONCE: usize = 64;

pub async fn serve(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let orders = state.farm.nats.subscribe(state.farm.names.operator(&state.id)).await?;
    Ok(async move {
        let answer = async |order: async_nats::Message| {
            if order.reply.as_ref().is_some_and(|reply| !state.farm.names.is_safe_reply(reply)) {
                return tracing::warn!("dropped an order without a usable reply subject");
            }
            let caller = Caller::new(&state.farm.nats, order.reply);
            match carry_out(&state, &order.payload).await {
                Ok(inspection) => caller.answer(inspection).await,
                Err(failure) => caller.refuse(failure).await,
            }
        };
        orders.for_each_concurrent(ORDERS_AT_ONCE, answer).await;
    })
}

async fn carry_out(state: &State, order: &[u8]) -> Result<Bytes, Failure> {
    let order: Order = serde_json::from_slice(order)
        .map_err(|error| Failure::invalid(format!("the order cannot be read: {error}")))?;
    if !matches!(order, Order::Inspect) {
        tracing::info!(?order, "an operator's order");
    }
    let models = &state.models;
    match order {
        Order::Inspect => {}
        Order::Drain { now } => {
            drain::begin(state, Stage::Draining).await;
            if now {
                models.stop_all("drained").await;
                // The jobs are on their way back whether or not NATS takes them in time.
                let _ = tokio::time::timeout(HEARTBEAT, state.deliveries.wait()).await;
            }
        }
        Order::Resume if state.mode.resume() => models.end_rests(),
        Order::Resume => return Err(Failure::new(Code::Unavailable, "the worker is stopping; start it again")),
        Order::Load { model, slots } => {
            let draining = || Failure::new(Code::Unavailable, "the worker is draining; resume it first");
            let load = state.mode.unless_draining(load(state, &model, slots));
            if state.mode.is_draining() { None } else { load.await }.ok_or_else(draining)??;
        }
        Order::Unload { model: name } => {
            let version = models.version_of(&name).await;
            let is_meant = |model: &Arc<Model>| model.name == name || version.as_ref() == Ok(&model.digest);
            let meant: Vec<_> = models.all().into_iter().filter(is_meant).collect();
            if meant.is_empty() {
                version?;
            }
            for model in meant {
                models.unload(&model, "by an operator's order").await?;
            }
        }
    }
    Ok(json(&Inspection { advert: adverts::advertise(state).await, endings: models.endings() }))
}

async fn load(state: &State, name: &Name, slots: Option<usize>) -> Result<(), Failure> {
    let most = MAX_MODEL_SLOTS.min(state.slots);
    if slots.is_some_and(|slots| !(1..=most).contains(&slots)) {
        return Err(Failure::invalid(format!("a model on this worker can be given 1 to {most} slots")));
    }
    let model = state.models.model(name, &state.models.version_of(name).await?);
    match slots {
        Some(slots) => state.models.resize(&model, slots).await,
        None => state.models.ensure_loaded(&model).await,
    }
}
