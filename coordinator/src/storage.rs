//! The settings of a farm's streams and buckets.

use anyhow::Context;
use async_nats::jetstream::stream::{Config, DiscardPolicy, Info, Republish, RetentionPolicy, StorageType};
use async_nats::jetstream::{kv, object_store};
use ortyard_shared::connection::Connection;
use ortyard_shared::lane::Way;
use ortyard_shared::limits::{MAX_LANES, MAX_RUN_QUEUE_BYTES};

/// No limit of age or count: those would remove waiting jobs too.
fn stream(name: String, subjects: String, replicas: usize) -> Config {
    Config {
        name,
        subjects: vec![subjects],
        num_replicas: replicas,
        discard: DiscardPolicy::New,
        max_consumers: MAX_LANES as i32,
        ..Config::default()
    }
}

/// Creates or updates all that is kept on disk, and returns the number of replicas.
pub async fn prepare(farm: &Connection, replicas: Option<usize>) -> anyhow::Result<usize> {
    let Connection { jetstream, names, .. } = farm;
    farm.round_trip().await?;
    let jobs_stream = names.queue_stream(Way::Submit);
    let existing = jetstream.get_stream(&jobs_stream).await.ok().map(|stream| stream.cached_info().config.num_replicas);
    let replicas = replicas.or(existing).unwrap_or(1);
    // Not a work queue, whose acknowledgement would delete the record that an id is taken.
    let jobs = stream(jobs_stream, names.queue_subjects(Way::Submit), replicas);
    let republish = Republish { source: names.results(">"), destination: names.stored(">"), headers_only: false };
    let results = Config { republish: Some(republish), ..stream(names.results_stream(), names.results(">"), replicas) };
    for config in [jobs, results] {
        let name = config.name.clone();
        let updated = jetstream.create_or_update_stream(Config { allow_atomic_publish: true, ..config }).await;
        updated.with_context(|| format!("cannot set up the stream {name}"))?;
    }
    let models =
        kv::Config { bucket: names.models_bucket(), history: 1, num_replicas: replicas, ..kv::Config::default() };
    jetstream.create_or_update_key_value(models).await.context("cannot set up the bucket of models")?;
    for bucket in [names.model_files_bucket(), names.blobs_bucket()] {
        let set_up = async {
            let name = format!("OBJ_{bucket}");
            if jetstream.get_stream(&name).await.is_err() {
                let config =
                    object_store::Config { bucket: bucket.clone(), num_replicas: replicas, ..Default::default() };
                jetstream.create_object_store(config).await?;
            }
            let config = jetstream.get_stream(&name).await?.cached_info().config.clone();
            // Workers may not get directly, and clients of the bucket do so only where it is allowed.
            jetstream.update_stream(Config { num_replicas: replicas, allow_direct: false, ..config }).await?;
            anyhow::Ok(())
        };
        set_up.await.with_context(|| format!("cannot set up the bucket {bucket}"))?;
    }
    Ok(replicas)
}

/// The queue of `run` jobs is in memory, so it is made again after each restart of the server.
pub async fn prepare_runs(farm: &Connection, replicas: usize) -> anyhow::Result<Info> {
    let config = Config {
        storage: StorageType::Memory,
        retention: RetentionPolicy::WorkQueue,
        max_bytes: MAX_RUN_QUEUE_BYTES as i64,
        ..stream(farm.names.queue_stream(Way::Run), farm.names.queue_subjects(Way::Run), replicas)
    };
    let created = farm.jetstream.create_or_update_stream(config).await;
    created.context("cannot set up the memory stream for `run`; the server's max_memory_store must allow 512 MiB")
}
