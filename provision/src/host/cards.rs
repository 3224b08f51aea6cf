//! NVIDIA cards, through NVML, which comes with the driver.

use std::fs;
use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use ortyard_shared::advert::Card;

#[derive(Clone, Debug)]
pub enum Gpus {
    None,
    /// There is a card or a driver, and this is why it cannot be asked.
    Unreachable(String),
    Found {
        driver: String,
        cards: Vec<Card>,
    },
}

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

pub fn probe() -> Gpus {
    let list = |nvml: &Nvml| -> Result<Gpus, NvmlError> {
        let cards: Vec<Card> = (0..nvml.device_count()?).map(|index| card(nvml, index)).collect::<Result<_, _>>()?;
        Ok(if cards.is_empty() { Gpus::None } else { Gpus::Found { driver: nvml.sys_driver_version()?, cards } })
    };
    match &*NVML {
        Ok(nvml) => list(nvml)
            .unwrap_or_else(|error| Gpus::Unreachable(format!("the NVIDIA driver cannot list its cards: {error}"))),
        Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) if !card_on_the_bus() => Gpus::None,
        Err(NvmlError::LibloadingError(_)) => {
            Gpus::Unreachable("an NVIDIA card is present, but its driver is not installed here".to_owned())
        }
        Err(error) => Gpus::Unreachable(format!("the NVIDIA driver does not answer: {error}")),
    }
}

/// The card as it is now, or as it was if the driver has stopped answering.
pub fn refreshed(known: &Card) -> Card {
    NVML.as_ref().ok().and_then(|nvml| card(nvml, known.index).ok()).unwrap_or_else(|| known.clone())
}

fn card(nvml: &Nvml, index: u32) -> Result<Card, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let (memory, capability) = (device.memory_info()?, device.cuda_compute_capability()?);
    Ok(Card {
        index,
        name: device.name()?,
        uuid: device.uuid()?,
        compute_capability: (capability.major as u32, capability.minor as u32),
        memory_total: memory.total,
        memory_free: memory.free,
    })
}

/// Linux lists hardware whether or not it has a driver. Class 0x03 is display controllers.
fn card_on_the_bus() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let starts = |file: &str, start: &str| {
            fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(start))
        };
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}
