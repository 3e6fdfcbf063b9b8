//! The variables that are recorded, and what a replay does with each.
//!
//! Nobody keeps a secret in any of these. All others stay out of the ledger unless a stage names them.

use std::{ffi::OsString, path::Path};

use super::Variables;

/// These shape the result, so a replay has the recorded values.
#[rustfmt::skip]
const SHAPE_THE_RESULT: &[&str] = &[
    "ATEN_CPU_CAPABILITY", "CUBLAS_WORKSPACE_CONFIG",
    "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME",
    "MKL_CBWR", "MKL_DOMAIN_NUM_THREADS", "MKL_DYNAMIC", "MKL_NUM_THREADS", "NVIDIA_TF32_OVERRIDE",
    "OMP_DYNAMIC", "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONPATH",
    "PYTHONUTF8", "RAYON_NUM_THREADS", "SOURCE_DATE_EPOCH", "TZ",
];

/// These choose the programs, which shape the result too. A replay starts from the recorded values, and finds the
/// same programs elsewhere if it must.
const CHOOSE_PROGRAMS: &[&str] =
    &["CONDA_PREFIX", "PATH", "PYENV_ROOT", "PYENV_VERSION", "PYTHONHOME", "VIRTUAL_ENV"];

/// These say which of a host's GPUs a user was given. A recorded value would name someone else's card, or none.
const DESCRIBE_DEVICES: &[&str] = &["CUDA_DEVICE_ORDER", VISIBLE_DEVICES];

/// These list the folders in which a host keeps its libraries.
const DESCRIBE_LIBRARIES: &[&str] = &["CUDA_HOME", LIBRARY_PATH];

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// Returns those of `variables` that may be recorded.
pub fn allowed(variables: Vec<(OsString, OsString)>) -> Variables {
    let lists = [SHAPE_THE_RESULT, CHOOSE_PROGRAMS, DESCRIBE_DEVICES, DESCRIBE_LIBRARIES];
    let mut allowed = Variables::new();
    for (name, value) in variables {
        if let Some(name) = name.to_str()
            && lists.iter().any(|list| list.contains(&name))
            && let Ok(value) = value.into_string()
        {
            allowed.insert(name.to_owned(), value);
        }
    }
    allowed
}

/// Returns the variables for a replay: the `recorded` ones, with those that describe a host taken from the `present`
/// ones. `project` is where the project was recorded.
pub fn for_replay(recorded: &Variables, present: &Variables, project: &Path) -> Variables {
    let mut variables = recorded.clone();
    for &name in DESCRIBE_DEVICES.iter().chain(DESCRIBE_LIBRARIES) {
        let recorded_value = variables.remove(name).unwrap_or_default();
        let present_value = present.get(name).cloned();
        // To hide all GPUs is a choice of arithmetic, and takes nobody's card.
        let hid_all_gpus = name == VISIBLE_DEVICES
            && recorded.contains_key(name)
            && matches!(recorded_value.as_str(), "" | "-1");
        let value = if hid_all_gpus {
            Some(recorded_value)
        } else if DESCRIBE_LIBRARIES.contains(&name) {
            library_folders(name, &recorded_value, present_value, project)
        } else {
            present_value
        };
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    variables
}

/// Returns this host's folders of libraries. If it names none, the recorded ones serve as far as they are here, as
/// in another shell on the recording host. The project's own libraries are part of the stage, and always come first.
fn library_folders(name: &str, recorded: &str, present: Option<String>, project: &Path) -> Option<String> {
    let mut folders = Vec::new();
    for folder in recorded.split(':').filter(|folder| !folder.is_empty()) {
        let path = Path::new(folder);
        let is_of_project = name == LIBRARY_PATH && (path.is_relative() || path.starts_with(project));
        if is_of_project || (present.is_none() && path.is_dir()) {
            folders.push(folder.to_owned());
        }
    }
    folders.extend(present);
    if folders.is_empty() { None } else { Some(folders.join(":")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replayed(name: &str, recorded: Option<&str>, present: Option<&str>) -> Option<String> {
        let variables =
            |value: Option<&str>| Variables::from_iter(value.map(|value| (name.into(), value.into())));
        for_replay(&variables(recorded), &variables(present), Path::new("/project")).remove(name)
    }

    #[test]
    fn a_replay_has_the_recorded_settings_and_its_own_devices() {
        assert_eq!(replayed("TZ", Some("UTC"), Some("CET")).unwrap(), "UTC");
        assert_eq!(replayed("TZ", None, Some("CET")), None);
        for name in DESCRIBE_DEVICES {
            assert_eq!(replayed(name, Some("3"), Some("5")).unwrap(), "5");
            assert_eq!(replayed(name, Some("3"), None), None);
            assert_eq!(replayed(name, None, Some("5")).unwrap(), "5");
        }
        assert_eq!(replayed(VISIBLE_DEVICES, Some(""), Some("5")).unwrap(), "");
    }

    #[test]
    fn libraries_are_the_hosts_own_after_those_of_the_project() {
        let recorded = Some("/project/lib:/absent:/usr");
        assert_eq!(replayed(LIBRARY_PATH, recorded, Some("/mine")).unwrap(), "/project/lib:/mine");
        assert_eq!(replayed(LIBRARY_PATH, recorded, None).unwrap(), "/project/lib:/usr");
        assert_eq!(replayed(LIBRARY_PATH, Some("/absent"), None), None);
    }
}
