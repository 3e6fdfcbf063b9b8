//! The variables by which a wrapper can steer what a program computes.

use std::collections::BTreeMap;

/// Variables to set for a command, by name. `None` takes a variable away.
pub type Pins = BTreeMap<String, Option<String>>;

/// The umask of a `deterministic` stage.
pub const UMASK: u32 = 0o022;
/// The variables that tell numeric libraries how many threads to use.
pub const THREAD_COUNTS: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];
pub const HASH_SEED: &str = "PYTHONHASHSEED";

/// Makes pins that set each name to its value.
pub fn set<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Pins {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), Some(value.to_owned()))).collect()
}

/// Makes pins that hold numeric libraries to `count` threads.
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
        match self {
            Self::Avx2 => set([
                ("ATEN_CPU_CAPABILITY", "avx2"),
                ("MKL_CBWR", "AVX2"),
                // This suits any NumPy, which warns of the names that it does not know. See `numpy_avx2`.
                ("NPY_ENABLE_CPU_FEATURES", "X86_V3 SSSE3 SSE41 POPCNT SSE42 AVX F16C FMA3 AVX2"),
                ("ONEDNN_MAX_CPU_ISA", "AVX2"),
                ("OPENBLAS_CORETYPE", "Haswell"),
            ]),
            Self::Oldest if cfg!(target_arch = "x86_64") => set([
                ("ATEN_CPU_CAPABILITY", "default"),
                ("MKL_CBWR", "COMPATIBLE"),
                // A list with no name leaves NumPy its baseline. Each name is unknown to some NumPy, which then warns,
                // and an empty value would count as none.
                ("NPY_ENABLE_CPU_FEATURES", ","),
                ("ONEDNN_MAX_CPU_ISA", "SSE41"),
                ("OPENBLAS_CORETYPE", "Nehalem"),
            ]),
            Self::Oldest => set([
                ("ATEN_CPU_CAPABILITY", "default"),
                ("MKL_CBWR", "COMPATIBLE"),
                ("NPY_ENABLE_CPU_FEATURES", "ASIMD"),
                ("ONEDNN_MAX_CPU_ISA", "ADVANCED_SIMD"),
                ("OPENBLAS_CORETYPE", "ARMV8"),
            ]),
        }
    }
}

/// Holds one version of NumPy to AVX2, by only the names that it knows. It has had the new names since 2.4.
pub fn numpy_avx2(version: &str) -> Pins {
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    let has_new_names = numbers >= vec![2, 4];
    let names = if has_new_names { "X86_V3" } else { "SSSE3 SSE41 POPCNT SSE42 AVX F16C FMA3 AVX2" };
    set([("NPY_ENABLE_CPU_FEATURES", names)])
}

/// Returns the variables that `deterministic` sets. A change here would make every such stage stale, and a change
/// of a name would break its snapshot.
pub fn preset() -> Pins {
    let mut pins = set([
        ("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        // The C library has fused and plain forms of its elementary functions.
        ("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-FMA,-FMA4"),
        ("LC_ALL", "C.UTF-8"),
        ("NVIDIA_TF32_OVERRIDE", "0"),
        (HASH_SEED, "0"),
        // This is the start of 1980, before which a zip has no dates.
        ("SOURCE_DATE_EPOCH", "315532800"),
        ("TZ", "UTC"),
    ]);
    pins.extend(threads(1));
    pins.extend(Instructions::Oldest.pins());
    pins
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_numpy_gets_its_own_names_for_avx2() {
        let names = |version| numpy_avx2(version).remove("NPY_ENABLE_CPU_FEATURES").flatten().unwrap();
        assert_eq!([names("2.4.0rc1"), names("2.10.1")], ["X86_V3"; 2]);
        assert!(names("2.3.5").ends_with("AVX2") && names("1.26.4").ends_with("AVX2"));
    }
}
