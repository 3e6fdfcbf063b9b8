//! Tells the files that belong to a command's environment from those that it has borrowed.
//!
//! The environment is the operating system, the installations that the command's programs come from, and what their
//! packages list. A model that a package has downloaded into its own folder is no part of it.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use super::{Variables, programs::is_python_environment, python};
use crate::{
    base::os::{self, files::entries_of},
    host::python::Interpreter,
};

/// These hold the operating system, apart from [`NOT_SYSTEM`].
#[rustfmt::skip]
pub const SYSTEM_FOLDERS: &[&str] = &[
    "/bin", "/dev", "/etc", "/gnu", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/proc", "/run/nvidia",
    "/run/opengl-driver", "/sbin", "/snap", "/sys", "/usr", "/var/cache/fontconfig", "/var/lib/dpkg",
];

/// Users and their programs put things here, although these lie in the system's folders.
const NOT_SYSTEM: &[&str] = &["/dev/shm", "/usr/local"];

/// Each of these names the top folder of an installation.
const PREFIX_VARIABLES: &[&str] = &["CONDA_PREFIX", "CUDA_HOME", "PYENV_ROOT", "PYTHONHOME", "VIRTUAL_ENV"];

/// Says whether a path belongs to the operating system itself.
pub fn is_operating_system(path: &Path) -> bool {
    let lies_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    lies_in(SYSTEM_FOLDERS) && !lies_in(NOT_SYSTEM)
}

/// Of an installation that is known only because `PATH` leads into it, these folders belong to the environment.
const FOLDERS_OF_PROGRAMS: &[&str] =
    &["bin", "etc", "include", "lib", "lib64", "libexec", "sbin", "share", "shims", "versions"];

/// The installations that one command may use.
#[derive(Default)]
pub struct Installations {
    /// Their folders, and single programs that lie in none.
    places: BTreeSet<PathBuf>,
    /// Folders from which Python imports. Only the files that a package lists there belong to the environment.
    import_folders: BTreeSet<PathBuf>,
    /// The folders that hold the user's work. No folder at or above one of them is an installation.
    working_folders: Vec<PathBuf>,
    /// The files that the packages in a folder list, for each folder that has been asked about.
    listed: RefCell<HashMap<PathBuf, HashSet<PathBuf>>>,
}

impl Installations {
    /// Finds the installations from a command's `variables` and the `programs` that it names. `prefixes` are top
    /// folders that are known already, and `projects` are the paths of its project.
    pub fn find(
        variables: &Variables,
        programs: &[PathBuf],
        prefixes: &[PathBuf],
        projects: &[PathBuf],
    ) -> Self {
        let mut found = Self { working_folders: projects.to_vec(), ..Self::default() };
        found.working_folders.push(std::env::temp_dir());
        if let Some(home) = std::env::home_dir() {
            // These have a `bin` and a `lib` as an installation does, but also the data of all the user's programs.
            found.working_folders.extend([home.clone(), home.join(".local")]);
            found.add(&home.join(".local/lib"));
        }

        let folders_in = |name: &str| variables.get(name).into_iter().flat_map(std::env::split_paths);
        for prefix in
            PREFIX_VARIABLES.iter().flat_map(|name| folders_in(name)).chain(prefixes.iter().cloned())
        {
            found.add_prefix(&prefix);
        }
        for program in programs {
            for name in [program.clone(), program.canonicalize().unwrap_or_default()] {
                found.add(&name);
                found.add_prefix_of(name.parent().unwrap_or(&name));
            }
        }
        for folder in folders_in("PATH") {
            found.add_searched(&folder);
        }
        for folder in folders_in("LD_LIBRARY_PATH") {
            found.add(&folder);
        }
        for folder in folders_in("PYTHONPATH").filter(|folder| folder.is_absolute() && folder.is_dir()) {
            if !found.holds_work(&folder) && has_packages(&folder) {
                found.import_folders.insert(folder);
            }
        }
        found
    }

    /// Adds the installation that a folder of programs belongs to, if it is laid out as one.
    fn add_prefix_of(&mut self, programs: &Path) {
        if let Some(prefix) = prefix_of(programs) {
            self.add(programs);
            self.add_prefix(prefix);
        }
    }

    /// Adds a folder on `PATH`. The folder above it may be a lab's whole share, with its data sets.
    fn add_searched(&mut self, programs: &Path) {
        let Some(prefix) = prefix_of(programs) else { return };
        self.add(programs);
        if is_python_environment(prefix) {
            self.add_prefix(prefix);
        } else if prefix.canonicalize().is_ok_and(|real| !self.holds_work(&real)) {
            for name in FOLDERS_OF_PROGRAMS {
                self.add(&prefix.join(name));
            }
            // pyenv keeps its choice of a version beside its folders.
            self.add(&prefix.join("version"));
            self.add(&prefix.join("pyenv.d"));
            self.add(&prefix.join("plugins"));
        }
    }

