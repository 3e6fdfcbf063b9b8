//! The types of a tensor's elements, and comparing runs of them.

use half::{bf16, f16};
use ledger_schema::body::Tolerance;

use super::numbers::{self, Tally};

/// How the bytes of an element are to be understood.
#[derive(Clone, Copy, PartialEq)]
enum ElementEncoding {
    F64,
    F32,
    F16,
    BF16,
    Signed,
    Unsigned,
    /// The element is equal or not, with no distance: a truth value, a string, a record, a float of 8 bits.
    Opaque,
}

/// The type of a tensor's elements. Each format's own name for a type becomes the same one here.
#[derive(Clone, PartialEq)]
pub struct ElementType {
    /// The name, which goes into content digests.
    pub name: String,
    /// The bytes of one element. For a complex type it is the bytes of one part, and the tensor has a last axis of 2.
    pub size: usize,
    encoding: ElementEncoding,
}

impl ElementType {
    /// Returns the type of number or truth value that has this name.
    pub fn named(name: &str) -> Option<Self> {
        use ElementEncoding::{BF16, F16, F32, F64, Opaque, Signed, Unsigned};

        let (size, encoding) = match name {
            "f64" | "c128" => (8, F64),
            "f32" | "c64" => (4, F32),
            "f16" => (2, F16),
            "bf16" => (2, BF16),
            "i64" => (8, Signed),
            "i32" => (4, Signed),
            "i16" => (2, Signed),
            "i8" => (1, Signed),
            "u64" => (8, Unsigned),
            "u32" => (4, Unsigned),
            "u16" => (2, Unsigned),
            "u8" => (1, Unsigned),
            "bool" => (1, Opaque),
            _ => return None,
        };
        Some(Self { name: name.to_owned(), size, encoding })
    }

    pub fn opaque(name: impl Into<String>, size: usize) -> Self {
        Self { name: name.into(), size, encoding: ElementEncoding::Opaque }
    }

    pub fn is_complex(&self) -> bool {
        self.name.starts_with('c') && self.encoding != ElementEncoding::Opaque
    }

    /// Returns the bytes of one whole value, with both parts if it is complex.
    pub fn value_bytes(&self) -> u64 {
        let parts = if self.is_complex() { 2 } else { 1 };
        parts * self.size as u64
    }

    /// Tallies the elements that differ between two runs of equal length, and returns the position of the first.
    pub fn compare(
        &self,
        a: &[u8],
        b: &[u8],
        tolerance: Option<Tolerance>,
        tally: &mut Tally,
    ) -> Option<usize> {
        if a == b {
            return None;
        }
        match self.encoding {
            ElementEncoding::F64 => compare_floats::<8>(a, b, f64::from_bits, tolerance, tally),
            ElementEncoding::F32 => {
                compare_floats::<4>(a, b, |bits| f32::from_bits(bits as u32).into(), tolerance, tally)
            }
            ElementEncoding::F16 => {
                compare_floats::<2>(a, b, |bits| f16::from_bits(bits as u16).into(), tolerance, tally)
            }
            ElementEncoding::BF16 => {
                compare_floats::<2>(a, b, |bits| bf16::from_bits(bits as u16).into(), tolerance, tally)
            }
            ElementEncoding::Signed | ElementEncoding::Unsigned | ElementEncoding::Opaque => {
                self.compare_others(a, b, tolerance, tally)
            }
        }
    }

    /// Compares elements that are not floats.
    fn compare_others(
        &self,
        a: &[u8],
        b: &[u8],
        tolerance: Option<Tolerance>,
        tally: &mut Tally,
    ) -> Option<usize> {
        let mut first = None;
        for (position, (a, b)) in a.chunks(self.size).zip(b.chunks(self.size)).enumerate() {
            if a == b {
                continue;
            }
            if self.encoding == ElementEncoding::Opaque {
                tally.incomparable();
            } else {
                tally.integers(self.integer(a), self.integer(b), tolerance);
            }
            first.get_or_insert(position);
        }
        first
    }

    fn integer(&self, element: &[u8]) -> i128 {
        if self.encoding != ElementEncoding::Signed {
            return bits(element).into();
        }
        // Shifting up and back down extends the sign.
        let unused = 64 - 8 * element.len();
        ((bits(element) << unused).cast_signed() >> unused).into()
    }

