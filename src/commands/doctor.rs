use clap::Args;
use ortyard_provision::Home;
use ortyard_provision::host::Host;

use crate::doctor::report::Report;
use crate::doctor::{farm, machine, model};
use crate::flags::{Global, ModelFlags, WorkerFlags};

#[derive(Args)]
pub struct Doctor {
    /// Also check this model and plan its memory: a name in the farm, a folder, an .onnx file, or a
    /// Hugging Face name that has been downloaded
    model: Option<String>,
    #[command(flatten)]
    worker: WorkerFlags,
    #[command(flatten)]
    model_flags: ModelFlags,
}

impl Doctor {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let home = Home::from_environment()?.offline();
        // The driver and a model's files are slow to ask, so they are asked while NATS is.
        let examine_machine = async {
            let home_copy = home.clone();
            let host = tokio::task::spawn_blocking(move || Host::probe(&home_copy)).await?;
            anyhow::Ok(machine::examine(&home, &host, &self.worker.wish()).await)
        };
        let model = self.model.as_deref().map(model::Target::new);
        let examine_files = model::examine_files(&home, model.clone(), self.model_flags.wishes());
        let (machine, (farm_checks, client), files) =
            tokio::join!(examine_machine, farm::examine(global), examine_files);
        let ((machine_checks, choice), mut report) = (machine?, Report::default());
        report.checks.extend(machine_checks.into_iter().chain(farm_checks));
        let examined = match model {
            Some(model::Target::InFarm(name)) => Some(model::examine_stored(&home, client.as_ref(), &name).await),
            _ => files?,
        };
        if let Some(examined) = examined {
            model::plan(&mut report, &home, examined, choice.as_ref(), self.worker.slots);
        }
        report.print(global.json)
    }
}
