//! Sets two environments side by side, with only what differs.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::body::{Environment, Gpu, ImageResolved};
use serde::Serialize;

const ABSENT: &str = "none";

#[derive(Clone, Serialize, serde::Deserialize)]
pub struct Contrast {
    pub name: String,
    pub recorded: String,
    pub present: String,
}

impl std::fmt::Display for Contrast {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {} → {}", self.name, self.recorded, self.present)
    }
}

/// An environment, and the image that was run in it.
pub type Setting<'a> = (&'a Environment, Option<&'a ImageResolved>);

/// Paths and hosts differ as a matter of course, and are left out.
pub fn contrasts(recorded: Setting<'_>, present: Setting<'_>) -> Vec<Contrast> {
    let (then, now) = (facts(recorded, present.0), facts(present, recorded.0));
    let contrast = |(then, now): (BTreeMap<String, String>, BTreeMap<String, String>)| {
        let names: BTreeSet<_> = then.keys().chain(now.keys()).cloned().collect();
        names.into_iter().filter_map(move |name| {
            let [recorded, present] =
                [&then, &now].map(|facts| facts.get(&name).map_or(ABSENT, String::as_str).to_owned());
            (recorded != present).then_some(Contrast { name, recorded, present })
        })
    };
    then.into_iter().zip(now).flat_map(contrast).collect()
}

/// In groups, with the likeliest causes first.
fn facts((own, image): Setting<'_>, other: &Environment) -> [BTreeMap<String, String>; 6] {
    let named = |facts: Vec<(&str, Option<String>)>| {
        facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    };
    let listed = |items: Vec<&str>, between| Some(items.join(between)).filter(|text| !text.is_empty());
    let of_gpus = |fact: fn(&Gpu) -> Option<&str>| listed(own.gpus.iter().filter_map(fact).collect(), ", ");
    let features = own.cpu.features.iter().filter(|feature| !other.cpu.features.contains(feature));
    let program = |program: &ledger_schema::body::Executable| {
        Some((format!("program {}", program.path.rsplit('/').next()?), format!("{:.12}", program.digest?)))
    };
    // Packages that one side never listed are not known to differ.
    let packages = own.packages.iter().filter(|_| !other.packages.is_empty());
    // A replay adds its own folders to these.
    let variables =
        own.variables.iter().filter(|(name, value)| *name != "PATH" && !value.contains(&own.project));
    [
        named(vec![
            ("image", image.map(|image| format!("{:.12}", image.id.0))),
            ("arithmetic", own.arithmetic.as_ref().map(ToString::to_string)),
        ]),
        own.executables.iter().filter_map(program).collect(),
        packages.map(|(name, version)| (format!("package {name}"), version.clone())).collect(),
        named(vec![
            ("CPU", Some(own.cpu.model.clone())),
            ("CPU architecture", Some(own.cpu.architecture.clone())),
            ("CPU features", listed(features.map(String::as_str).collect(), " ")),
            ("GPU driver", own.gpus.first().and_then(|card| card.driver.clone())),
            ("GPUs", of_gpus(|card| Some(&card.name))),
            ("threads", Some(own.threads.to_string())),
        ]),
        variables
            .filter(|(name, _)| {
                !other.variables.get(*name).is_some_and(|value| value.contains(&other.project))
            })
            .map(|(name, value)| (format!("${name}"), value.clone()))
            .collect(),
        named(vec![
            ("OS", Some(own.os.name.clone())),
            ("kernel", Some(own.os.kernel.clone())),
            ("stagelog", Some(own.stagelog.clone())),
            ("umask", Some(format!("{:03o}", own.umask))),
        ]),
    ]
}
