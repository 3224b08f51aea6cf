//! `credentials` and `permissions`

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use ortyard_provision::Home;
use ortyard_provision::access::credentials_file;
use ortyard_shared::Failure;
use ortyard_shared::credentials::Credentials;
use ortyard_shared::roles::Role;

use crate::flags::{Global, JOIN_VARIABLE, issued_in};
use crate::print;

#[derive(Args)]
pub struct RoleArgument {
    /// client, worker or admin. A coordinator is an admin
    #[arg(value_parser = role)]
    role: Role,
}

fn role(word: &str) -> Result<Role, Failure> {
    if word.eq_ignore_ascii_case("coordinator") { Ok(Role::Admin) } else { word.parse() }
}

#[derive(Args)]
pub struct CredentialsCommand {
    #[command(flatten)]
    wanted: RoleArgument,
    /// That of `up` [default: data in ORTYARD_HOME]
    #[arg(long, env = "ORTYARD_DATA_DIR", value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
}

/// It holds the role's secret.
pub fn join_line(credentials: &Credentials) -> String {
    let variable = format!("{JOIN_VARIABLE}={}", credentials.token());
    if credentials.role == Role::Worker { format!("{variable} ortyard worker") } else { format!("export {variable}") }
}

impl CredentialsCommand {
    pub fn execute(self, global: &Global) -> anyhow::Result<()> {
        let data = self.data_dir.map_or_else(|| anyhow::Ok(Home::from_environment()?.data()), Ok)?;
        let file = credentials_file(&data, self.wanted.role);
        anyhow::ensure!(file.exists(), "{} has no credentials; `ortyard up --listen ADDR` makes them", data.display());
        let credentials = issued_in(&file)?.context("those are not the credentials that `up` wrote")?;
        if global.json { print::json(&credentials) } else { print::line(join_line(&credentials)) }
    }
}

/// nats-server reads JSON in its settings, so the same text serves people and programs.
pub fn permissions(global: &Global, RoleArgument { role }: RoleArgument) -> anyhow::Result<()> {
    let (settings, user) = (global.connect.plain(), global.connect.user.as_deref());
    let inboxes = settings.inbox_prefix.clone().unwrap_or_else(|| role.inbox_prefix(user.unwrap_or("NAME")));
    let permissions = role.permissions(&settings.names(), &inboxes);
    if global.json {
        return print::json(&permissions);
    }
    let each = if role == Role::Client && user.is_none() { " Give each client its own NAME, with --user." } else { "" };
    print::line(format_args!("# This user connects with --inbox-prefix {inboxes}.{each}"))?;
    print::line(format_args!("permissions: {}", serde_json::to_string_pretty(&permissions)?))
}
