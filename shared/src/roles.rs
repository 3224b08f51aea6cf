//! What each kind of user may do on NATS.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::failure::quoted;
use crate::lane::{Way, keywords};
use crate::names::Names;
use crate::{Failure, Name};

keywords!(
    /// A coordinator is an admin.
    Role, "role", { Client = "client", Worker = "worker", Admin = "admin" }
);

/// In the form of nats-server's settings, and of its user tokens.
#[derive(Serialize)]
pub struct Permissions {
    pub publish: Allow,
    pub subscribe: Allow,
}

#[derive(Serialize)]
pub struct Allow {
    pub allow: Vec<String>,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Client, Self::Worker, Self::Admin];

    /// Whoever may subscribe under a prefix can read all the replies there, so each client has its own.
    pub fn inbox_prefix(self, user: &str) -> String {
        match self {
            Self::Client => format!("{}.{user}", self.inboxes()),
            _ => self.inboxes(),
        }
    }

    fn inboxes(self) -> String {
        format!("_INBOX_{self}")
    }

    pub fn permissions(self, names: &Names, inbox_prefix: &str) -> Permissions {
        let ours = |subjects: &[&str]| subjects.iter().map(|rest| names.request(rest)).collect::<Vec<_>>();
        let replies = |roles: &[Self]| roles.iter().map(|role| format!("{}.>", role.inboxes())).collect::<Vec<_>>();
        let plain = |subjects: &[&str]| subjects.iter().map(|subject| (*subject).to_owned()).collect::<Vec<_>>();
        let (publish, mut subscribe) = match self {
            // Nothing of JetStream: see `transfer`.
            Self::Client => {
                let requests = ["run.>", "submit.>", "job.>", "blob.*", "transfer.>", "workers", "models", "status"];
                let services = vec![
                    "$SRV.*".to_owned(),
                    format!("$SRV.*.{}", names.prefix()),
                    format!("$SRV.*.{}.*", names.prefix()),
                ];
                ([ours(&requests), ours(&["cache.stats"]), services].concat(), Vec::new())
            }
            Self::Worker => {
                let news = ours(&["results.>", "reports.*", "farm.adverts", "farm.tallies", "farm.verdicts.*"]);
                // A workstation drains itself with the credentials that it has.
                let orders = [ours(&["workers", "status", "models", "operator.*"]), replies(&[self, Self::Admin])];
                let objects = vec![format!("$O.{}.>", names.blobs_bucket())];
                let publish = [news, orders.concat(), objects, plain(&["$JS.ACK.>", "$JS.FC.>"]), reading(names)];
                (publish.concat(), ours(&["farm.>", "stored.>", "operator.*"]))
            }
            Self::Admin => {
                let keys = [names.models_bucket(), names.cache_bucket()].map(|bucket| format!("$KV.{bucket}.>"));
                let objects = [names.model_files_bucket(), names.blobs_bucket()].map(|bucket| format!("$O.{bucket}.>"));
                let system = plain(&["$JS.ACK.>", "$JS.FC.>", "$SRV.>"]);
                let publish =
                    [ours(&[">"]), names.api_forms(">"), system, keys.into(), objects.into(), replies(&Self::ALL)];
                (publish.concat(), [ours(&[">"]), plain(&["$SRV.>"])].concat())
            }
        };
        subscribe.push(format!("{inbox_prefix}.>"));
        Permissions { publish: Allow { allow: publish }, subscribe: Allow { allow: subscribe } }
    }

    /// Tries a subject of each kind that the role uses, and returns them. None has an effect, because
    /// `nobody` is no one's name. The connection hears of any refusal before the answer to its next request.
    pub async fn probe(self, farm: &Connection, nobody: &Name) -> Vec<String> {
        let Connection { nats, names, .. } = farm;
        let (jobs, inbox) = (names.queue_stream(Way::Submit), nats.new_inbox());
        let (mut tried, subscribe) = match self {
            Self::Client => (vec![names.request(format!("job.get.{nobody}"))], inbox.clone()),
            Self::Worker => {
                let pull = names.api(format!("CONSUMER.MSG.NEXT.{jobs}.{nobody}"));
                (vec![pull, format!("$JS.ACK.{jobs}.{nobody}.1.1.1.1.0"), names.reports(nobody)], names.announcements())
            }
            Self::Admin => {
                (vec![names.api(format!("CONSUMER.INFO.{jobs}.{nobody}"))], names.request(format!("run.{nobody}")))
            }
        };
        // A failure to send shows in whatever the connection does next.
        let _subscription = nats.subscribe(subscribe.clone()).await;
        for subject in &tried {
            let _ = nats.publish_with_reply(subject.clone(), inbox.clone(), "".into()).await;
        }
        tried.push(subscribe);
        tried
    }
}

/// What a worker asks of JetStream. It is never a direct get, whose reply is a stored message as it
/// is: aimed at the bucket of models, that would add one.
fn reading(names: &Names) -> Vec<String> {
    let [runs, jobs] = [Way::Run, Way::Submit].map(|way| names.queue_stream(way));
    let objects = [names.model_files_bucket(), names.blobs_bucket()].map(|bucket| format!("OBJ_{bucket}"));
    let records = [jobs.clone(), names.results_stream(), format!("KV_{}", names.models_bucket())];
    let mut requests = vec!["INFO".to_owned()];
    requests.extend([runs, jobs].map(|stream| format!("CONSUMER.MSG.NEXT.{stream}.*")));
    for stream in records.iter().chain(&objects) {
        requests.extend(["INFO", "MSG.GET"].map(|verb| format!("STREAM.{verb}.{stream}")));
    }
    for stream in objects {
        requests.extend([format!("CONSUMER.CREATE.{stream}"), format!("CONSUMER.*.{stream}.>")]);
    }
    requests.iter().flat_map(|request| names.api_forms(request)).collect()
}
