use serde_json::json;

use super::{CommonOptions, common, terminal};
use crate::{
    audit::audited,
    base::{
        error::{Exit, Result},
        notice,
        project::working_folder,
        text,
    },
    store::keys,
    views::{lineage, lineage::Subject},
};

/// Show where a file came from, or all that it reached
///
/// The ledger is verified first. The walk goes by digests, back to sources, images and signers.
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

impl WhyArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let name = project.name(&project.name_of(&working_folder()?)?, &self.subject)?;
        let (_, runs) = audited::lineage(&ledger, self.trust.as_deref().map(keys::trusted).transpose()?)?;
        let subject = Subject::find(&runs, &self.subject, &name, &project.locate(&name))?;
        let graph =
            if self.reverse { lineage::reach(&runs, &subject) } else { lineage::ancestry(&runs, &subject) };

        if common.json {
            let edges: Vec<_> =
                graph.edges.iter().map(|(from, to)| json!({ "from": from, "to": to })).collect();
            terminal::json(
                &json!({ "path": subject.path, "digest": subject.digest, "nodes": graph.nodes, "edges": edges }),
            );
        } else {
            if self.mermaid { lineage::mermaid(&graph) } else { lineage::tree(&graph) }
                .iter()
                .for_each(terminal::line);
        }
        if self.reverse {
            graph.edges.is_empty().then(|| notice::note("no successful run has read this version"));
            let others: Vec<_> =
                subject.other_versions(&runs).iter().map(|digest| format!("{digest:.12}")).collect();
            if !others.is_empty() {
                notice::note(format_args!(
                    "{} has had other versions, which you can name by digest: {}",
                    subject.path,
                    text::some_of(&others, 10)
                ));
            }
        }
        Ok(Exit::Success)
    }
}
