//! Sets two environments side by side, with only what differs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use ledger_schema::body::{Environment, ImageResolved};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pins::{Instructions, THREAD_COUNTS};

/// Stands for the value of a property that one side does not have.
const ABSENT: &str = "none";

/// One way in which two environments differ.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Contrast {
    /// What differs, such as `CPU` or `package numpy`.
    pub name: String,
    /// Its value in the recorded environment, or `none`.
    pub recorded: String,
    /// Its value in the present environment, or `none`.
    pub present: String,
}

impl Contrast {
    /// Says whether this is about the processor, the GPU, or a variable that chooses their threads or kernels.
    pub fn is_of_hardware(&self) -> bool {
        if let Some(variable) = self.name.strip_prefix('$') {
            return THREAD_COUNTS.contains(&variable)
                || ["MKL_DOMAIN_NUM_THREADS", "MKL_DYNAMIC", "OMP_DYNAMIC", "OMP_THREAD_LIMIT"]
                    .contains(&variable)
                || Instructions::Oldest.pins().contains_key(variable)
                || ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].contains(&variable);
        }
        ["CPU", "CPU architecture", "CPU features", "threads", "GPU driver", "GPUs"]
            .contains(&self.name.as_str())
    }
}

impl fmt::Display for Contrast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} → {}", self.name, self.recorded, self.present)
    }
}

/// An environment, and the image that was run in it.
type EnvironmentAndImage<'a> = (&'a Environment, Option<&'a ImageResolved>);

/// Some properties of one environment, in words, by name.
type HostProperties = BTreeMap<String, String>;

/// Lists what differs, with the likeliest causes of a different result first. Paths and hosts differ as a matter of
/// course, and are left out.
pub fn contrasts(recorded: EnvironmentAndImage<'_>, present: EnvironmentAndImage<'_>) -> Vec<Contrast> {
    let (recorded, recorded_image) = recorded;
    let (present, present_image) = present;
    let recorded_groups = property_groups(recorded, recorded_image, present);
    let present_groups = property_groups(present, present_image, recorded);

    let mut contrasts = Vec::new();
    for (recorded, present) in recorded_groups.iter().zip(&present_groups) {
        let names: BTreeSet<_> = recorded.keys().chain(present.keys()).collect();
        for name in names {
            let recorded = recorded.get(name).map_or(ABSENT, String::as_str);
            let present = present.get(name).map_or(ABSENT, String::as_str);
            if recorded != present {
                contrasts.push(Contrast {
                    name: name.clone(),
                    recorded: recorded.into(),
                    present: present.into(),
                });
            }
        }
    }
    contrasts
}

/// Describes `own` for a comparison with `other`, in groups. The groups are in the order of the result.
fn property_groups(
    own: &Environment,
    image: Option<&ImageResolved>,
    other: &Environment,
) -> Vec<HostProperties> {
    vec![
        image_and_arithmetic(own, image),
        programs(own),
        packages(own, other),
        hardware(own, other),
        variables(own, other),
        system(own),
    ]
}

fn image_and_arithmetic(own: &Environment, image: Option<&ImageResolved>) -> HostProperties {
    let mut properties = HostProperties::new();
    if let Some(image) = image {
        properties.insert("image".into(), format!("{:.12}", image.id.0));
    }
    if let Some(arithmetic) = &own.arithmetic {
        properties.insert("arithmetic".into(), arithmetic.to_string());
    }
    properties
}

fn programs(own: &Environment) -> HostProperties {
    let mut properties = HostProperties::new();
    for program in &own.executables {
        let Some(digest) = program.digest else { continue };
        let name = program.path.rsplit('/').next().unwrap_or_default();
        properties.insert(format!("program {name}"), format!("{digest:.12}"));
    }
    properties
}

fn packages(own: &Environment, other: &Environment) -> HostProperties {
    // If the other side never listed its packages, they are not known to differ.
    if other.packages.is_empty() {
        return HostProperties::new();
    }
    own.packages.iter().map(|(name, version)| (format!("package {name}"), version.clone())).collect()
}

fn hardware(own: &Environment, other: &Environment) -> HostProperties {
    let mut properties = HostProperties::from([
        ("CPU".into(), own.cpu.model.clone()),
        ("CPU architecture".into(), own.cpu.architecture.clone()),
        ("threads".into(), own.threads.to_string()),
    ]);
    // The list of features is long, so only those that the other side lacks are shown.
    let mut features = own.cpu.features.clone();
    features.retain(|feature| !other.cpu.features.contains(feature));
    let features = features.join(" ");
    if !features.is_empty() {
        properties.insert("CPU features".into(), features);
    }
    if let Some(card) = own.gpus.first()
        && let Some(driver) = &card.driver
    {
        properties.insert("GPU driver".into(), driver.clone());
    }
    let cards: Vec<_> = own.gpus.iter().map(|card| card.name.as_str()).collect();
    let cards = cards.join(", ");
    if !cards.is_empty() {
        properties.insert("GPUs".into(), cards);
    }
    properties
}

fn variables(own: &Environment, other: &Environment) -> HostProperties {
    let mut properties = HostProperties::new();
    for (name, value) in &own.variables {
        // A replay puts its own folders into PATH, and into every variable that names the project.
        if name == "PATH" || names_project(own, name) || names_project(other, name) {
            continue;
        }
        properties.insert(format!("${name}"), value.clone());
    }
    properties
}

fn names_project(environment: &Environment, variable: &str) -> bool {
    environment.variables.get(variable).is_some_and(|value| value.contains(&environment.project))
}

fn system(own: &Environment) -> HostProperties {
    HostProperties::from([
        ("OS".into(), own.os.name.clone()),
        ("kernel".into(), own.os.kernel.clone()),
        ("stagelog".into(), own.stagelog.clone()),
        ("umask".into(), format!("{:03o}", own.umask)),
    ])
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{Cpu, Os};

    use super::*;

    fn environment(project: &str) -> Environment {
        Environment::builder()
            .stagelog("1")
            .host(project)
            .os(Os::builder().name("Debian").kernel("Linux 6").build())
            .cpu(Cpu::builder().architecture("x86_64").model("Xeon").features(vec!["sse2".into()]).build())
            .threads(2)
            .umask(0o022)
            .project(project)
            .variables(BTreeMap::from([
                ("PATH".into(), project.to_uppercase()),
                ("PYTHONPATH".into(), project.into()),
            ]))
            .build()
    }

    fn lines(recorded: &Environment, present: &Environment) -> Vec<String> {
        contrasts((recorded, None), (present, None)).iter().map(Contrast::to_string).collect()
    }

    #[test]
    fn hosts_paths_and_unlisted_packages_do_not_count() {
        let mut recorded = environment("/here");
        recorded.packages.insert("numpy".into(), "2".into());
        assert!(lines(&recorded, &environment("/there")).is_empty());
    }

    #[test]
    fn the_likeliest_cause_comes_first() {
        let mut present = environment("/here");
        present.umask = 0o077;
        present.variables.insert("TZ".into(), "UTC".into());
        present.cpu.features.push("avx2".into());
        assert_eq!(
            lines(&environment("/here"), &present),
            ["CPU features: none → avx2", "$TZ: none → UTC", "umask: 022 → 077"]
        );
    }
}
