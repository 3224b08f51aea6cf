//! Which flavour a worker runs, on which cards, and why: a pure function of the host's facts.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ortyard_shared::advert::Card;
use ortyard_shared::lane::Flavour;

use crate::host::Host;
use crate::host::cards::Gpus;
use crate::install::onnxruntime::{self, LIBRARY_VARIABLE};
use crate::platform::Platform;

/// Newest first: the flavour, and the oldest driver and compute capability that its CUDA supports.
const CUDA_FLAVOURS: [(Flavour, u32, (u32, u32)); 2] = [(Flavour::Cuda13, 580, (7, 5)), (Flavour::Cuda12, 525, (5, 0))];

#[derive(Clone, Debug, Default)]
pub struct Wish {
    pub flavour: Option<Flavour>,
    /// Positions among the visible cards. Empty is all of them.
    pub gpus: Vec<u32>,
    /// Flavours that looked fit and then failed, each with why.
    pub ruled_out: BTreeMap<Flavour, String>,
}

#[derive(Clone, Debug)]
pub struct Choice {
    pub flavour: Flavour,
    /// Empty for the CPU flavour, and never for another.
    pub cards: Vec<Card>,
    pub reason: String,
    /// Why a GPU that is present goes unused.
    pub gpu_problem: Option<String>,
}

/// The error is why what was asked for cannot work. It is never answered with the CPU.
pub fn choose(host: &Host, wish: &Wish) -> Result<Choice, String> {
    let cpu = |reason: &str, gpu_problem: Option<String>| {
        if host.given_library.is_none() {
            host.platform
                .parse::<Platform>()
                .map_err(|error| format!("{error}; {LIBRARY_VARIABLE} may name your own"))?;
        }
        let choice = Choice { flavour: Flavour::Cpu, cards: Vec::new(), reason: reason.to_owned(), gpu_problem };
        wish.ruled_out.get(&Flavour::Cpu).cloned().map_or(Ok(choice), Err)
    };
    if wish.flavour == Some(Flavour::Cpu) {
        return if wish.gpus.is_empty() {
            cpu("it was asked for", None)
        } else {
            Err("--gpu cannot go with the flavour cpu".to_owned())
        };
    }
    let (insists, cards) = (wish.flavour.is_some() || !wish.gpus.is_empty(), requested_cards(host, &wish.gpus));
    match (&host.gpus, &cards) {
        (Gpus::None, _) if !insists => return cpu("there is no NVIDIA GPU", None),
        (Gpus::Found { .. }, Err(hidden)) if !insists && hides_all_on_purpose(host) => return cpu(hidden, None),
        (_, Err(problem)) if !insists => return cpu("no GPU can be used", Some(problem.clone())),
        _ => {}
    }
    let candidates = CUDA_FLAVOURS.iter().filter(|(flavour, ..)| wish.flavour.is_none_or(|wished| wished == *flavour));
    let (mut best, mut rejected) = (None::<Choice>, Vec::new());
    for needs @ &(flavour, ..) in candidates {
        let (usable, unusable) = split_by_capability(cards.as_deref().unwrap_or_default(), needs.2);
        let mut problems = Vec::from_iter(cards.as_ref().err().cloned());
        problems.extend(unusable.clone().filter(|_| usable.is_empty() || !wish.gpus.is_empty()));
        problems.extend(host_problems(host, wish, needs, !problems.is_empty()));
        if !problems.is_empty() {
            rejected.push(format!("{flavour}: {}", problems.join("; ")));
        } else if best.as_ref().is_none_or(|best| usable.len() > best.cards.len()) {
            let reason = match (wish.flavour, rejected.first(), &best) {
                (Some(_), ..) => "it was asked for".to_owned(),
                (None, Some(newer), _) => format!("it is the newest that works here ({newer})"),
                (None, None, Some(_)) => "it supports more of the cards than a newer flavour".to_owned(),
                (None, None, None) => {
                    "it is the newest, and the driver, the cards and the CUDA libraries support it".to_owned()
                }
            };
            best = Some(Choice { flavour, cards: usable, reason, gpu_problem: unusable });
        }
    }
    match best {
        Some(choice) => Ok(choice),
        None if insists => Err(format!("the GPU that was asked for cannot be used. {}", rejected.join(". "))),
        None => cpu("no GPU can be used", Some(rejected.join(". "))),
    }
}

