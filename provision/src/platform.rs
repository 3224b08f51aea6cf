//! The platforms that ONNX Runtime is built for.

use std::env::consts::{ARCH, OS};
use std::{fmt, str::FromStr};

use anyhow::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    Linux,
    Macos,
    Windows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform {
    name: &'static str,
    pub system: System,
    /// Its folder in a NuGet package.
    pub(crate) nuget: &'static str,
    /// `GOOS` and `GOARCH`.
    pub(crate) go: [&'static str; 2],
}

pub const PLATFORMS: [Platform; 5] = [
    Platform { name: "linux-x64", system: System::Linux, nuget: "linux-x64", go: ["linux", "amd64"] },
    Platform { name: "linux-arm64", system: System::Linux, nuget: "linux-arm64", go: ["linux", "arm64"] },
    Platform { name: "macos-arm64", system: System::Macos, nuget: "osx-arm64", go: ["darwin", "arm64"] },
    Platform { name: "windows-x64", system: System::Windows, nuget: "win-x64", go: ["windows", "amd64"] },
    Platform { name: "windows-arm64", system: System::Windows, nuget: "win-arm64", go: ["windows", "arm64"] },
];

impl Platform {
    /// This machine's name for itself, whether or not it is one of [`PLATFORMS`].
    pub fn current_name() -> String {
        format!("{OS}-{}", ARCH.replace("x86_64", "x64").replace("aarch64", "arm64"))
    }

    pub fn current() -> anyhow::Result<Self> {
        Self::current_name().parse()
    }
}

impl FromStr for Platform {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        PLATFORMS.into_iter().find(|known| known.name.eq_ignore_ascii_case(name.trim())).with_context(|| {
            format!(
                "there is no build of ONNX Runtime for `{name}`, only for {}",
                PLATFORMS.map(|known| known.name).join(", ")
            )
        })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
