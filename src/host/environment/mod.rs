//! Describes the machine and the software that a stage runs on.

mod contrast;
pub mod gpu;
pub mod pins;
pub mod programs;
pub mod python;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io::{BufRead as _, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use ledger_schema::body::{Cpu, Environment, Os, SlurmJob};

pub use contrast::{Contrast, contrasts};

use crate::base::os;

pub type Variables = BTreeMap<String, String>;

/// Variables that change what programs compute, and that nobody keeps a secret in. All others stay
/// out of the ledger unless a stage names them.
#[rustfmt::skip]
const ALLOWED: &[&str] = &[
    "ATEN_CPU_CAPABILITY", "CONDA_PREFIX", "CUBLAS_WORKSPACE_CONFIG", "CUDA_HOME", "CUDA_VISIBLE_DEVICES",
    "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME",
    "LD_LIBRARY_PATH", "MKL_CBWR", "MKL_NUM_THREADS", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS",
    "OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS", "PATH", "PYENV_ROOT", "PYENV_VERSION",
    "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONHOME", "PYTHONPATH", "PYTHONUTF8",
    "RAYON_NUM_THREADS", "SOURCE_DATE_EPOCH", "TZ", "VIRTUAL_ENV",
];

/// What lies here is the operating system, and so environment.
const SYSTEM: &[&str] =
    &["/bin", "/dev", "/etc", "/lib", "/lib64", "/nix", "/opt", "/proc", "/sbin", "/sys", "/usr"];

/// The starts of the names under which Linux lists vector extensions, on x86 and on Arm.
const VECTOR_FEATURES: &[&str] =
    &["sse", "ssse", "avx", "fma", "f16c", "amx", "asimd", "sve", "sme", "bf16", "i8mm"];

pub fn is_system(path: &Path) -> bool {
    SYSTEM.iter().any(|system| path.starts_with(system))
}

/// Those of `variables` that may be recorded.
pub fn allowed(variables: Vec<(OsString, OsString)>) -> Variables {
    let texts = variables
        .into_iter()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    texts.filter(|(name, _)| ALLOWED.contains(&name.as_str())).collect()
}

/// Describes this host, for a stage in the project at `root`.
pub fn capture(root: &Path, variables: Variables) -> Environment {
    let system = rustix::system::uname();
    let [kernel, release] = [system.sysname(), system.release()].map(|name| name.to_string_lossy());
    let distribution = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = os::field(&distribution, "PRETTY_NAME").unwrap_or(std::env::consts::OS);
    Environment::builder()
        .stagelog(env!("CARGO_PKG_VERSION"))
        .host(host())
        .os(Os::builder().name(name).kernel(format!("{kernel} {release}")).build())
        .cpu(cpu())
        .gpus(gpu::cards().unwrap_or_default().to_vec())
        .threads(rayon::current_num_threads() as u32)
        .umask(os::umask())
        .project(root.to_string_lossy())
        .variables(variables)
        .maybe_git_commit(git_commit(root))
        .maybe_slurm(slurm_job())
        .build()
}

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub fn cpu() -> Cpu {
    // The first core stands for all. Reading on would wake each of them.
    let lines = File::open("/proc/cpuinfo")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let info: String = lines.take_while(|line| !line.is_empty()).map(|line| line + "\n").collect();
    let first_of = |names: [&str; 2]| names.into_iter().find_map(|name| os::field(&info, name));
    let flags = first_of(["flags", "Features"]).unwrap_or_default().split(' ');
    let mut features: Vec<_> =
        flags.filter(|flag| VECTOR_FEATURES.iter().any(|start| flag.starts_with(start))).collect();
    // On x86, these two are about security.
    features.retain(|flag| !cfg!(target_arch = "x86_64") || !flag.starts_with("sme"));
    features.sort_unstable();
    Cpu::builder()
        .architecture(std::env::consts::ARCH)
        .model(first_of(["model name", "CPU part"]).unwrap_or("unknown"))
        .features(features.into_iter().map(str::to_owned).collect())
        .build()
}

fn git_commit(root: &Path) -> Option<String> {
    root.ancestors().find(|folder| folder.join(".git").exists())?;
    let mut git = Command::new("git");
    let output = git
        .args(["rev-parse", "--verify", "--quiet", "HEAD"])
        .current_dir(root)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn slurm_job() -> Option<SlurmJob> {
    let job = SlurmJob::builder()
        .job_id(os::variable("SLURM_JOB_ID")?)
        .maybe_step_id(os::variable("SLURM_STEP_ID"))
        .maybe_array_task_id(os::variable("SLURM_ARRAY_TASK_ID"))
        .maybe_cluster(os::variable("SLURM_CLUSTER_NAME"))
        .maybe_partition(os::variable("SLURM_JOB_PARTITION"))
        .maybe_nodes(os::variable("SLURM_JOB_NODELIST"));
    Some(job.build())
}

/// The host, its processor and its cards, in a few words.
pub fn hardware(Environment { host, cpu, gpus, .. }: &Environment) -> String {
    let cards = (!gpus.is_empty()).then(|| format!("; {}", gpu::summary(gpus)));
    format!("{host} ({}, {}{})", cpu.model, cpu.architecture, cards.unwrap_or_default())
}
