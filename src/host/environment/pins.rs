//! The variables by which a wrapper can steer what a program computes.

use std::collections::BTreeMap;

/// `None` takes a variable away.
pub type Pins = BTreeMap<String, Option<String>>;

pub const UMASK: u32 = 0o022;
pub const THREAD_COUNTS: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];
pub const HASH_SEED: &str = "PYTHONHASHSEED";

pub fn set<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Pins {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), Some(value.to_owned()))).collect()
}

pub fn threads(count: usize) -> Pins {
    THREAD_COUNTS.into_iter().map(|name| (name.to_owned(), Some(count.to_string()))).collect()
}

/// The vector instructions that numeric libraries may use.
#[derive(Clone, Copy)]
pub enum Instructions {
    /// What every processor of the architecture has.
    Oldest,
    Avx2,
}

impl Instructions {
    pub fn pins(self) -> Pins {
        let names = [
            "ATEN_CPU_CAPABILITY",
            "MKL_CBWR",
            "NPY_ENABLE_CPU_FEATURES",
            "ONEDNN_MAX_CPU_ISA",
            "OPENBLAS_CORETYPE",
        ];
        let values = match self {
            // NumPy has renamed its features, and passes over names that it does not know.
            Self::Avx2 => {
                ["avx2", "AVX2", "X86_V3 SSSE3 SSE41 POPCNT SSE42 AVX F16C FMA3 AVX2", "AVX2", "Haswell"]
            }
            Self::Oldest if cfg!(target_arch = "x86_64") => {
                ["default", "COMPATIBLE", "SSE2", "SSE41", "Nehalem"]
            }
            Self::Oldest => ["default", "COMPATIBLE", "ASIMD", "ADVANCED_SIMD", "ARMV8"],
        };
        set(names.into_iter().zip(values))
    }
}

/// What `deterministic` sets. A change here would make every such stage stale, and break its snapshot.
pub fn preset() -> Pins {
    let others = set([
        ("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        // The C library has fused and plain forms of its elementary functions.
        ("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-FMA,-FMA4"),
        ("LC_ALL", "C.UTF-8"),
        ("NVIDIA_TF32_OVERRIDE", "0"),
        (HASH_SEED, "0"),
        // The start of 1980, before which a zip has no dates.
        ("SOURCE_DATE_EPOCH", "315532800"),
        ("TZ", "UTC"),
    ]);
    [threads(1), Instructions::Oldest.pins(), others].into_iter().flatten().collect()
}
