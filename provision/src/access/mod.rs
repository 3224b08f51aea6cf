//! Who may use a farm that listens beyond loopback: its secrets, and the server's settings for them.

mod certificates;
mod doorman;

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nkeys::KeyPair;
use ortyard_shared::Name;
use ortyard_shared::credentials::Credentials;
use ortyard_shared::manifest::{STORED_FORMAT, check_format};
use ortyard_shared::names::Names;
use ortyard_shared::roles::Role;
use serde::{Deserialize, Serialize};
use serde_json::json;

const FOLDER: &str = "access";
const OWN_FILE: &str = "own.creds";
const SECRETS_FILE: &str = "secrets.json";
/// A busy machine must not turn its own workers away.
const HANDSHAKE_SECONDS: u32 = 10;

/// Made once, so that nodes stay joined when `up` starts again.
#[derive(Serialize, Deserialize)]
struct Secrets {
    format: u32,
    ca: String,
    ca_key: String,
    client_password: String,
    worker_seed: String,
    admin_seed: String,
}

pub struct Access {
    folder: PathBuf,
    names: Names,
    secrets: Secrets,
    /// Signs for the clients that are let in.
    issuer: KeyPair,
    listen: IpAddr,
    /// As other machines reach this one.
    hosts: Vec<String>,
}

pub fn credentials_file(data: &Path, role: Role) -> PathBuf {
    data.join(FOLDER).join(format!("{role}.creds"))
}

/// An admin's, for this machine. They are there while the farm is up.
pub fn own_credentials_file(data: &Path) -> PathBuf {
    data.join(FOLDER).join(OWN_FILE)
}

/// For a farm that takes none any more. Its secrets stay, for the next time that it listens.
pub fn withdraw_credentials(data: &Path) {
    Role::ALL
        .map(|role| credentials_file(data, role))
        .into_iter()
        .chain([own_credentials_file(data)])
        .for_each(|file| _ = fs::remove_file(file));
}

/// Whole or not at all, and never readable by another user.
fn write_private(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let (staged, mut options) = (path.with_added_extension("new"), OpenOptions::new());
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let _ = fs::remove_file(&staged);
    let written = options
        .write(true)
        .create_new(true)
        .open(&staged)
        .and_then(|mut file| file.write_all(bytes).and(file.sync_all()));
    written.and_then(|()| fs::rename(staged, path)).with_context(|| format!("cannot write {}", path.display()))
}

impl Secrets {
    fn read_or_make(path: &Path) -> anyhow::Result<Self> {
        let damaged = || format!("cannot read {}; restore it, or remove it and join the nodes again", path.display());
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            json => {
                let secrets: Self = serde_json::from_slice(&json.with_context(damaged)?).ok().with_context(damaged)?;
                return Ok(check_format("the file of secrets", secrets.format).map(|()| secrets)?);
            }
        }
        let ((ca, ca_key), seed) = (certificates::authority()?, || KeyPair::new_user().seed());
        let secrets = Self {
            format: STORED_FORMAT,
            ca,
            ca_key,
            client_password: seed()?[2..].to_lowercase(),
            worker_seed: seed()?,
            admin_seed: seed()?,
        };
        write_private(path, &serde_json::to_vec_pretty(&secrets)?).map(|()| secrets)
    }
}

/// This machine's addresses of the same family as `like`.
fn own_addresses(like: IpAddr) -> anyhow::Result<Vec<String>> {
    let networks = sysinfo::Networks::new_with_refreshed_list().context("cannot list this machine's addresses")?;
    let is_usable = |address: &IpAddr| match address {
        IpAddr::V4(address) => !address.is_loopback() && !address.is_link_local(),
        IpAddr::V6(address) => like.is_ipv6() && !address.is_loopback() && !address.is_unicast_link_local(),
    };
    // Every machine with containers has the same addresses on their bridges.
    let outward = networks.iter().filter(|(name, _)| {
        !["docker", "virbr", "br-", "cni"].iter().any(|start| name.to_string_lossy().starts_with(start))
    });
    let mut addresses: Vec<IpAddr> =
        outward.flat_map(|(_, network)| network.ip_networks()).map(|network| network.addr).filter(is_usable).collect();
    addresses.sort();
    Ok(addresses.iter().map(IpAddr::to_string).collect())
}