/// The newest CUDA flavour that the driver and all the visible cards support, whatever libraries are there.
pub fn newest_for_hardware(host: &Host) -> Option<Flavour> {
    let cards = requested_cards(host, &[]).ok()?;
    let suits = |&(flavour, driver, capability): &(Flavour, u32, (u32, u32))| {
        (driver_problem(host, driver).is_none() && split_by_capability(&cards, capability).1.is_none())
            .then_some(flavour)
    };
    CUDA_FLAVOURS.iter().find_map(suits)
}

fn hides_all_on_purpose(host: &Host) -> bool {
    host.visible_devices.as_deref().is_some_and(|list| matches!(list.trim(), "" | "-1" | "none"))
}

/// The cards that `CUDA_VISIBLE_DEVICES` shows, narrowed to `positions`. Numbers in that
/// variable are read as `nvidia-smi` prints them.
pub fn requested_cards(host: &Host, positions: &[u32]) -> Result<Vec<Card>, String> {
    let all = match &host.gpus {
        Gpus::None => return Err("there is no NVIDIA GPU or driver".to_owned()),
        Gpus::Unreachable(why) => return Err(why.clone()),
        Gpus::Found { cards, .. } => cards,
    };
    let named = |entry: &str| {
        all.iter().find(|card| {
            entry.parse() == Ok(card.index) || (entry.len() > "GPU-".len() && card.uuid.starts_with(entry))
        })
    };
    // As in CUDA, the list ends at the first entry that names no card.
    let visible: Vec<&Card> = match &host.visible_devices {
        Some(list) => list.split(',').map_while(|entry| named(entry.trim())).collect(),
        None => all.iter().collect(),
    };
    if visible.is_empty() {
        return Err(format!(
            "CUDA_VISIBLE_DEVICES is `{}`, which names no whole card",
            host.visible_devices.as_deref().unwrap_or_default()
        ));
    }
    let at = |&position: &u32| {
        visible
            .get(position as usize)
            .copied()
            .ok_or(format!("there is no GPU {position}: {} visible, counted from 0", visible.len()))
    };
    let picked =
        if positions.is_empty() { visible.clone() } else { positions.iter().map(at).collect::<Result<_, _>>()? };
    Ok(all.iter().filter(|card| picked.iter().any(|picked| picked.index == card.index)).cloned().collect())
}

/// The cards that are new enough, and what is wrong with the rest.
fn split_by_capability(cards: &[Card], (major, minor): (u32, u32)) -> (Vec<Card>, Option<String>) {
    let (usable, old): (Vec<Card>, Vec<Card>) =
        cards.iter().cloned().partition(|card| card.compute_capability >= (major, minor));
    let old: Vec<String> = old.iter().map(Card::to_string).collect();
    (
        usable,
        (!old.is_empty())
            .then(|| format!("compute capability {major}.{minor} is needed, which rules out {}", old.join(" and "))),
    )
}

fn driver_problem(host: &Host, oldest: u32) -> Option<String> {
    let Gpus::Found { driver, .. } = &host.gpus else { return None };
    let major: u32 = driver.split('.').next()?.parse().ok()?;
    (major < oldest).then(|| format!("driver {oldest} or later is needed, and this is {driver}"))
}

fn host_problems(
    host: &Host,
    wish: &Wish,
    &(flavour, driver, _): &(Flavour, u32, (u32, u32)),
    failing_anyway: bool,
) -> Vec<String> {
    let own_build = host.given_library.is_some();
    if own_build && wish.flavour.is_none() {
        return vec![format!("{LIBRARY_VARIABLE} is taken for a CPU build unless --flavour {flavour} is given")];
    }
    if !own_build && let Err(error) = host.platform.parse().and_then(|platform| onnxruntime::builds(platform, flavour))
    {
        return vec![error.to_string()];
    }
    let missing: Vec<&str> = host.cuda_libraries[&flavour]
        .iter()
        .filter(|library| library.found.is_none())
        .map(|library| library.file)
        .collect();
    let fix = format!("`ortyard runtime install --flavour {flavour} --with-cuda` brings all but the driver's");
    // A build of the user's own may need other libraries; the trial run decides.
    let missing = (!missing.is_empty() && (!own_build || failing_anyway))
        .then(|| format!("{} not found ({fix})", missing.join(", ")));
    [driver_problem(host, driver), missing, wish.ruled_out.get(&flavour).cloned()].into_iter().flatten().collect()
}