    fn add_prefix(&mut self, prefix: &Path) {
        if !self.add(prefix) {
            return;
        }
        // A virtualenv has only a link to its interpreter, which may go by way of other links.
        let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).unwrap_or_default();
        if let Some(base_programs) = os::field(&settings, "home") {
            self.add_prefix_of(Path::new(base_programs));
        }
        if let Some(interpreter) = Interpreter::in_prefix(prefix) {
            self.add_prefix_of(os::files::parent(&interpreter.executable()));
            // A `.pth` file may bring in the packages of another environment.
            for site in interpreter.own_sites().iter().filter(|site| !site.starts_with(prefix)) {
                self.add(site);
            }
        }
    }

    /// Adds a place under its own name and its real one. Returns whether that is news.
    fn add(&mut self, place: &Path) -> bool {
        let Ok(real) = place.canonicalize() else { return false };
        if place.is_relative() || is_operating_system(place) || self.holds_work(&real) {
            return false;
        }
        let is_news = self.places.insert(place.to_owned());
        self.places.insert(real);
        is_news
    }

    fn holds_work(&self, folder: &Path) -> bool {
        self.working_folders.iter().any(|working| working.starts_with(folder))
    }

    /// Returns all places that the command needs to see, besides the system's.
    pub fn places(&self) -> impl Iterator<Item = &Path> {
        self.places.iter().chain(&self.import_folders).map(PathBuf::as_path)
    }

    /// Says whether a file or folder belongs to the environment.
    pub fn contains(&self, path: &Path) -> bool {
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if is_operating_system(&real) {
            return true;
        }
        if let Some(folder) = self.import_folder_around(&real) {
            return real.is_dir() || is_of_installer(&real, folder) || self.is_listed(&real, folder);
        }
        // An installer may link to the files in its cache instead of copying them.
        if let Some(folder) = self.import_folder_around(path) {
            return self.is_listed(path, folder);
        }
        let Some(place) = self.places.iter().rfind(|place| real.starts_with(place)) else {
            return is_shared_library_of_system(&real);
        };
        match real
            .ancestors()
            .take_while(|above| above.starts_with(place))
            .find(|above| is_python_environment(above))
        {
            Some(prefix) => self.is_of_python_environment(&real, prefix),
            None => true,
        }
    }

    /// Says whether a path in a virtualenv or conda environment, and outside its packages' folder, was installed there.
    /// Libraries such as NLTK download their data beside what was.
    fn is_of_python_environment(&self, path: &Path, prefix: &Path) -> bool {
        let inside = path.strip_prefix(prefix).expect("it lies below");
        let is_at_top = inside.components().count() <= 1;
        let is_standard = ["bin", "conda-meta", "etc", "include", "lib", "lib64"]
            .iter()
            .any(|name| inside.starts_with(name));
        if is_at_top || is_standard || path.is_dir() {
            return true;
        }
        let sites = Interpreter::in_prefix(prefix).map(|python| python.own_sites()).unwrap_or_default();
        sites.iter().any(|site| self.is_listed(path, site))
    }

    /// Returns the folder of packages that `path` lies in, if that is one of the command's own.
    fn import_folder_around<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        // A package may have such a folder inside itself, so the outermost counts.
        let is_import_folder =
            |folder: &&Path| is_named_as_site(folder) || self.import_folders.contains(*folder);
        let folder = path.ancestors().filter(is_import_folder).last()?;
        // Debian's own Python also looks below `/usr/local`, whatever its variables are.
        let is_known =
            folder.starts_with("/usr/local") || self.places().any(|place| folder.starts_with(place));
        if is_known { Some(folder) } else { None }
    }

    fn is_listed(&self, file: &Path, import_folder: &Path) -> bool {
        let mut listed = self.listed.borrow_mut();
        listed.entry(import_folder.to_owned()).or_insert_with(|| listed_files(import_folder)).contains(file)
    }
}

/// Returns the folder above a folder of programs, if the two are laid out as an installation.
fn prefix_of(programs: &Path) -> Option<&Path> {
    let prefix = programs.parent()?;
    let has_libraries = ["lib", "lib64", "libexec", "versions"].iter().any(|name| prefix.join(name).is_dir());
    let is_of_programs = ["bin", "sbin", "shims"].iter().any(|name| programs.ends_with(name));
    if has_libraries && is_of_programs { Some(prefix) } else { None }
}

