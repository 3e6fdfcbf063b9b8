//! The types of a tensor's elements, and comparing runs of them.

use half::{bf16, f16};
use ledger_schema::body::Tolerance;

use super::numbers::{self, Tally};

#[derive(Clone, Copy, PartialEq)]
enum Class {
    F64,
    F32,
    F16,
    BF16,
    Signed,
    Unsigned,
    /// Equal or not, with no distance: a truth value, a string, a record, a float of 8 bits.
    Opaque,
}

/// Each format's own name for a type becomes the same one here.
#[derive(Clone, PartialEq)]
pub struct Dtype {
    pub name: String,
    pub size: usize,
    class: Class,
}

const KNOWN: [(&str, usize, Class); 15] = [
    ("f64", 8, Class::F64),
    ("f32", 4, Class::F32),
    ("f16", 2, Class::F16),
    ("bf16", 2, Class::BF16),
    ("i64", 8, Class::Signed),
    ("i32", 4, Class::Signed),
    ("i16", 2, Class::Signed),
    ("i8", 1, Class::Signed),
    ("u64", 8, Class::Unsigned),
    ("u32", 4, Class::Unsigned),
    ("u16", 2, Class::Unsigned),
    ("u8", 1, Class::Unsigned),
    ("bool", 1, Class::Opaque),
    // The size is that of one part. A complex tensor has a last axis of 2.
    ("c128", 8, Class::F64),
    ("c64", 4, Class::F32),
];

impl Dtype {
    pub fn named(name: &str) -> Option<Self> {
        let &(name, size, class) = KNOWN.iter().find(|(known, ..)| *known == name)?;
        Some(Self { name: name.to_owned(), size, class })
    }

    pub fn opaque(name: impl Into<String>, size: usize) -> Self {
        Self { name: name.into(), size, class: Class::Opaque }
    }

    pub fn is_complex(&self) -> bool {
        self.name.starts_with('c') && self.class != Class::Opaque
    }

    /// Tallies the elements that differ, and returns the position of the first.
    pub fn compare(
        &self,
        a: &[u8],
        b: &[u8],
        tolerance: Option<Tolerance>,
        tally: &mut Tally,
    ) -> Option<usize> {
        match self.class {
            _ if a == b => None,
            Class::F64 => floats::<8>(a, b, f64::from_bits, tolerance, tally),
            Class::F32 => floats::<4>(a, b, |bits| f32::from_bits(bits as u32).into(), tolerance, tally),
            Class::F16 => floats::<2>(a, b, |bits| f16::from_bits(bits as u16).into(), tolerance, tally),
            Class::BF16 => floats::<2>(a, b, |bits| bf16::from_bits(bits as u16).into(), tolerance, tally),
            class => {
                let mut first = None;
                for (at, (a, b)) in
                    a.chunks(self.size).zip(b.chunks(self.size)).enumerate().filter(|(_, (a, b))| a != b)
                {
                    match class {
                        Class::Opaque => tally.incomparable(),
                        _ => tally.integers(self.integer(a), self.integer(b), tolerance),
                    }
                    first.get_or_insert(at);
                }
                first
            }
        }
    }

    fn integer(&self, element: &[u8]) -> i128 {
        let unused = 64 - 8 * element.len();
        match self.class {
            Class::Signed => ((bits(element) << unused).cast_signed() >> unused).into(),
            _ => bits(element).into(),
        }
    }

    /// With as many digits as tell it from its neighbours.
    pub fn show(&self, element: &[u8]) -> String {
        match self.class {
            Class::F64 => format!("{:?}", f64::from_bits(bits(element))),
            Class::F32 => format!("{:?}", f32::from_bits(bits(element) as u32)),
            Class::F16 => format!("{:?}", f16::from_bits(bits(element) as u16).to_f32()),
            Class::BF16 => format!("{:?}", bf16::from_bits(bits(element) as u16).to_f32()),
            Class::Signed | Class::Unsigned => self.integer(element).to_string(),
            Class::Opaque if self.name == "bool" => (element != [0]).to_string(),
            Class::Opaque => format!("b\"{}\"", element.escape_ascii()),
        }
    }

    /// Gives every NaN the same bits: all ones.
    pub fn unify_nans(&self, elements: &mut [u8]) {
        fn unify<const N: usize>(elements: &mut [u8], infinity: u64) {
            for element in elements.as_chunks_mut::<N>().0 {
                if bits(element) & !(1 << (8 * N - 1)) > infinity {
                    *element = [0xff; N];
                }
            }
        }
        match self.class {
            Class::F64 => unify::<8>(elements, f64::INFINITY.to_bits()),
            Class::F32 => unify::<4>(elements, f32::INFINITY.to_bits().into()),
            Class::F16 => unify::<2>(elements, f16::INFINITY.to_bits().into()),
            Class::BF16 => unify::<2>(elements, bf16::INFINITY.to_bits().into()),
            Class::Signed | Class::Unsigned | Class::Opaque => {}
        }
    }
}

#[inline]
fn bits(element: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(bytes)
}

fn floats<const N: usize>(
    a: &[u8],
    b: &[u8],
    value: impl Fn(u64) -> f64,
    tolerance: Option<Tolerance>,
    tally: &mut Tally,
) -> Option<usize> {
    let (mut first, mut own) = (None, *tally);
    for (at, (a, b)) in a.as_chunks::<N>().0.iter().zip(b.as_chunks::<N>().0).enumerate() {
        let (a, b) = (bits(a), bits(b));
        if a != b && !(value(a).is_nan() && value(b).is_nan()) {
            own.floats(value(a), value(b), numbers::steps(a, b, 8 * N as u32), tolerance);
            first.get_or_insert(at);
        }
    }
    *tally = own;
    first
}
