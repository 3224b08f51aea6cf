use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;

use futures_util::future::join_all;
use ortyard_shared::client::Client;
use ortyard_shared::connection::ConnectSettings;
use tempfile::TempDir;

use super::network::Network;
use crate::harness::*;

/// The hosts, by what runs on them.
pub const NATS: Range<usize> = 0..3;
pub const COORDINATORS: Range<usize> = 3..5;
pub const WORKERS: Range<usize> = 5..8;

pub struct Cluster {
    pub network: Network,
    pub client: Client,
    layout: Layout,
    processes: RefCell<Vec<Daemon>>,
}

struct Layout {
    nats_server: PathBuf,
    folder: TempDir,
    /// For clients and for the other nodes.
    addresses: Vec<[String; 2]>,
}

impl Layout {
    fn url(&self) -> String {
        self.addresses.iter().map(|[clients, _]| format!("nats://{clients}")).collect::<Vec<_>>().join(",")
    }

    /// `None` if it gave up because NATS had no leader, as a service manager would see it do.
    async fn try_start(&self, network: &Network, host: usize) -> Option<Daemon> {
        if NATS.contains(&host) {
            let ([clients, peers], store) = (&self.addresses[host], self.folder.path().join(format!("nats{host}")));
            let routes: Vec<String> = self.addresses.iter().map(|[_, peers]| format!("nats://{peers}")).collect();
            let config = format!(
                "server_name: n{host}\nlisten: {clients}\njetstream {{ store_dir: {store:?}, sync_interval: always }}\n\
                 cluster {{ name: chaos, listen: {peers}, routes: {routes:?} }}\n"
            );
            let config = write(self.folder.path(), &format!("nats{host}.conf"), config);
            let server = Daemon::spawn(network.command(host, &self.nats_server).arg("--config").arg(config));
            server.logged("Server is ready", 0).await;
            return Some(server);
        }
        let role =
            if WORKERS.contains(&host) { ["worker", "--slots", "2"] } else { ["coordinator", "--replicas", "3"] };
        Daemon::try_start(network.command(host, process::BINARY).args(role).env("NATS_URL", self.url())).await
    }

    async fn start(&self, network: &Network, host: usize) -> Daemon {
        soon(async {
            loop {
                if let Some(process) = self.try_start(network, host).await {
                    return process;
                }
            }
        })
        .await
    }
}

impl Cluster {
    pub async fn start(with_partitions: bool) -> Self {
        let install = tokio::task::spawn_blocking(|| (process::nats_server(), process::onnxruntime()));
        let (network, (nats_server, _)) = (Network::new(WORKERS.end, with_partitions).await, install.await.unwrap());
        let mut ports = process::lasting_ports();
        let addresses =
            NATS.map(|host| [(); 2].map(|()| format!("{}:{}", network.address(host), ports.next().unwrap())));
        let layout = Layout { nats_server, folder: tempfile::tempdir().unwrap(), addresses: addresses.collect() };
        let mut processes = join_all(NATS.map(|host| layout.start(&network, host))).await;
        for host in COORDINATORS.chain(WORKERS) {
            processes.push(layout.start(&network, host).await);
        }
        let client = Client::connect(&ConnectSettings::new(layout.url())).await.unwrap();
        Self { network, client, layout, processes: processes.into() }
    }

    pub fn pid(&self, host: usize) -> u32 {
        self.processes.borrow()[host].pid
    }

    pub async fn start_again(&self, host: usize) {
        let process = self.layout.start(&self.network, host).await;
        self.processes.borrow_mut()[host] = process;
    }

    pub fn write(&self, name: &str, bytes: Vec<u8>) -> PathBuf {
        write(self.layout.folder.path(), name, bytes)
    }

    pub async fn cli(&self, arguments: &[&str]) -> Ran {
        Ran::of(ortyard().args(arguments).env("NATS_URL", self.layout.url())).await
    }
}
