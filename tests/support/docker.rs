//! A base image of a test's own, on the real Docker engine.

use std::process::Command;

use super::{parts, sandbox::Sandbox};

/// It goes when dropped, with every image that was built on it.
pub struct Base {
    /// Also the value of a label, which its containers and descendants inherit.
    pub tag: String,
}

impl Base {
    pub fn import() -> Option<Self> {
        let has_engine =
            Command::new("docker").arg("version").output().is_ok_and(|output| output.status.success());
        let base = parts::require("a Docker engine", has_engine)
            .then(|| Self { tag: format!("stagelog-test-{:016x}", getrandom::u64().unwrap()) })?;
        base.move_tag();
        Some(base)
    }

    /// Gives the tag to a new image, and returns its id.
    pub fn move_tag(&self) -> String {
        let script = parts::checkout().join("examples/inference/import-base");
        output(Command::new(script).args([&self.tag, "--change", &format!("LABEL test={}", self.tag)]))
    }

    pub fn id(&self) -> String {
        output(Command::new("docker").args(["image", "inspect", "--format", "{{.Id}}", &self.tag]))
    }

    /// Puts a stage `base` that pins this image before the pipeline, and the tag in place of `$TAG`.
    pub fn pin_in(&self, sandbox: &Sandbox) {
        let pipeline =
            format!("[stage.base]\nkind = 'image'\nref = '$TAG'\n{}", sandbox.read("stagelog.toml"));
        sandbox.write("stagelog.toml", pipeline.replace("$TAG", &self.tag));
    }

    /// A project whose pipeline starts with the stage `base`.
    pub fn with_pipeline(toml: &str) -> Option<(Self, Sandbox)> {
        let base = Self::import()?;
        let sandbox = Sandbox::with_pipeline(toml);
        base.pin_in(&sandbox);
        Some((base, sandbox))
    }

    /// The ids of its containers, running or not.
    pub fn containers(&self) -> String {
        self.list(&["ps", "--all"])
    }

    pub fn running(&self) -> String {
        self.list(&["ps"])
    }

    pub fn images(&self) -> String {
        self.list(&["images"])
    }

    /// Sorted, because the engine lists those of one second in any order.
    fn list(&self, command: &[&str]) -> String {
        let filter = format!("label=test={}", self.tag);
        let listed = output(Command::new("docker").args(command).args(["--quiet", "--filter", &filter]));
        let mut ids: Vec<_> = listed.lines().collect();
        ids.sort_unstable();
        ids.join("\n")
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        for (remove, ids) in [("rm", self.containers()), ("rmi", self.images())] {
            let _ = Command::new("docker").args([remove, "--force"]).args(ids.lines()).output();
        }
    }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
