//! The NATS server, and the coordinators and workers on it.

use std::time::Duration;

use futures_util::StreamExt;
use indicatif::HumanBytes;
use ortyard_provision::nats_process::SYNCED_SERVER_NAME;
use ortyard_shared::advert::Advert;
use ortyard_shared::client::Client;
use ortyard_shared::connection::{ConnectSettings, Connection, MIN_NATS_VERSION};
use ortyard_shared::limits::{MAX_RUN_QUEUE_BYTES, MIB};
use ortyard_shared::roles::Role;
use tokio::time::timeout;

use super::report::Check;
use crate::flags::Global;

/// Together, under a second. A coordinator takes 250 ms to find that it has no worker.
const CONNECT_WAIT: Duration = Duration::from_millis(450);
pub const ANSWER_WAIT: Duration = Duration::from_millis(400);
/// For the rest of the answers to a question that has several.
const STRAGGLER_WAIT: Duration = Duration::from_millis(40);

const AFTER_CONNECTING: [&str; 7] = [
    "nats.version",
    "nats.jetstream",
    "nats.max_payload",
    "nats.permissions",
    "nats.disk_sync",
    "farm.coordinators",
    "farm.workers",
];

pub async fn examine(global: &Global) -> (Vec<Check>, Option<Client>) {
    let settings = global.connect.settings();
    let roles = settings.as_ref().ok().and_then(ConnectSettings::role).map_or(Role::ALL.to_vec(), |role| vec![role]);
    let connected = timeout(CONNECT_WAIT, async { Connection::open_any_version(&settings?, "doctor").await }).await;
    let farm = match connected.unwrap_or_else(|_| Err(anyhow::anyhow!("NATS did not answer within {CONNECT_WAIT:?}"))) {
        Ok(farm) => farm,
        Err(error) => {
            let unreachable =
                Check::fail("nats.reachable", error, "start `ortyard up`, or correct --server and its credentials");
            return (
                [unreachable].into_iter().chain(Check::skip_all(&AFTER_CONNECTING, "NATS is not reachable")).collect(),
                None,
            );
        }
    };
    let (server, client) = (farm.nats.server_info(), Client::from(farm.clone()));
    let (jetstream, permissions, coordinators, workers) = tokio::join!(
        jetstream(&farm),
        permissions(&farm, &roles),
        count_coordinators(&farm),
        timeout(ANSWER_WAIT, client.workers())
    );
    let workers = workers.ok().and_then(Result::ok);
    let checks = vec![
        Check::pass("nats.reachable", format!("{}:{}", server.host, server.port)),
        match farm.check_version() {
            Ok(version) => Check::pass("nats.version", format!("nats-server {version}")),
            Err(error) => Check::fail("nats.version", error, format!("upgrade it to {MIN_NATS_VERSION} or later")),
        },
        jetstream,
        match (server.max_payload, format!("messages of up to {}", HumanBytes(server.max_payload as u64))) {
            (MIB.., summary) => Check::pass("nats.max_payload", summary),
            (_, summary) => {
                Check::warn("nats.max_payload", format!("only {summary}"), "set max_payload: 8MB on the server")
            }
        },
        permissions,
        match server.server_name == SYNCED_SERVER_NAME {
            true => Check::pass("nats.disk_sync", "`ortyard up` started this server, so it syncs every write"),
            false => Check::skip(
                "nats.disk_sync",
                "a client cannot see it; a receipt outlasts a power cut only with sync_interval: always",
            ),
        },
        // A user who may not ask for services can still be answered by a coordinator.
        match coordinators.max(workers.is_some().into()) {
            0 => Check::fail(
                "farm.coordinators",
                "no coordinator answers",
                "start `ortyard coordinator`, or correct --prefix",
            ),
            count => Check::pass("farm.coordinators", format!("{count} up")),
        },
        workers.map_or_else(
            || Check::skip("farm.workers", "no coordinator lists them"),
            |workers| judge_workers(&workers),
        ),
    ];
    (checks, Some(client))
}

