//! Where the processes of a cluster live: all on loopback, or each in a network namespace of its own.

use std::ffi::OsStr;

use tokio::process::Command;

use crate::harness::Ran;
use crate::harness::process::program;

pub struct Network {
    is_split: bool,
}

async fn ip(arguments: &str) -> String {
    Ran::of(program("ip").args(arguments.split(' '))).await.succeeded()
}

impl Network {
    pub async fn new(hosts: usize, is_split: bool) -> Self {
        if is_split {
            let links = ip("-brief address show up").await;
            assert!(links.is_empty(), "partitions need an empty network namespace; see docs/reliability.md");
            for line in ["link set lo up", "link add name hub up type bridge", "address add 10.0.0.254/24 dev hub"] {
                ip(line).await;
            }
            for host in 0..hosts {
                ip(&format!("netns add host{host}")).await;
                ip(&format!("link add name port{host} up master hub type veth peer name wire netns host{host}")).await;
                ip(&format!("-n host{host} address add 10.0.0.{}/24 dev wire", host + 1)).await;
                ip(&format!("-n host{host} link set wire up")).await;
                ip(&format!("-n host{host} link set lo up")).await;
            }
        }
        Self { is_split }
    }

    pub fn is_split(&self) -> bool {
        self.is_split
    }

    pub fn address(&self, host: usize) -> String {
        if self.is_split { format!("10.0.0.{}", host + 1) } else { "127.0.0.1".to_owned() }
    }

    pub fn command(&self, host: usize, path: impl AsRef<OsStr>) -> Command {
        if !self.is_split {
            return program(path);
        }
        let mut command = program("ip");
        command.args(["netns", "exec", &format!("host{host}")]).arg(path);
        command
    }

    /// A host that is cut off has its packets dropped in silence.
    pub async fn connect(&self, host: usize, connected: bool) {
        ip(&format!("link set port{host} {}", if connected { "master hub" } else { "nomaster" })).await;
    }
}