    /// Spells an element with as many digits as tell it from its neighbours.
    pub fn show(&self, element: &[u8]) -> String {
        match self.encoding {
            ElementEncoding::F64 => format!("{:?}", f64::from_bits(bits(element))),
            ElementEncoding::F32 => format!("{:?}", f32::from_bits(bits(element) as u32)),
            ElementEncoding::F16 => format!("{:?}", f16::from_bits(bits(element) as u16).to_f32()),
            ElementEncoding::BF16 => format!("{:?}", bf16::from_bits(bits(element) as u16).to_f32()),
            ElementEncoding::Signed | ElementEncoding::Unsigned => self.integer(element).to_string(),
            ElementEncoding::Opaque if self.name == "bool" => (element != [0]).to_string(),
            ElementEncoding::Opaque => format!("b\"{}\"", element.escape_ascii()),
        }
    }

    /// Gives every NaN the same bits: all ones.
    pub fn unify_nans(&self, elements: &mut [u8]) {
        match self.encoding {
            ElementEncoding::F64 => unify_nans::<8>(elements, f64::INFINITY.to_bits()),
            ElementEncoding::F32 => unify_nans::<4>(elements, f32::INFINITY.to_bits().into()),
            ElementEncoding::F16 => unify_nans::<2>(elements, f16::INFINITY.to_bits().into()),
            ElementEncoding::BF16 => unify_nans::<2>(elements, bf16::INFINITY.to_bits().into()),
            ElementEncoding::Signed | ElementEncoding::Unsigned | ElementEncoding::Opaque => {}
        }
    }
}

/// Reads a little-endian element of up to eight bytes.
#[inline]
fn bits(element: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(bytes)
}

fn unify_nans<const SIZE: usize>(elements: &mut [u8], infinity_bits: u64) {
    let sign_bit = 1 << (8 * SIZE - 1);
    let (elements, _) = elements.as_chunks_mut::<SIZE>();
    for element in elements {
        // Without its sign, a NaN is any pattern of bits above that of infinity.
        if bits(element) & !sign_bit > infinity_bits {
            *element = [0xff; SIZE];
        }
    }
}

/// Compares floats of `SIZE` bytes. `value` turns the bits of one into its value.
fn compare_floats<const SIZE: usize>(
    a: &[u8],
    b: &[u8],
    value: impl Fn(u64) -> f64,
    tolerance: Option<Tolerance>,
    tally: &mut Tally,
) -> Option<usize> {
    let (a, _) = a.as_chunks::<SIZE>();
    let (b, _) = b.as_chunks::<SIZE>();
    let mut first = None;
    // The loop works on a copy, which the compiler can keep in registers.
    let mut local = *tally;
    for (position, (a, b)) in a.iter().zip(b).enumerate() {
        let a = bits(a);
        let b = bits(b);
        if a != b && !(value(a).is_nan() && value(b).is_nan()) {
            local.floats(value(a), value(b), numbers::steps(a, b, 8 * SIZE as u32), tolerance);
            first.get_or_insert(position);
        }
    }
    *tally = local;
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(bits: &[u32]) -> Vec<u8> {
        bits.iter().flat_map(|bits| bits.to_le_bytes()).collect()
    }

    #[test]
    fn all_nans_are_one_value_and_infinity_is_not_among_them() {
        let f32 = ElementType::named("f32").unwrap();
        let mut a = floats(&[0x7fc0_0000, 0x7f80_0000, 5]);
        let b = floats(&[0xffc0_0001, 0x7f80_0000, 7]);
        let mut tally = Tally::default();
        assert_eq!(f32.compare(&a, &b, None, &mut tally), Some(2));
        assert_eq!(tally.distance.max_ulp, Some(2.0));
        f32.unify_nans(&mut a);
        assert_eq!(a, floats(&[u32::MAX, 0x7f80_0000, 5]));
    }

    #[test]
    fn only_signed_integers_have_a_sign() {
        assert_eq!(ElementType::named("i16").unwrap().show(&[0xfe, 0xff]), "-2");
        assert_eq!(ElementType::named("u16").unwrap().show(&[0xfe, 0xff]), "65534");
    }
}
