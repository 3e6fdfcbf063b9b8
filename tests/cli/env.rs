//! The lock of a stage's Python environment, and the replays that choose or rebuild that environment.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python};

const RECORD: &str = "stagelog record train --out o -- $SANDBOX/venv/bin/python -B train.py";
const REBUILD: &str = "stagelog replay --rebuild --wheels ../wheels";
/// Leaves no virtualenv on PATH, and one Python that belongs to none.
const ONLY_SYSTEM_PYTHON: &str = r#"mkdir -p ../system; ln -sf "$(realpath "$(command -v python)")" ../system/python3
    PATH=$(dirname "$(command -v stagelog)"):$SANDBOX/system:/usr/bin:/bin"#;

/// Has wheels of `alpha` and `beta` in two versions, a virtualenv with the first of each, and a script that writes
/// what `alpha` holds.
fn project() -> Option<Sandbox> {
    let mut sandbox = has_python().then(Sandbox::new)?;
    let cache = sandbox.root().join("cache").display().to_string();
    sandbox.variables.extend([("STAGELOG_CACHE", cache), ("UV_OFFLINE", "1".to_owned())]);
    sandbox.variables.push(("CONDA_PKGS_DIRS", sandbox.root().join("archives").display().to_string()));
    sandbox.ok(r#"for name in alpha beta; do for version in 1 2; do
            python -S $ORACLES/toy_wheel.py ../wheels $name $version "N = $version"
        done; done
        make-venv ../venv alpha==1 beta==1; ln -s $SANDBOX/venv/lib/*/site-packages ../site"#);
    sandbox.write("train.py", "import alpha, beta\nopen('o', 'w').write(str(alpha.N))");
    Some(sandbox)
}

fn locked(sandbox: &Sandbox, stage: &str, name: &str) -> Value {
    let shown = sandbox.json(&format!("stagelog env show {stage} --json"));
    let packages = shown["lock"]["packages"].as_array().unwrap();
    packages.iter().find(|package| package["name"] == name).cloned().unwrap_or_default()
}

#[test]
fn pip_and_uv_give_one_digest_at_any_path() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!(
        "{RECORD}; make-venv '../by pip'
        python -m pip -q --python '../by pip/bin/python' install --no-index ../wheels/*-1-*.whl
        stagelog record other --out o -- '../by pip/bin/python' train.py"
    ));
    let [by_uv, by_pip] = ["train", "other"].map(|stage| locked(&sandbox, stage, "alpha"));
    assert!(by_uv["files"].is_string());
    assert_eq!(by_uv["files"], by_pip["files"]);
    assert_ne!(by_uv["files"], locked(&sandbox, "train", "beta")["files"]);
    assert_eq!([&by_uv["origin"]["kind"], &by_pip["origin"]["kind"]], ["index", "archive"]);
}

#[test]
fn origins_are_locked_without_credentials_and_a_dirty_tree_is_noted() {
    let Some(sandbox) = project() else { return };
    let url = "https://me:hunter2@lab.example/beta.git?token=hunter2";
    let direct = json!({"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}});
    sandbox.write("../site/beta-1.dist-info/direct_url.json", direct.to_string());
    sandbox.write("../site/paths.pth", "/some/source\n");
    sandbox.write("../site/hook.pth", "import os\n");
    sandbox.ok(&format!(
        "git init -q; git add train.py; git -c user.name=a -c user.email=a@b commit -qm a; {RECORD}"
    ));
    assert_eq!(sandbox.json("stagelog env show train --json")["git_dirty"], false);
    sandbox.expect(&format!("echo >> train.py; {RECORD}; stagelog env show train"), 0, "(dirty)");

    sandbox.expect("stagelog env show train", 0, "git+https://lab.example/beta.git@abc");
    sandbox.ok("fails 1 grep -r hunter2 .stagelog");
    assert_eq!(locked(&sandbox, "train", "paths.pth")["origin"]["import_paths"], json!(["/some/source"]));
    assert_eq!(locked(&sandbox, "train", "hook.pth")["origin"]["kind"], "unlisted");
    let pylock = sandbox.expect("stagelog env show train --format pylock", 0, "commit-id = \"abc\"");
    pylock.says("no place for hook.pth").says("it names no wheel of alpha 1");
    sandbox.expect("stagelog env show train --format conda", 3, "has no conda packages");
    sandbox.expect("stagelog record plain --out p -- touch p; stagelog env show plain", 3, "has no lock");
}

#[test]
fn uv_installs_the_pylock_and_the_lock_is_kept_like_any_object() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!(
        "{RECORD}; stagelog gc --keep-runs 1 --keep-within 0s
        stagelog env show train --format pylock --wheels ../wheels > ../pylock.toml
        make-venv ../again; uv -q pip install --python ../again -r ../pylock.toml"
    ));
    assert_eq!(sandbox.ok("../again/bin/alpha"), "1\n");

    let started = sandbox.last("stage.started");
    let (folder, name) = started["environment"]["python"]["lock"]["digest"].as_str().unwrap().split_at(2);
    sandbox.ok(&format!("chmod u+w .stagelog/objects/{folder}/{name}"));
    sandbox.damage(&format!(".stagelog/objects/{folder}/{name}"));
    sandbox.run("stagelog verify --objects").exits(4);
    sandbox.run(REBUILD).exits(4);
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!("{RECORD}; ../venv/bin/python train.py; ls ../cache/digests/*.json"));
    assert_eq!(sandbox.ok("stagelog status"), "up-to-date train\n");
    sandbox.ok("cd ../site/alpha; cp -p __init__.py $TMPDIR/old; sed s/1/7/ $TMPDIR/old > __init__.py
        touch -r $TMPDIR/old __init__.py; touch ../beta/extra.py");
    let stage = &sandbox.json("stagelog status --json")["stages"][0];
    assert_eq!(stage["state"], "up-to-date");
    assert_eq!(stage["environment_changes"], json!(["alpha 1 has other files", "beta was added"]));
}

#[test]
fn a_changed_environment_makes_only_a_stage_that_tracks_it_stale() {
    let Some(sandbox) = project() else { return };
    sandbox.write(
        "stagelog.toml",
        "track_environment = true
        stage.tracked = { run = 'python -c 1' }
        stage.loose = { run = 'python -c 2', track_environment = false }",
    );
    let outcomes = |venv: &str| {
        sandbox.run(&format!("PATH=$SANDBOX/{venv}/bin:$PATH stagelog run --json")).exits(0).stages("outcome")
    };
    sandbox.ok("make-venv ../same alpha==1 beta==1; make-venv ../newer alpha==2 beta==1");
    assert_eq!(outcomes("venv"), "tracked:ran loose:ran");
    assert_eq!(outcomes("same"), "tracked:up-to-date loose:up-to-date");
    let status = "PATH=$SANDBOX/newer/bin:$PATH stagelog status loose";
    sandbox.expect(status, 0, "its environment changed: alpha 1 is now 2");
    assert_eq!(outcomes("newer"), "tracked:ran loose:up-to-date");
}

#[test]
fn the_right_packages_at_another_path_replay_identically_however_python_is_started() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!(
        r#"{RECORD}; echo 'python -B train.py' > train.sh; make-venv .venv alpha==1 beta==1
        stagelog record inside --out o -- .venv/bin/python -B train.py
        stagelog record beside --out o -- ../venv/bin/python -B train.py
        (PATH=$SANDBOX/venv/bin:$PATH; export VIRTUAL_ENV=$SANDBOX/venv
        stagelog record declared --env PATH --out o -- python -B train.py
        stagelog record script --in train.py --out o -- sh train.sh
        stagelog record launcher --out o -- sh -c 'alpha > o')
        rm -r ../venv .venv; make-venv ../elsewhere alpha==1 beta==1"#
    ));
    let replay = |script: &str, source: &str| {
        let ended = sandbox.run(&format!("{script} --json")).exits(0);
        for stage in ended.json()["stages"].as_array().unwrap() {
            assert_eq!([&stage["verdict"], &stage["python"]["source"]], ["identical", source], "{stage}");
            assert_eq!(stage["python"]["changes"], json!([]));
        }
    };
    replay("stagelog replay --python ../elsewhere/bin/python", "given");
    replay("VIRTUAL_ENV=$SANDBOX/elsewhere stagelog replay", "active");
    replay("make-venv own alpha==1 beta==1; stagelog replay", "project");
    let signed = sandbox.last("stage.replayed");
    assert!(signed["environment"]["python"]["prefix"].as_str().unwrap().ends_with("/project/own"));
    sandbox.expect("stagelog replay --python ../wheels", 2, "is neither a Python nor a folder with one");
}

#[test]
fn the_systems_python_is_never_taken_by_accident() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!(
        r#"{RECORD}; echo 'python3 -B train.py 2> /dev/null; touch o' > train.sh
        PATH=$SANDBOX/venv/bin:$PATH; export VIRTUAL_ENV=$SANDBOX/venv
        stagelog record script --in train.py --out o -- sh train.sh
        stagelog record plain --out p -- touch p
        rm -r ../venv"#
    ));
    let ended = sandbox.run(&format!("{ONLY_SYSTEM_PYTHON}; stagelog replay --json")).exits(3);
    assert_eq!(ended.stages("verdict"), "train:not-replayable script:not-replayable plain:identical");
    ended.says("no other is active or in the project; missing: alpha 1, beta 1");

    let asked = format!("{ONLY_SYSTEM_PYTHON}; stagelog replay train --python python3");
    let ended = sandbox.expect(&asked, 3, "from --python");
    assert_eq!(ended.stdout.lines().nth(1).unwrap().trim(), "missing: alpha 1, beta 1");
}

#[test]
fn a_stranger_rebuilds_only_with_consent_and_gets_editable_sources_from_the_record() {
    let Some(sandbox) = project() else { return };
    sandbox.write("src/own.py", "N = 5");
    sandbox.write("../site/own-3.dist-info/RECORD", "own.pth,,\n");
    sandbox.write(
        "../site/own-3.dist-info/direct_url.json",
        r#"{"url":"file:///p","dir_info":{"editable":true}}"#,
    );
    sandbox.append("train.py", "\nimport own; open('p', 'w').write(str(own.N))");
    sandbox.ok("echo $PWD/src > ../site/own.pth
        stagelog record train --in src --out o --out p -- $SANDBOX/venv/bin/python -B train.py
        stagelog export ../export; stagelog key show > ../founder.key
        rm -r ../venv src; mkdir ../auditor");
    let replay = format!("cd ../auditor; {REBUILD} --key none.pem --from ../export --trust ../founder.key");
    sandbox.expect(&replay, 3, "signed by someone else's key");
    assert!(!sandbox.has("../cache/environments"));
    sandbox.expect(&format!("{replay} --allow-commands"), 0, "rebuilt and checked").says("identical");
}

#[test]
fn a_stranger_replays_from_a_url_in_a_rebuilt_environment_under_a_seal() {
    let Some(sandbox) = project().filter(Sandbox::has_namespaces) else { return };
    sandbox.ok(&format!("{RECORD}; stagelog export ../export; stagelog key show > ../founder.key"));
    sandbox.ok("rm -r ../venv train.py; mkdir ../auditor");
    let (_server, url) = sandbox.host("../export");
    let flags = format!("--sealed --from {url} --trust ../founder.key --allow-commands");
    sandbox.expect(
        &format!("cd ../auditor; HOME=$PWD; {REBUILD} {flags}"),
        0,
        "identical      train (sealed)",
    );
}

#[test]
fn a_cached_environment_that_was_changed_is_built_again() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!("{RECORD}; rm -r ../venv; {REBUILD}; mkdir ../none"));
    let from_cache = "stagelog replay --rebuild --wheels ../none";
    sandbox.ok(from_cache);
    sandbox.ok("echo >> $(echo ../cache/environments/*/lib/*/site-packages/beta/__init__.py)");
    sandbox.expect(from_cache, 3, "beta 1 cannot be had");
    sandbox.expect(REBUILD, 0, "identical");
}

#[test]
fn a_rebuild_names_each_package_that_is_absent_or_has_other_files() {
    let Some(sandbox) = project() else { return };
    sandbox.write("../site/copied.py", "");
    sandbox
        .ok(&format!("{RECORD}; rm ../wheels/*; python $ORACLES/toy_wheel.py ../wheels alpha 1 'N = 1 + 0'"));
    let ended = sandbox.expect(REBUILD, 3, "alpha 1 has other files");
    ended.says("beta 1 cannot be had").says("copied.py is missing");
    sandbox.expect("stagelog replay --rebuild --wheels absent", 2, "absent is not a folder");
}

/// Puts a conda package with one file among the wheels. `archive` is its `NAME-VERSION-BUILD`.
fn conda_package(sandbox: &Sandbox, archive: &str, path: &str, text: &str) {
    let [name, version, build] = archive.split('-').collect::<Vec<_>>()[..] else { panic!("{archive}") };
    let index =
        json!({"name": name, "version": version, "build": build, "build_number": 0, "subdir": "linux-64"});
    let file = json!({"_path": path, "path_type": "hardlink", "file_mode": "text", "size_in_bytes": text.len(),
        "prefix_placeholder": "/placeholder/prefix", "sha256": ledger_schema::Digest::of(text)});
    sandbox.write(&format!("../{archive}/{path}"), text);
    sandbox.write(&format!("../{archive}/info/index.json"), index.to_string());
    sandbox.write(
        &format!("../{archive}/info/paths.json"),
        json!({"paths_version": 1, "paths": [file]}).to_string(),
    );
    sandbox
        .ok(&format!("cd ../{archive}; chmod +x {path}; tar -cjf ../wheels/{archive}.tar.bz2 info {path}"));
}

/// Makes the environment `../conda` anew, from these archives.
fn conda_environment(sandbox: &Sandbox, archives: &str) {
    sandbox.ok(&format!(
        "(echo @EXPLICIT; printf \"file://$SANDBOX/wheels/%s.tar.bz2\\n\" {archives}) > ../list.txt
        rm -rf ../conda; micromamba create -qy --offline --prefix $SANDBOX/conda --file ../list.txt"
    ));
}

/// Returns the name and the pin of each cause that `--vary` finds, and why it left any package out.
fn blamed_packages(sandbox: &Sandbox, flags: &str) -> Value {
    let ended = sandbox.run(&format!("stagelog replay --vary --error-rate 0.25 --json {flags}")).exits(1);
    let vary = &ended.json()["stages"][0]["vary"];
    let mut found = Vec::new();
    for cause in vary["causes"].as_array().unwrap() {
        found.push(json!([cause["name"], cause["pin"], cause["pin_tried"]]));
    }
    for unvaried in vary["not_varied"].as_array().unwrap() {
        if unvaried["factor"] == "package" {
            found.push(unvaried["reason"].clone());
        }
    }
    found.into()
}

#[test]
fn vary_names_just_the_conda_packages_to_blame() {
    let Some(sandbox) = project().filter(|sandbox| sandbox.finds("micromamba")) else { return };
    // This Python finds its libraries by the prefix that conda has written into it, and by no search path.
    let python = "#!/bin/sh\ncd /placeholder/prefix/lib; (cat blas; ls -d plugins) > $OLDPWD/o; true\n";
    conda_package(&sandbox, "python-1-0", "bin/python", python);
    for (archive, path) in [
        ("blas-1-old", "lib/blas"),
        ("blas-1-new", "lib/blas"),
        ("idle-1-0", "lib/idle"),
        ("idle-2-0", "lib/idle"),
        ("lost-1-0", "lib/lost"),
        ("plugin-1-0", "lib/plugins/one"),
    ] {
        conda_package(&sandbox, archive, path, archive);
    }
    conda_environment(&sandbox, "python-1-0 blas-1-old idle-1-0 lost-1-0");
    sandbox.ok("stagelog record train --out o -- $SANDBOX/conda/bin/python");

    // One recorded package can now be had only with other files.
    sandbox.ok("rm -r ../archives");
    conda_package(&sandbox, "lost-1-0", "lib/lost", "other files");
    // Each half of the cure is needed: another build of one package, and the removal of another.
    conda_environment(&sandbox, "python-1-0 blas-1-new idle-2-0 plugin-1-0");
    let listing = "find ../conda -printf '%p %n %C@\\n' | sort";
    let before = sandbox.ok(listing);
    let found = blamed_packages(&sandbox, "--wheels ../wheels");
    assert_eq!(found[0], json!(["blas", "install blas=1=old", true]), "{found}");
    assert_eq!(found[1], json!(["plugin", "uninstall plugin", true]), "{found}");
    assert!(found[2].as_str().unwrap().starts_with("lost 1 can") && found[3].is_null(), "{found}");
    assert_eq!(sandbox.ok(listing), before);
}

/// This downloads two Pythons' worth of packages from conda-forge, and so runs only with `STAGELOG_LONG` set.
#[test]
fn vary_tells_a_native_library_of_conda_forge_from_its_python_packages() {
    let Some(sandbox) = project().filter(|sandbox| sandbox.finds("micromamba")) else { return };
    if std::env::var_os("STAGELOG_LONG").is_none() {
        return;
    }
    let create = "rm -rf ../conda; micromamba create -qy -p $SANDBOX/conda -c conda-forge python=3.12";
    sandbox.write(
        "train.py",
        "import idna, six, zlib\nprint(zlib.ZLIB_RUNTIME_VERSION, six.__version__, file=open('o', 'w'))",
    );
    sandbox.ok(&format!(
        "{create} libzlib=1.2.13=h4ab18f5_6 six=1.16.0=pyhd8ed1ab_1 idna=3.7
        stagelog record train --out o -- $SANDBOX/conda/bin/python -B train.py
        {create} libzlib=1.3.1 six=1.17 idna=3.10"
    ));
    let found = blamed_packages(&sandbox, "");
    let pins = [["libzlib", "install libzlib=1.2.13=h4ab18f5_6"], ["six", "install six=1.16.0=pyhd8ed1ab_1"]];
    assert_eq!(found, json!(pins.map(|[name, pin]| json!([name, pin, true]))));
}

#[test]
fn a_conda_environment_is_rebuilt_at_another_prefix() {
    let Some(sandbox) = project() else { return };
    if !sandbox.finds("micromamba") {
        return;
    }
    // The package stands in for Python, and has its prefix written into one file.
    conda_package(&sandbox, "toy-1-0", "bin/python", "#!/bin/sh\n# /placeholder/prefix\necho 1 > o\n");
    conda_environment(&sandbox, "toy-1-0");
    sandbox.ok("grep $SANDBOX/conda ../conda/bin/python");
    sandbox.ok("stagelog record train --out o -- $SANDBOX/conda/bin/python; rm -r ../conda");
    sandbox.expect("stagelog env show train --format conda", 0, "@EXPLICIT\nfile://");
    sandbox.expect(REBUILD, 0, "identical");
    sandbox.ok("grep $SANDBOX/cache/environments ../cache/environments/*/bin/python");
}

#[test]
fn vary_names_the_one_package_to_blame() {
    let Some(sandbox) = project() else { return };
    sandbox.ok(&format!(
        "{RECORD}; rm -r ../venv; python $ORACLES/toy_wheel.py ../wheels gamma 1 'N = 1'
        make-venv ../venv alpha==2 beta==2 gamma"
    ));
    let ended = sandbox.run("stagelog replay --vary --error-rate 0.05 --wheels ../wheels --json").exits(1);
    let vary = &ended.json()["stages"][0]["vary"];
    let causes = vary["causes"].as_array().unwrap();
    assert_eq!(causes.len(), 1, "{vary}");
    assert_eq!([&causes[0]["cause"], &causes[0]["name"]], ["package", "alpha"]);
    assert_eq!(vary["unexplained"], false);
    assert_eq!(sandbox.last("stage.replayed")["causes"][0]["pin"], "install alpha==1");
}

#[test]
fn vary_blames_an_added_package_for_a_failure_and_says_what_it_could_not_have() {
    let Some(sandbox) = project() else { return };
    sandbox.append("train.py", "\ntry:\n import gamma\n raise KeyError\nexcept ImportError:\n pass");
    sandbox.ok(&format!(
        "{RECORD}; rm -r ../venv ../wheels/beta-1-*; python $ORACLES/toy_wheel.py ../wheels gamma 1 'N = 1'
        make-venv ../venv alpha==1 beta==2 gamma"
    ));
    let ended =
        sandbox.expect("stagelog replay --vary --error-rate 0.05 --wheels ../wheels", 1, "uninstall gamma");
    ended.says("package: beta 1 cannot be had");
}

/// A build backend that leaves a folder among its sources, as setuptools does.
const BACKEND: &str = "
import glob, os, shutil
def build_wheel(folder, *_, **__):
    os.makedirs('build', exist_ok=True)
    return os.path.basename(shutil.copy(glob.glob('*.whl')[0], folder))
";

#[test]
fn a_package_is_rebuilt_from_its_folder_without_a_change_to_that() {
    let Some(sandbox) = project().filter(Sandbox::has_namespaces) else { return };
    sandbox.write("../source/backend.py", BACKEND);
    sandbox.write(
        "../source/pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
    );
    sandbox.edit("train.py", ", beta", "");
    sandbox.ok("cp ../wheels/alpha-1-* ../source; rm -r ../venv; make-venv ../venv ../source");
    sandbox.ok(&format!("{RECORD}; rm -r ../venv ../source/build"));
    sandbox.expect("stagelog replay --rebuild", 0, "identical");
    assert!(!sandbox.has("../source/build"));
}

#[test]
fn a_uv_project_is_locked_and_uv_installs_nothing_in_a_replay() {
    let Some(sandbox) = project() else { return };
    let settings = "[project]\nname = 'p'\nversion = '1'\ndependencies = ['alpha==1', 'beta==1']";
    let wheels = sandbox.root().join("wheels");
    sandbox.write(
        "pyproject.toml",
        format!("{settings}\n[tool.uv]\nno-index = true\nfind-links = [{wheels:?}]"),
    );
    let record = "stagelog record train --in pyproject.toml --out o -- uv run python -B train.py";
    sandbox.expect(record, 0, "its packages are not locked");
    sandbox.expect(REBUILD, 3, "not-replayable");

    sandbox.ok(record);
    assert_eq!(locked(&sandbox, "train", "alpha")["version"], "1");
    let uv = "mkdir ../uv; cp $(command -v uv) ../uv; rm -r .venv";
    sandbox.expect(
        &format!("{uv}; {ONLY_SYSTEM_PYTHON}; PATH=$PATH:$SANDBOX/uv stagelog replay"),
        3,
        "missing: alpha 1",
    );
    sandbox.expect(
        "make-venv ../other alpha==1 beta==2; stagelog replay --python ../other",
        0,
        "beta 1 is now 2",
    );
    sandbox.expect(REBUILD, 0, "identical");
}
