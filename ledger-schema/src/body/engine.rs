//! Events about inference engines.

use crate::Digest;

record! {
    /// A model was turned into an engine.
    EngineBuilt {
        /// The SHA-256 of the source model.
        pub model: Digest,
        /// The SHA-256 of the engine.
        pub engine: Digest,
        /// What built it, such as `onnxruntime` or `trtexec`.
        pub backend: String,
    }
}

record! {
    /// An engine was not built, because an equal one could be linked.
    HardlinkReused {
        /// The SHA-256 of the engine.
        pub engine: Digest,
        /// The file that existed.
        pub from: String,
        /// Its new name.
        pub to: String,
    }
}
