//! Lists what each command prints under `--json`, and publishes the JSON Schema of each.
//!
//! Invariant: a command can print only a type that is listed here, so no output lacks a schema.
//!
//! `docs/schemas` has a copy of each schema. `tests/cli/json.rs` keeps those current, and checks real outputs against
//! them. Programs rely on these fields, so an output may gain fields but never lose or change one.

use schemars::{Schema, generate::SchemaSettings};
use serde::Serialize;

use crate::{formats, views};

/// A type that a command may print as JSON.
pub trait JsonOutput: Serialize {}

/// Makes `NAMES`, `schema` and each `impl JsonOutput` from one list, so that they cannot disagree.
macro_rules! outputs {
    ($($name:literal => $output:ty,)*) => {
        $(impl JsonOutput for $output {})*

        /// The names that `stagelog schema --output` takes.
        pub const NAMES: &[&str] = &[$($name),*];

        /// Returns the JSON Schema of the output with this name.
        pub fn schema(name: &str) -> Option<Schema> {
            let generator = SchemaSettings::default().for_serialize().into_generator();
            match name {
                $($name => Some(generator.into_root_schema_for::<$output>()),)*
                _ => None,
            }
        }
    };
}

outputs! {
    "append" => super::append::AppendOutput,
    "attest" => ledger_schema::dsse::Envelope,
    "bench-compare" => formats::bench::BenchCompareOutput,
    "bench-history" => super::bench::BenchHistoryOutput,
    "bench-show" => super::bench::BenchShowOutput,
    "checkpoint" => super::checkpoint::CheckpointOutput,
    "diff" => super::diff::DiffOutput<'_>,
    "diff-runs" => views::run_diff::DiffRunsOutput,
    "doctor" => super::doctor::DoctorOutput,
    "env-show" => super::env::EnvShowOutput<'_>,
    "export" => super::export::ExportOutput,
    "gc" => super::gc::GcOutput,
    "graph" => views::picture::GraphOutput,
    "handoff-receive" => super::handoff::HandoffReceiveOutput,
    "import" => super::import::ImportOutput,
    "init" => super::init::InitOutput,
    "key-list" => super::key::KeyListOutput,
    "key-show" => super::key::KeyShowOutput,
    "log" => super::log::LogOutput<'_>,
    "man" => super::man::ManOutput,
    "models" => views::models::ModelsOutput,
    "pack" => super::pack::PackOutput,
    "pin" => super::pin::PinOutput,
    "profile-attach" => super::profile::ProfileAttachOutput,
    "profile-audit" => super::profile::ProfileAuditOutput,
    "profile-extract" => super::profile::ProfileExtractOutput,
    "profile-list" => super::profile::ProfileListOutput,
    "profile-merge" => super::profile::ProfileMergeOutput,
    "prove" => super::prove::ProveOutput,
    "prove-check" => super::prove::ProveCheckOutput,
    "push" => super::push::PushOutput,
    "repair" => super::repair::RepairOutput,
    "replay" => super::verdicts::ReplayOutput<'_>,
    "replay-dry-run" => super::verdicts::dry_run::ReplayDryRunOutput<'_>,
    "report" => super::report::ReportOutput,
    "reproductions" => views::reproductions::ReproductionsOutput,
    "restore" => super::restore::RestoreOutput,
    "retire" => super::retire::RetireOutput,
    "run" => super::run::RunOutput<'_>,
    "run-dry-run" => super::run::DryRunOutput,
    "runs" => views::runs::RunsOutput,
    "schema" => super::schema::EventSchemasOutput,
    "serve" => super::serve::ServeOutput,
    "show-stage" => super::show::ShowStageOutput<'_>,
    "snapshot-check" => super::snapshot::SnapshotCheckOutput<'_>,
    "snapshot-write" => super::snapshot::SnapshotWriteOutput,
    "status" => super::status::StatusOutput,
    "store" => super::store::StoreOutput,
    "verify" => super::verify::VerifyOutput,
    "why" => super::why::WhyOutput<'_>,
    "witness-ask" => super::witness::WitnessAskOutput,
    "witness-key" => super::witness::WitnessKeyOutput,
    "witness-serve" => super::witness::WitnessServeOutput,
}
