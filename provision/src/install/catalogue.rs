//! Reads the table of everything that can be downloaded.

use ortyard_shared::lane::Flavour;

use crate::platform::Platform;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Package {
    OnnxRuntime(Flavour),
    /// NVIDIA's libraries for a CUDA flavour.
    Nvidia(Flavour),
    NatsServer,
}

/// Where a file is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Pip,
    Release,
    /// Taken only from a folder or a mirror.
    Given,
}

#[derive(Clone, Copy, Debug)]
pub struct Artifact {
    pub package: Package,
    pub version: &'static str,
    pub origin: Origin,
    pub sha256: &'static str,
    pub file: &'static str,
}

impl Package {
    /// In the order of the table.
    pub fn artifacts(self, platform: Platform) -> Vec<Artifact> {
        let (name, platform) = (self.name(), platform.to_string());
        let artifact = |line: &'static str| {
            let [package, for_platform, version, origin, sha256, file] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let origin = match origin {
                "pip" => Origin::Pip,
                "release" => Origin::Release,
                _ => Origin::Given,
            };
            (package == name && [&*platform, "any"].contains(&for_platform)).then_some(Artifact {
                package: self,
                version,
                origin,
                sha256,
                file,
            })
        };
        include_str!("catalogue.txt").lines().filter_map(artifact).collect()
    }

    /// The pinned version, which is the same on every platform.
    pub fn version(self) -> &'static str {
        self.artifacts(crate::platform::PLATFORMS[0])[0].version
    }

    fn name(self) -> String {
        match self {
            Self::OnnxRuntime(flavour) => flavour.to_string(),
            Self::Nvidia(flavour) => format!("nvidia-{flavour}"),
            Self::NatsServer => "nats-server".to_owned(),
        }
    }
}

impl Artifact {
    pub fn release_url(&self) -> String {
        let repository =
            if self.package == Package::NatsServer { "nats-io/nats-server" } else { "microsoft/onnxruntime" };
        format!("https://github.com/{repository}/releases/download/v{}/{}", self.version, self.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::PLATFORMS;

    #[test]
    fn every_flavour_has_a_wheel_of_one_version_where_it_is_promised() {
        for platform in PLATFORMS {
            for flavour in Flavour::ALL {
                let promised = flavour == Flavour::Cpu || platform.to_string().ends_with("-x64");
                let (package, cuda) = (Package::OnnxRuntime(flavour), Package::Nvidia(flavour).artifacts(platform));
                let builds = package.artifacts(platform);
                assert_eq!(
                    builds.first().map(|build| build.origin),
                    promised.then_some(Origin::Pip),
                    "{platform} {flavour}"
                );
                assert!(builds.iter().all(|build| build.version == package.version()));
                assert_eq!(cuda.len(), if promised && flavour != Flavour::Cpu { 7 } else { 0 });
                for artifact in builds.iter().chain(&cuda).chain(&Package::NatsServer.artifacts(platform)) {
                    assert!(
                        artifact.sha256.parse::<ortyard_shared::Digest>().is_ok()
                            && artifact.file.contains(artifact.version)
                    );
                }
            }
        }
    }
}