/// Says whether a folder has the name under which Python's installers keep packages.
pub fn is_named_as_site(folder: &Path) -> bool {
    folder.ends_with("site-packages") || folder.ends_with("dist-packages")
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|extension| extensions.iter().any(|known| extension == *known))
}

fn has_packages(folder: &Path) -> bool {
    entries_of(folder).iter().any(|entry| has_extension(entry, &["dist-info"]))
}

/// Says whether a file among packages is bytecode, or was written by an installer or by the maker of a virtualenv.
fn is_of_installer(file: &Path, import_folder: &Path) -> bool {
    let is_metadata = file.ancestors().any(|above| has_extension(above, &["dist-info", "egg-info", "egg"]));
    // Further down, a `.pth` file has PyTorch's weights.
    let is_path_file = file.parent() == Some(import_folder) && has_extension(file, &["pth", "egg-link"]);
    is_metadata || is_path_file || has_extension(file, &["pyc"]) || file.ends_with("_virtualenv.py")
}

/// The loader also looks in folders that only the system's settings name.
fn is_shared_library_of_system(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_library = name.ends_with(".so") || name.contains(".so.");
    is_library && (file.starts_with("/usr/local") || file.starts_with("/opt"))
}

/// Returns the files that pip, uv, setuptools or conda have installed into a folder of packages.
fn listed_files(import_folder: &Path) -> HashSet<PathBuf> {
    let mut files = HashSet::new();
    for entry in entries_of(import_folder) {
        for name in python::paths_in_record(&fs::read(entry.join("RECORD")).unwrap_or_default()) {
            let file = import_folder.join(&name);
            // Scripts and data lie outside the folder of packages.
            files.insert(if name.starts_with("../") { os::files::real_place(&file) } else { file });
        }
        // The names in this older list start from the list's own folder.
        let older_list = fs::read_to_string(entry.join("installed-files.txt")).unwrap_or_default();
        files.extend(
            older_list.lines().filter_map(|name| Some(import_folder.join(name.strip_prefix("../")?))),
        );
    }

    // The folder of packages is `lib/python3.N/site-packages` in its prefix.
    let Some(prefix) = import_folder.ancestors().nth(3) else { return files };
    for entry in entries_of(&prefix.join("conda-meta")) {
        #[derive(serde::Deserialize)]
        struct CondaFileList {
            files: Vec<PathBuf>,
        }
        if let Ok(list) = serde_json::from_slice::<CondaFileList>(&fs::read(entry).unwrap_or_default()) {
            files.extend(list.files.iter().map(|name| prefix.join(name)));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::os::files;

    #[test]
    fn only_what_a_package_lists_belongs_to_a_virtualenv() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        let write = |name: &str, text: &str| {
            let path = top.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            path
        };
        let site = "venv/lib/python3.12/site-packages";
        write(
            &format!("{site}/a-1.dist-info/RECORD"),
            "../../../share/table,,\na/code.py,,\n\"a/x,y.txt\",,\n",
        );
        let python = write("venv/bin/python", "");
        write("venv/pyvenv.cfg", "version = 3.12.1");
        write("lab/lib/any.so", "");
        let searched = Variables::from([(
            "PATH".to_owned(),
            files::parent(&write("lab/bin/any", "")).display().to_string(),
        )]);
        write("other/site-packages/m-1.dist-info/RECORD", "m.py,,\n");
        let tool = write("work/bin/tool", "");
        write("work/lib/data", "");
        let installations =
            Installations::find(&searched, &[python, tool.clone()], &[], &[top.join("work/p")]);

        for name in ["a/code.py", "a/x,y.txt", "a/__pycache__/code.pyc", "a-1.dist-info/METADATA"] {
            assert!(installations.contains(&write(&format!("{site}/{name}"), "")), "{name}");
        }
        assert!(installations.contains(&tool) && installations.contains(&write("venv/share/table", "")));
        assert!(installations.contains(Path::new("/etc/passwd")));
        assert!(installations.contains(&top.join("lab/lib/any.so")));
        let downloaded = format!("{site}/a/weights.pth");
        for name in [
            &downloaded,
            "venv/nltk_data/punkt",
            "lab/data/a.csv",
            "other/site-packages/m.py",
            "work/lib/data",
            "elsewhere.so",
        ] {
            assert!(!installations.contains(&write(name, "")), "{name}");
        }
        assert!(!installations.contains(Path::new("/dev/shm/table")));
    }
}
