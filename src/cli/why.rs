//! `stagelog why`.

use ledger_schema::Digest;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{
    audit::{ancestry::RunArchive, audited},
    base::{error::Result, json::sorted, notice, project::working_folder, text},
    stage::Workspace,
    store::keys,
    views::{
        lineage,
        lineage::{LineageEdge, LineageGraph, LineageNode, LineageSubject, SubjectSearch},
        present::PresentFiles,
    },
};

/// Show where a file came from, or all that it reached
///
/// Only events whose signatures hold are believed. The walk goes by digests, back to sources, images and signers.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  stagelog why model.pt\n  stagelog why --reverse data/raw.csv --mermaid")]
pub struct WhyArgs {
    /// A file, a folder, an installed model, an image's name, or the start of a digest
    #[arg(value_name = "PATH|DIGEST")]
    subject: String,
    /// List what was made from it instead, installed models included
    #[arg(long)]
    reverse: bool,
    /// Print a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    mermaid: bool,
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
}

/// What `stagelog why --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct WhyOutput<'a> {
    /// The digest of the version that the graph is about.
    digest: Digest,
    /// The edges of the graph.
    edges: Vec<LineageEdge>,
    /// The nodes of the graph. The first is what was asked about.
    #[serde(serialize_with = "sorted")]
    nodes: &'a [LineageNode],
    /// The path or name of what was asked about.
    path: &'a str,
    /// Whether a path was asked about, and this version is the one that stands there.
    present: bool,
}

impl WhyArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let folder_in_project = project.name_of(&working_folder()?)?;
        let name = project.name(&folder_in_project, &self.subject)?;
        let founder = self.trust.as_deref().map(keys::trusted).transpose()?;
        let workspace = Workspace::live(&project, &ledger);
        let present = PresentFiles::of(&workspace);
        // Whatever fails on the short way fails on the long one too, which says it better.
        if !self.reverse
            && founder.is_none()
            && let Ok(Some((runs, subject))) = lineage::output_as_written(&ledger, &present, &name)
        {
            self.print(&subject, &lineage::ancestry(&runs, &subject), common.json);
            return Ok(Exit::Success);
        }

        let (_, runs) = audited::runs(&ledger, founder)?;
        // The warning about folders that cannot be listed comes first, since it may explain a failed search.
        runs.links()?;
        let search = SubjectSearch { runs: &runs, present: &present };
        let subject = search.find(&self.subject, &name)?;
        if self.reverse {
            let graph = lineage::reach_among(&runs, &subject)?;
            self.print(&subject, &graph, common.json);
            note_limits_of_reach(&subject, &graph, &runs)?;
        } else {
            self.print(&subject, &lineage::ancestry_among(&runs, &subject)?, common.json);
        }
        Ok(Exit::Success)
    }

    fn print(&self, subject: &LineageSubject, graph: &LineageGraph, json: bool) {
        if json {
            let edges = graph.edges.iter().copied().collect();
            terminal::json(&WhyOutput {
                digest: subject.digest,
                edges,
                nodes: &graph.nodes,
                path: &subject.path,
                present: subject.is_there,
            });
            return;
        }
        let lines = if self.mermaid { lineage::mermaid(graph) } else { lineage::tree(graph) };
        for line in lines {
            terminal::line(line);
        }
    }
}

/// Reminds the user that the graph is about one version only, since another may have reached more.
fn note_limits_of_reach(subject: &LineageSubject, graph: &LineageGraph, runs: &RunArchive) -> Result<()> {
    if graph.edges.is_empty() {
        notice::note("no successful run has read this version");
    }
    let others: Vec<_> = subject.other_versions(runs)?.iter().map(|digest| format!("{digest:.12}")).collect();
    if !others.is_empty() {
        notice::note(format_args!(
            "{} has had other versions, which you can name by digest: {}",
            subject.path,
            text::some_of(&others, 10)
        ));
    }
    Ok(())
}
