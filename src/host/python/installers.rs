//! Runs uv and micromamba. They use the user's own indexes, channels and credentials, and never a project's settings.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ledger_schema::body::{LockedPackage, OriginKind, PythonLock};
use reqwest::Url;

use super::{Interpreter, PythonError, label, minor_version, standard};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{self, process, signals},
        text,
    },
    host::{environment::programs, runners::namespace},
};

/// This much of an installer's complaint is quoted.
const LONGEST_COMPLAINT_CHARS: usize = 300;

/// What an installer printed on stdout, or else why it failed.
type InstallerAnswer = Result<String, String>;

/// Where packages come from.
#[derive(Clone, Default)]
pub struct PackageSource {
    /// If there is such a folder, all packages come from it, and the network is not used.
    pub wheels: Option<PathBuf>,
}

/// A package that could not be installed.
pub struct UnavailablePackage {
    pub name: String,
    /// A sentence that names the package and the reason.
    pub fault: String,
}

impl UnavailablePackage {
    fn of(package: &LockedPackage, why: &str) -> Self {
        Self { name: package.name.clone(), fault: format!("{} cannot be had ({why})", label(package)) }
    }
}

impl PackageSource {
    /// Takes the folder that the user named, if they named one.
    pub fn new(wheels: Option<&Path>) -> Result<Self> {
        let Some(path) = wheels else { return Ok(Self::default()) };
        match path.canonicalize() {
            Ok(folder) if folder.is_dir() => Ok(Self { wheels: Some(folder) }),
            _ => Err(PythonError::NoWheelFolder { path: path.to_owned() }.into()),
        }
    }

    fn uv(&self) -> Result<Command> {
        let mut command = installer(&["uv"])?;
        command.args(["--quiet", "--color", "never"]);
        if self.wheels.is_some() {
            // uv's cache knows a wheel by its name, and would hide another wheel of that name in the folder.
            command.args(["--offline", "--no-cache"]);
        }
        Ok(command)
    }

    /// Makes an empty virtualenv with the locked version of Python, or failing that, with the same minor version.
    pub(super) fn create_virtualenv(&self, lock: &PythonLock, prefix: &Path) -> Result<()> {
        let Some(version) = &lock.version else {
            let why = "the record does not have it".to_owned();
            return Err(PythonError::NoInterpreter { version: "of the recorded version".into(), why }.into());
        };
        let recorded = Interpreter { program: lock.executable.clone().into(), prefix: prefix.to_owned() };
        let mut requests = Vec::new();
        if recorded.program.is_absolute() && recorded.program.is_file() && recorded.version() == lock.version
        {
            requests.push((lock.executable.as_str(), false));
        }
        requests.extend([(version.as_str(), false), (minor_version(version), false)]);
        if self.wheels.is_none() {
            requests.push((version, true));
        }

        let mut why = String::new();
        for (request, may_download) in requests {
            let mut command = self.uv()?;
            command.args(["venv", "--no-project"]).arg(format!("--python={request}")).arg(prefix);
            if !may_download {
                command.arg("--no-python-downloads");
            }
            match run(command)? {
                Ok(_) => return Ok(()),
                Err(complaint) => why = complaint,
            }
        }
        Err(PythonError::NoInterpreter { version: version.clone(), why }.into())
    }

    /// Makes a conda environment with the conda packages of `lock`.
    pub(super) fn create_conda(&self, lock: &PythonLock, prefix: &Path) -> Result<()> {
        let mut lock = lock.clone();
        let mut command = installer(&["micromamba", "mamba", "conda"])?;
        command.args(["create", "--yes", "--quiet", "--copy", "--prefix"]).arg(prefix);
        command.env("CONDA_REGISTER_ENVS", "false");
        if let Some(folder) = &self.wheels {
            command.arg("--offline");
            for package in &mut lock.packages {
                let Some(url) = &package.origin.url else { continue };
                let archive = folder.join(url.rsplit('/').next().unwrap_or_default());
                if archive.is_file() {
                    package.origin.url = Url::from_file_path(archive).ok().map(String::from);
                }
            }
        }
        let list = prefix.with_extension("txt");
        fs::write(&list, standard::conda_list(&lock)?.text).doing("write", &list)?;
        command.arg("--file").arg(&list);
        run(command)?.map_err(|why| PythonError::CondaFailed { why })?;
        Ok(())
    }