impl Access {
    /// `hosts` are the names to put into credentials, where the machine's own addresses will not do.
    pub fn open(data: &Path, prefix: Name, listen: IpAddr, mut hosts: Vec<String>) -> anyhow::Result<Self> {
        let folder = data.join(FOLDER);
        crate::nats_process::private_folder(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let (own, name) = (own_addresses(listen)?, gethostname::gethostname().to_string_lossy().into_owned());
        if hosts.is_empty() {
            hosts = if listen.is_unspecified() { own.clone() } else { vec![listen.to_string()] };
            hosts.extend(hosts.is_empty().then(|| name.clone()));
        }
        let secrets = Secrets::read_or_make(&folder.join(SECRETS_FILE))?;
        // Made at each start, because a machine's addresses change.
        let local = [listen.to_string(), "localhost".into(), "127.0.0.1".into(), "::1".into()];
        let all = hosts.iter().cloned().chain(own).chain(local).chain(Some(name).filter(|name| name.is_ascii()));
        let (certificate, key) = certificates::for_server(&secrets.ca_key, all.collect())
            .context("cannot make a certificate for those hosts")?;
        for (name, text) in [("ca.pem", &secrets.ca), ("server.pem", &certificate), ("server-key.pem", &key)] {
            write_private(&folder.join(name), text.as_bytes())?;
        }
        Ok(Self { folder, names: Names::new(prefix), secrets, issuer: KeyPair::new_account(), listen, hosts })
    }

    /// They hold no secret: the server knows workers and admins by their public keys, and asks about the rest.
    pub fn server_settings(&self) -> anyhow::Result<String> {
        let public = |seed: &str| KeyPair::from_seed(seed).map(|pair| pair.public_key());
        let (worker, admin) = (public(&self.secrets.worker_seed)?, public(&self.secrets.admin_seed)?);
        let permissions = Role::Worker.permissions(&self.names, &Role::Worker.inbox_prefix(""));
        let file = |name: &str| std::path::absolute(self.folder.join(name));
        let tls = json!({"cert_file": file("server.pem")?, "key_file": file("server-key.pem")?, "timeout": HANDSHAKE_SECONDS});
        let authorization = json!({
            "timeout": HANDSHAKE_SECONDS,
            "users": [{"nkey": worker, "permissions": permissions}, {"nkey": admin}],
            "auth_callout": {"issuer": self.issuer.public_key(), "auth_users": [worker, admin]},
        });
        Ok(format!("tls: {tls:#}\nauthorization: {authorization:#}\n"))
    }

    pub fn credentials(&self, role: Role, port: u16) -> Credentials {
        let Secrets { ca, client_password, worker_seed, admin_seed, .. } = &self.secrets;
        let secret = match role {
            Role::Client => client_password,
            Role::Worker => worker_seed,
            Role::Admin => admin_seed,
        };
        let url = |host: &String| match host.parse() {
            Ok(address) => format!("tls://{}", SocketAddr::new(address, port)),
            Err(_) => format!("tls://{host}:{port}"),
        };
        let server = self.hosts.iter().map(url).collect::<Vec<_>>().join(",");
        Credentials {
            format: STORED_FORMAT,
            role,
            server,
            prefix: self.names.prefix().clone(),
            secret: secret.clone(),
            ca: ca.clone(),
        }
    }

    /// For this machine, which may not reach itself by the names that others do.
    pub fn own_credentials(&self, role: Role, port: u16) -> Credentials {
        let address = if self.listen.is_unspecified() { [127, 0, 0, 1].into() } else { self.listen };
        Credentials { server: format!("tls://{}", SocketAddr::new(address, port)), ..self.credentials(role, port) }
    }

    pub fn write_credentials(&self, data: &Path, port: u16) -> anyhow::Result<()> {
        let write = |role| {
            write_private(&credentials_file(data, role), &serde_json::to_vec_pretty(&self.credentials(role, port))?)
        };
        Role::ALL.into_iter().try_for_each(write)?;
        write_private(&own_credentials_file(data), &serde_json::to_vec(&self.own_credentials(Role::Admin, port))?)
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join(OWN_FILE));
    }
}
