//! Which flavour a worker runs, on which cards, and why: a pure function of the host's facts.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ortyard_shared::advert::Card;
use ortyard_shared::lane::Flavour;

use crate::host::Host;
use crate::host::cards::Gpus;
use crate::install::onnxruntime::{self, LIBRARY_VARIABLE};
use crate::platform::Platform;

struct Needs {
    flavour: Flavour,
    oldest_driver: u32,
    /// The compute capabilities that the pinned build has code for.
    capabilities: &'static [RangeInclusive<(u32, u32)>],
}

/// Newest first. The CUDA 13 build has no code for 10.x and 11.x, and none that a driver could
/// compile for a later card; the CUDA 12 build has.
const CUDA_FLAVOURS: [Needs; 2] = [
    Needs { flavour: Flavour::Cuda13, oldest_driver: 580, capabilities: &[(7, 5)..=(9, 0), (12, 0)..=(12, 9)] },
    Needs { flavour: Flavour::Cuda12, oldest_driver: 525, capabilities: &[(6, 0)..=(u32::MAX, 0)] },
];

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
    let candidates = CUDA_FLAVOURS.iter().filter(|needs| wish.flavour.is_none_or(|wished| wished == needs.flavour));
    let (mut best, mut rejected) = (None::<Choice>, Vec::new());
    for needs @ &Needs { flavour, .. } in candidates {
        let (usable, unusable) = split_by_capability(host, cards.as_deref().unwrap_or_default(), needs);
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
    let suits = |needs: &&Needs| {
        driver_problem(host, needs.oldest_driver).is_none() && split_by_capability(host, &cards, needs).1.is_none()
    };
    CUDA_FLAVOURS.iter().find(suits).map(|needs| needs.flavour)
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

/// The cards that the flavour runs on, and what is wrong with the rest. Of the user's own build, the trial run decides.
fn split_by_capability(host: &Host, cards: &[Card], needs: &Needs) -> (Vec<Card>, Option<String>) {
    let has_code = |card: &Card| {
        host.given_library.is_some() || needs.capabilities.iter().any(|range| range.contains(&card.compute_capability))
    };
    let (usable, rest): (Vec<Card>, Vec<Card>) = cards.iter().cloned().partition(has_code);
    let rest: Vec<String> = rest.iter().map(Card::to_string).collect();
    (
        usable,
        (!rest.is_empty())
            .then(|| format!("the build has no code for the compute capability of {}", rest.join(" and "))),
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
    &Needs { flavour, oldest_driver, .. }: &Needs,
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
    [driver_problem(host, oldest_driver), missing, wish.ruled_out.get(&flavour).cloned()]
        .into_iter()
        .flatten()
        .collect()
}
