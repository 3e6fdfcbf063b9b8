//! Exact arithmetic: what a spec asks for, and where it computed.

use crate::text::is_default;

record! {
    /// A stage's PyTorch runs under arithmetic that gives the same bits on any device.
    ExactArithmetic {
        /// The version of the arithmetic. Whoever lacks it must not run the stage.
        pub version: u32,
        /// Python, NumPy and torch are seeded.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub deterministic: bool,
    }
}

record! {
    /// Where exact arithmetic computed in one run.
    ExactRun {
        /// `cpu`, or the name of the GPU if any of it ran on one.
        pub device: String,
        /// Whether torch told the program that there is a GPU.
        pub sees_gpu: bool,
        /// Whether stagelog chose the device. The program's tensors then lived on the CPU, whatever it asked for.
        pub placed: bool,
    }
}

impl ExactRun {
    /// The `device` of a run that used no GPU.
    pub const CPU: &str = "cpu";

    /// Says whether any of the arithmetic ran on a GPU.
    pub fn is_on_gpu(&self) -> bool {
        self.device != Self::CPU
    }
}

record! {
    /// Where exact arithmetic computed in a recorded run, and where in its rerun.
    ExactReplay {
        /// It is absent if nothing computed exactly in the recorded run.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub recorded: Option<ExactRun>,
        /// It is absent if nothing computed exactly in the rerun.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub replayed: Option<ExactRun>,
    }
}

impl ExactReplay {
    /// Says whether both runs computed exactly, so that their hardware makes no difference to torch.
    pub fn is_exact_twice(&self) -> bool {
        self.recorded.is_some() && self.replayed.is_some()
    }
}