    /// Installs `packages` for `python`, without their dependencies. They go into its environment, or into `target`.
    /// Returns those that could not be installed.
    pub fn install(
        &self,
        packages: &[&LockedPackage],
        python: &Interpreter,
        target: Option<&Path>,
    ) -> Result<Vec<UnavailablePackage>> {
        if packages.is_empty() {
            return Ok(Vec::new());
        }
        let requirements: Result<Vec<_>, _> =
            packages.iter().map(|package| self.requirement(package)).collect();
        let in_place =
            |package: &&&LockedPackage| package.origin.kind == OriginKind::Directory && self.wheels.is_none();
        if target.is_none()
            && let Some(package) = packages.iter().find(in_place)
        {
            let mut others = packages.to_vec();
            others.retain(|other| other.name != package.name);
            let mut unavailable = self.install(&others, python, target)?;
            if let Err(why) = self.install_from_folder(package, python)? {
                unavailable.push(UnavailablePackage::of(package, &why));
            }
            return Ok(unavailable);
        }
        let answer = match requirements {
            Ok(requirements) => self.install_at_once(&requirements, python, target)?,
            Err(why) => Err(why.to_owned()),
        };
        let Err(why) = answer else { return Ok(Vec::new()) };
        if let [package] = packages {
            return Ok(vec![UnavailablePackage::of(package, &why)]);
        }
        // uv stops at the first package that it cannot have. Halving finds them all.
        let (first, second) = packages.split_at(packages.len() / 2);
        let mut unavailable = self.install(first, python, target)?;
        unavailable.extend(self.install(second, python, target)?);
        Ok(unavailable)
    }

    /// Installs a package from its source folder. A build writes into that folder, which is the user's, so its wheel is
    /// built behind a guard.
    fn install_from_folder(&self, package: &LockedPackage, python: &Interpreter) -> Result<InstallerAnswer> {
        let url = package.origin.url.as_deref().and_then(|url| Url::parse(url).ok());
        let Some(mut source) = url.and_then(|url| url.to_file_path().ok()) else {
            return Ok(Err("its folder was not recorded".to_owned()));
        };
        source.extend(&package.origin.subdirectory);
        let scratch = os::files::temporary_in(&std::env::temp_dir())?;
        let wheels = os::files::behind_link(scratch.path()).join("wheels");
        let built =
            namespace::guarded(self.uv()?.get_program(), os::files::parent(&wheels), |mut command| {
                command
                    .args(["--quiet", "--color", "never", "build", "--wheel", "--python"])
                    .arg(&python.program);
                command.arg("--out-dir").arg(&wheels).arg("--").arg(source);
                command.env("TMPDIR", scratch.path()).env("UV_CACHE_DIR", scratch.path().join("cache"));
                command.current_dir("/").stdin(Stdio::null());
                process::die_with_us(&mut command);
                run(command)
            });
        let answer = match built {
            Ok(Ok(_)) => Self { wheels: Some(wheels) }.install_at_once(
                &[format!("{}=={}", package.name, package.version)],
                python,
                None,
            ),
            Ok(Err(why)) => Ok(Err(why)),
            Err(error) => {
                Ok(Err(format!("this host cannot keep its build from changing its folder: {error}")))
            }
        };
        // An overlay leaves a folder that not even its owner may read.
        os::files::remove(scratch.path());
        answer
    }

    fn install_at_once(
        &self,
        requirements: &[String],
        python: &Interpreter,
        target: Option<&Path>,
    ) -> Result<InstallerAnswer> {
        let mut command = self.uv()?;
        // With links, a stage that wrote to a package would change uv's cache, and so the user's other environments.
        command.args(["pip", "install", "--no-deps", "--link-mode", "copy", "--python"]).arg(&python.program);
        if let Some(target) = target {
            command.arg("--target").arg(target);
            if self.wheels.is_none() {
                // The user has not asked for a build, and no digest can be checked before one has run.
                command.arg("--no-build");
            }
        }
        if let Some(folder) = &self.wheels {
            command.args(["--no-index", "--find-links"]).arg(folder);
        }
        command.arg("--").args(requirements);
        run(command)
    }

