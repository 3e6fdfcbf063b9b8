//! Describes the machine and the software that a stage runs on.

pub mod belongings;
pub mod capacity;
mod contrast;
pub mod gpu;
pub mod pins;
pub mod programs;
pub mod python;
pub mod variables;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead as _, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use ledger_schema::body::{Cpu, Environment, Os, SlurmJob};

pub use contrast::{Contrast, contrasts};
pub use variables::allowed;

use crate::base::os;

/// Environment variables, by name.
pub type Variables = BTreeMap<String, String>;

/// The starts of the names under which Linux lists vector extensions, on x86 and on Arm.
const VECTOR_FEATURES: &[&str] =
    &["sse", "ssse", "avx", "fma", "f16c", "amx", "asimd", "sve", "sme", "bf16", "i8mm"];

/// Describes this host, for a stage in the project at `root`.
pub fn capture(root: &Path, variables: Variables) -> Environment {
    Environment::builder()
        .stagelog(env!("CARGO_PKG_VERSION"))
        .host(host())
        .os(operating_system())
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

/// Returns the name of this host.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn operating_system() -> Os {
    let system = rustix::system::uname();
    let kernel = format!("{} {}", system.sysname().to_string_lossy(), system.release().to_string_lossy());
    let distribution = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = os::field(&distribution, "PRETTY_NAME").unwrap_or(std::env::consts::OS);
    Os::builder().name(name).kernel(kernel).build()
}

/// Describes this host's processor.
pub fn cpu() -> Cpu {
    describe_cpu(&first_core_info())
}

/// Returns what `/proc/cpuinfo` says of the first core. That core stands for all, and reading on would wake each
/// of them.
fn first_core_info() -> String {
    let mut info = String::new();
    let Ok(file) = File::open("/proc/cpuinfo") else { return info };
    for line in BufReader::new(file).lines().map_while(Result::ok) {
        if line.is_empty() {
            break;
        }
        info += &line;
        info.push('\n');
    }
    info
}

fn describe_cpu(info: &str) -> Cpu {
    // Linux has one name for each field on x86, and another on Arm.
    let model = os::field(info, "model name").or(os::field(info, "CPU part")).unwrap_or("unknown");
    let flags = os::field(info, "flags").or(os::field(info, "Features")).unwrap_or_default();
    let mut features: Vec<_> =
        flags.split(' ').filter(|flag| is_vector_feature(flag)).map(str::to_owned).collect();
    features.sort_unstable();
    Cpu::builder().architecture(std::env::consts::ARCH).model(model).features(features).build()
}

fn is_vector_feature(flag: &str) -> bool {
    // On x86, `sme` and `smep` are about security. On Arm, `sme` is the matrix extension.
    if cfg!(target_arch = "x86_64") && flag.starts_with("sme") {
        return false;
    }
    VECTOR_FEATURES.iter().any(|start| flag.starts_with(start))
}

fn git_commit(root: &Path) -> Option<String> {
    // Starting git takes time, so it is only asked where there is a repository.
    if !root.ancestors().any(|folder| folder.join(".git").exists()) {
        return None;
    }
    let output = Command::new("git")
        .args(["rev-parse", "--verify", "--quiet", "HEAD"])
        .current_dir(root)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Says whether any tracked file differs from the commit that is checked out at `root`. git runs programs that the
/// repository's settings name, so `root` must be the user's own project.
pub fn is_git_dirty(root: &Path) -> Option<bool> {
    let output = Command::new("git")
        .args(["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"])
        .current_dir(root)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    if output.status.success() { Some(!output.stdout.is_empty()) } else { None }
}

/// Describes the Slurm job that this process is part of, if there is one.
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

/// Describes a host, its processor and its cards in a few words.
pub fn hardware(environment: &Environment) -> String {
    let Environment { host, cpu, gpus, .. } = environment;
    let mut parts = format!("{}, {}", cpu.model, cpu.architecture);
    if !gpus.is_empty() {
        parts += &format!("; {}", gpu::summary(gpus));
    }
    format!("{host} ({parts})")
}

/// Returns the commit that was checked out, and says if the tree differed from it.
pub fn commit_in_words(environment: &Environment) -> Option<String> {
    let commit = environment.git_commit.as_ref()?;
    let remark = if environment.git_dirty == Some(true) { " (dirty)" } else { "" };
    Some(format!("{commit}{remark}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_variables_are_recorded() {
        let variables = vec![("TZ".into(), "UTC".into()), ("AWS_SECRET_ACCESS_KEY".into(), "word".into())];
        assert_eq!(allowed(variables), Variables::from([("TZ".to_owned(), "UTC".to_owned())]));
    }

    #[test]
    fn a_processor_is_described_by_its_model_and_sorted_vector_features() {
        let x86 = describe_cpu("model name\t: Xeon\nflags\t: fpu sse2 avx2 vmx\n");
        assert_eq!(x86.model, "Xeon");
        assert_eq!(x86.features, ["avx2", "sse2"]);
        let arm = describe_cpu("Features\t: fp sve asimd\nCPU part\t: 0xd40\n");
        assert_eq!(arm.model, "0xd40");
        assert_eq!(arm.features, ["asimd", "sve"]);
    }
}
