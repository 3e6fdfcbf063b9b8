//! What a passed replay does not show, and a reader might think that it does.

use stagelog_replay::history::{Stage, State, Success};

use crate::{
    base::text,
    kinds,
    stage::{RunOptions, Workspace},
    store::objects::Objects,
};

/// `stages` are those that the user expects `runs` to cover.
pub fn caveats(runs: &[Success], stages: &[Stage], live: &Workspace, objects: &Objects) -> Vec<String> {
    let never = stages.iter().filter(|stage| !stage.retired && stage.success.is_none());
    let mut caveats: Vec<_> =
        never.map(|stage| format!("{} has never succeeded, so it was not replayed", stage.name)).collect();
    let failed = stages
        .iter()
        .filter(|stage| !stage.retired && stage.success.is_some() && stage.attempt.state != State::Finished);
    caveats.extend(failed.map(|stage| {
        format!("the latest run of {} did not succeed, so an earlier one was replayed", stage.name)
    }));
    caveats.extend(
        stages
            .iter()
            .filter(|stage| !stage.retired)
            .flat_map(Stage::loosened)
            .map(|change| change.to_string()),
    );
    for run in runs {
        caveats.extend(
            changed_places(run, live)
                .into_iter()
                .map(|change| format!("the project's copy is not the recorded one: {change}")),
        );
        for output in &run.finished.outputs {
            let mut later =
                runs.iter().filter(|other| other.index > run.index).flat_map(|other| &other.finished.outputs);
            if later.any(|other| other.path == output.path) {
                continue;
            }
            let readers = runs.iter().filter(|reader| {
                let mut inputs = reader.started.inputs.iter();
                reader.index != run.index
                    && reader.spec().exclude == run.spec().exclude
                    && inputs.any(|input| input.path == output.path && !input.is_same_as(output))
            });
            caveats.extend(readers.map(|reader| {
                format!("{} read another {} than {} wrote", reader.name, output.path, run.name)
            }));

            let is_here = live.locate(&output.path).exists();
            if let Ok(changes @ [_, ..]) = live.changes(run.spec(), output, objects).as_deref()
                && is_here
            {
                caveats.push(format!(
                    "the project's copy is not the recorded one: {}",
                    text::some_of(changes, 3)
                ));
            }
        }
    }
    caveats
}

/// What has become of the places that a stage wrote besides its outputs, if they are here.
fn changed_places(run: &Success, live: &Workspace) -> Vec<String> {
    let Ok(kind) = kinds::recorded(run.spec()) else { return Vec::new() };
    let declaration = kind.declaration();
    let places = declaration.also_writes.paths(run.spec()).unwrap_or_default();
    let are_here = places.iter().any(|path| live.locate(path).exists());
    match declaration.recheck {
        Some(hook) if are_here => hook.recheck(run, live, &RunOptions::default()).unwrap_or_default(),
        _ => Vec::new(),
    }
}