async fn jetstream(farm: &Connection) -> Check {
    let id = "nats.jetstream";
    // In a domain, it may be on another server.
    let asked = farm.names.api_forms("INFO");
    if !farm.nats.server_info().jetstream && asked.len() == 1 {
        return Check::fail(id, "JetStream is off", "start the server with --jetstream and --store_dir");
    }
    match timeout(ANSWER_WAIT, farm.jetstream.query_account()).await {
        Ok(Ok(account)) => {
            match account.limits.max_memory.filter(|&limit| (0..MAX_RUN_QUEUE_BYTES as i64).contains(&limit)) {
                Some(limit) => Check::fail(
                    id,
                    format!("this account has {} of memory storage", HumanBytes(limit as u64)),
                    "allow it 512 MiB",
                ),
                None => Check::pass(id, format!("on, with {} stored", HumanBytes(account.storage))),
            }
        }
        Ok(Err(error)) => Check::fail(id, error.to_string(), "enable JetStream for this account"),
        Err(_) if asked.iter().any(|subject| farm.denied.borrow().contains(subject)) => {
            Check::skip(id, "this user may not ask")
        }
        Err(_) => Check::fail(
            id,
            "JetStream does not answer",
            "look at the server's log; a cluster needs a majority of its nodes",
        ),
    }
}

async fn permissions(farm: &Connection, roles: &[Role]) -> Check {
    let (nobody, mut tried) = (ortyard_shared::Name::unique("doctor"), Vec::new());
    for role in roles {
        tried.extend(role.probe(farm, &nobody).await.into_iter().map(|subject| (role, subject)));
    }
    // The server works in order, so by the end of this any refusal is on its way.
    let _ = timeout(ANSWER_WAIT - STRAGGLER_WAIT, farm.round_trip()).await;
    tokio::time::sleep(STRAGGLER_WAIT).await;
    let denied = farm.denied.borrow();
    let refused: Vec<_> = tried
        .iter()
        .filter(|(_, subject)| {
            denied.contains(subject) || denied.contains(&subject.replace(farm.names.jetstream_api(), "$JS.API"))
        })
        .collect();
    let details = refused
        .iter()
        .map(|(role, subject)| format!("the role {role} needs {}", subject.replace(nobody.as_str(), "*")));
    match refused.is_empty() {
        true => Check::pass(
            "nats.permissions",
            format!("nothing was refused of: {}", Vec::from_iter(roles.iter().map(Role::to_string)).join(", ")),
        ),
        false => Check::warn(
            "nats.permissions",
            "this user cannot take every role",
            "grant what `ortyard permissions ROLE` prints for the roles that it is for",
        )
        .details(details),
    }
}

async fn count_coordinators(farm: &Connection) -> usize {
    let count = async {
        let inbox = farm.nats.new_inbox();
        let mut answers = farm.nats.subscribe(inbox.clone()).await?;
        farm.nats.publish_with_reply(format!("$SRV.PING.{}", farm.names.prefix()), inbox, "".into()).await?;
        let mut count = 0;
        while let Ok(Some(answer)) =
            timeout(if count == 0 { ANSWER_WAIT } else { STRAGGLER_WAIT }, answers.next()).await
            && answer.status.is_none()
        {
            count += 1;
        }
        anyhow::Ok(count)
    };
    count.await.unwrap_or(0)
}

fn judge_workers(workers: &[Advert]) -> Check {
    let id = "farm.workers";
    let problems: Vec<String> =
        workers.iter().filter_map(|worker| Some(format!("{}: {}", worker.id, worker.gpu_problem.as_ref()?))).collect();
    if workers.is_empty() {
        Check::warn(id, "no worker is up", "start `ortyard worker`")
    } else if !problems.is_empty() {
        Check::warn(
            id,
            format!("{} of {} leave a GPU unused", problems.len(), workers.len()),
            "run `ortyard doctor` on their machines",
        )
        .details(problems)
    } else {
        let described = |worker: &Advert| {
            format!(
                "{}: {} on ONNX Runtime {}, {} slots",
                worker.id, worker.flavour, worker.runtime_version, worker.slots.total
            )
        };
        Check::pass(id, format!("{} up", workers.len())).details(workers.iter().map(described))
    }
}