    /// Returns what to ask uv for, or why there is nothing to ask for.
    fn requirement(&self, package: &LockedPackage) -> Result<String, &'static str> {
        let LockedPackage { name, version, origin, .. } = package;
        match origin.kind {
            OriginKind::Index | OriginKind::Archive | OriginKind::Vcs | OriginKind::Directory => {}
            OriginKind::Conda => return Err("it is a conda package"),
            _ => return Err("no installer put it there"),
        }
        if self.wheels.is_some() || origin.kind == OriginKind::Index {
            return Ok(format!("{name}=={version}"));
        }
        // An index may have a stranger's package under the name of a private one, so none is asked.
        let Some(mut url) = origin.url.clone() else { return Err("its URL was not recorded") };
        if let Some(vcs) = &origin.vcs {
            url = format!("{vcs}+{url}@{}", origin.commit.as_deref().unwrap_or_default());
        }
        if let Some(subdirectory) = &origin.subdirectory {
            url += &format!("#subdirectory={subdirectory}");
        }
        Ok(format!("{name} @ {url}"))
    }

    /// Asks the user's index for the files of `packages`. Returns them as the text of a `pylock.toml`.
    pub(super) fn resolve(
        &self,
        packages: &[&LockedPackage],
        version: Option<&str>,
    ) -> Result<InstallerAnswer> {
        let folder = os::files::temporary_in(&std::env::temp_dir())?;
        let list = folder.path().join("requirements.txt");
        let lines: Vec<_> =
            packages.iter().map(|package| format!("{}=={}", package.name, package.version)).collect();
        fs::write(&list, lines.join("\n")).doing("write", &list)?;
        let answer = folder.path().join("pylock.toml");
        let mut command = self.uv()?;
        // Nothing may be built, since to show a lock needs no consent.
        command.args(["pip", "compile", "--no-deps", "--no-build", "--no-python-downloads"]);
        command.args(version.map(|version| format!("--python-version={version}")));
        command.arg("--output-file").arg(&answer).arg(&list);
        if let Err(why) = run(command)? {
            return Ok(Err(why));
        }
        Ok(Ok(fs::read_to_string(&answer).doing("read", &answer)?))
    }
}

/// Returns a command for the first of these programs that is on PATH.
fn installer(names: &[&'static str]) -> Result<Command> {
    let search_path = os::variable("PATH");
    let found = names.iter().find_map(|name| programs::resolve(name, Path::new("/"), search_path.as_deref()));
    let Some(program) = found else { return Err(PythonError::NoInstaller { program: names[0] }.into()) };
    let mut command = Command::new(program);
    // In the project, uv would read that project's settings.
    command.current_dir("/").stdin(Stdio::null());
    process::die_with_us(&mut command);
    Ok(command)
}

fn run(mut command: Command) -> Result<InstallerAnswer> {
    let output = command.output().doing("start", Path::new(command.get_program()))?;
    signals::check()?;
    if output.status.success() {
        return Ok(Ok(String::from_utf8_lossy(&output.stdout).into_owned()));
    }
    let printed = String::from_utf8_lossy(&output.stderr);
    let mut words = Vec::new();
    // The complaint may be signed as a verdict's reason. It is wrapped, and has lines drawn around it.
    for word in printed.split_whitespace().filter(|word| word.chars().any(|c| c.is_ascii_alphanumeric())) {
        if word.contains("://") {
            let url = word.trim_matches(|c: char| !c.is_ascii_alphanumeric());
            words.push(super::origin::without_credentials(url).unwrap_or_else(|| "a URL".to_owned()));
        } else {
            words.push(word.to_owned());
        }
    }
    Ok(Err(text::abridged(&words.join(" "), LONGEST_COMPLAINT_CHARS)))
}
