//! End-to-end tests: each types commands into a shell, as a user would.

#[path = "../support/containerd.rs"]
mod containerd;
#[path = "../support/docker.rs"]
mod docker;
#[path = "../support/forge.rs"]
mod forge;
#[path = "../support/http.rs"]
mod http;
#[path = "../support/parts.rs"]
mod parts;
#[path = "../support/sandbox.rs"]
mod sandbox;
#[path = "../support/services.rs"]
mod services;
#[path = "../support/turnstile.rs"]
mod turnstile;

mod append;
mod arithmetic;
mod bench;
mod cause_evidence;
mod cause_surroundings;
mod causes;
mod ci;
mod clean_start;
mod cluster;
mod container;
mod content_versions;
mod contracts;
mod coverage;
mod daily_work;
mod data;
mod devices;
mod diff;
mod diff_formats;
mod download;
mod engine;
mod env;
mod episodes;
mod exact;
mod excludes;
mod export;
mod export_reading;
mod from_dvc;
mod gc;
mod handoff;
mod harness;
mod hydraulic;
mod image;
mod image_stores;
mod inference;
mod install;
mod json;
mod keys;
mod lacking;
mod ledger;
mod library;
mod lineage;
mod lock;
mod manual;
mod member_contracts;
mod metrics;
mod numeric_variables;
mod pack;
mod parameters;
mod pipeline;
mod policy;
mod preflight;
mod present_version;
mod processes;
mod profile;
mod profile_audit;
mod proofs;
mod python;
mod recent_mirror;
mod record;
mod repeat_check;
mod replay;
mod report;
mod restore;
mod reuse;
mod run_cache;
mod s3;
mod scale;
mod sealed;
mod serve;
mod shipping;
mod slurm;
mod slurm_elsewhere;
mod snapshot;
mod snapshot_outputs;
mod spool;
mod spot_checks;
mod stat_cache;
mod steps;
mod sweeps;
mod trace;
mod training;
mod trtexec;
mod verify;
mod witness;
