//! Reads the cells of Arrow's arrays, into which Parquet is decoded too.
//!
//! Arrow has several layouts for one sort of value: text with short offsets, long offsets or views, a dictionary,
//! runs, times in four units. Writers choose among those freely, so the layout is no content.

use arrow_array::{
    Array, ArrayRef,
    cast::AsArray as _,
    downcast_dictionary_array, downcast_run_array,
    types::{
        ArrowPrimitiveType, Date32Type, Date64Type, Decimal32Type, Decimal64Type, Decimal128Type,
        Decimal256Type, DurationMicrosecondType, DurationMillisecondType, DurationNanosecondType,
        DurationSecondType, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
        IntervalDayTimeType, IntervalMonthDayNanoType, IntervalYearMonthType, Time32MillisecondType,
        Time32SecondType, Time64MicrosecondType, Time64NanosecondType, TimestampMicrosecondType,
        TimestampMillisecondType, TimestampNanosecondType, TimestampSecondType, UInt8Type, UInt16Type,
        UInt32Type, UInt64Type,
    },
};
use arrow_schema::{DataType, Field, IntervalUnit, TimeUnit};

use super::TypedCell;
use crate::formats::{
    blob::Blob,
    fault::{Malformed, ReadLimit, ReadResult},
};

/// One cell is held in memory whole, and may take this much of it.
const LARGEST_CELL_BYTES: usize = 128 << 20;
/// Every cell is charged as one byte of work. One that is larger than this is charged for its size too.
const SMALL_CELL_BYTES: usize = 256;

const MICROSECOND: i128 = 1000;
const MILLISECOND: i128 = 1000 * MICROSECOND;
const SECOND: i128 = 1000 * MILLISECOND;
const DAY: i128 = 86_400 * SECOND;

/// Returns the name of a type, which is the same for all layouts of one sort of value.
pub fn type_name(data_type: &DataType) -> String {
    let named =
        |field: &Field| format!("{}: {}", serde_json::json!(field.name()), type_name(field.data_type()));
    let name = match data_type {
        DataType::Null => "null",
        DataType::Boolean => "bool",
        DataType::Int8 => "i8",
        DataType::Int16 => "i16",
        DataType::Int32 => "i32",
        DataType::Int64 => "i64",
        DataType::UInt8 => "u8",
        DataType::UInt16 => "u16",
        DataType::UInt32 => "u32",
        DataType::UInt64 => "u64",
        DataType::Float16 => "f16",
        DataType::Float32 => "f32",
        DataType::Float64 => "f64",
        DataType::Date32 | DataType::Date64 => "date",
        DataType::Time32(_) | DataType::Time64(_) => "time of day in ns",
        DataType::Duration(_) => "duration in ns",
        DataType::Interval(_) => "interval",
        DataType::Timestamp(_, None) => "timestamp",
        DataType::Timestamp(_, Some(zone)) if &**zone == "+00:00" => "timestamp in UTC",
        DataType::Timestamp(_, Some(zone)) => return format!("timestamp in {zone}"),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => "text",
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            "bytes"
        }
        DataType::Decimal32(_, scale)
        | DataType::Decimal64(_, scale)
        | DataType::Decimal128(_, scale)
        | DataType::Decimal256(_, scale) => return format!("decimal with {scale} places"),
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _) => return format!("list<{}>", type_name(item.data_type())),
        DataType::Struct(fields) => {
            let fields: Vec<_> = fields.iter().map(|field| named(field)).collect();
            return format!("record<{}>", fields.join(", "));
        }
        DataType::Union(fields, _) => {
            let fields: Vec<_> = fields.iter().map(|(id, field)| format!("{id} {}", named(field))).collect();
            return format!("union<{}>", fields.join(", "));
        }
        DataType::Map(entries, _) => {
            let DataType::Struct(parts) = entries.data_type() else { return "map".to_owned() };
            let parts: Vec<_> = parts.iter().map(|part| type_name(part.data_type())).collect();
            return format!("map<{}>", parts.join(", "));
        }
        DataType::Dictionary(_, values) => return type_name(values),
        DataType::RunEndEncoded(_, values) => return type_name(values.data_type()),
    };
    name.to_owned()
}

/// Returns the cell in one row of an array that was read from `file`.
pub fn cell(array: &dyn Array, row: usize, file: &Blob) -> ReadResult<TypedCell> {
    let mut reader = ArrowCellReader { used_bytes: 0 };
    let cell = reader.cell(array, row)?;
    if reader.used_bytes > SMALL_CELL_BYTES {
        file.charge(reader.used_bytes as u64 / 8)?;
    }
    Ok(cell)
}

/// Says quickly whether two arrays of one length are sure to hold the same cells. It may say no of two that do.
pub fn are_surely_equal(a: &ArrayRef, b: &ArrayRef) -> bool {
    if a.data_type() != b.data_type() {
        return false;
    }
    match a.data_type() {
        DataType::Utf8View => a.as_string_view().iter().eq(b.as_string_view()),
        DataType::BinaryView => a.as_binary_view().iter().eq(b.as_binary_view()),
        DataType::Dictionary(_, values) => {
            let (a, b) = (a.as_any_dictionary(), b.as_any_dictionary());
            // A dictionary that is longer than the batch would take longer to compare than the cells.
            let are_short = a.values().len() <= a.len() && a.values().len() == b.values().len();
            are_short
                && !values.is_nested()
                && a.keys().to_data() == b.keys().to_data()
                && are_surely_equal(a.values(), b.values())
        }
        data_type => has_plain_layout(data_type) && a.to_data() == b.to_data(),
    }
}

/// Whether each value of a type lies in the array itself, so that Arrow's own comparison is one of bytes.
fn has_plain_layout(data_type: &DataType) -> bool {
    match data_type {
        DataType::Boolean
        | DataType::Utf8
        | DataType::LargeUtf8
        | DataType::Binary
        | DataType::LargeBinary => true,
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            item.data_type().is_primitive()
        }
        other => other.is_primitive(),
    }
}

struct ArrowCellReader {
    used_bytes: usize,
}

impl ArrowCellReader {
    fn spend(&mut self, bytes: usize) -> ReadResult<()> {
        self.used_bytes += bytes;
        if self.used_bytes > LARGEST_CELL_BYTES { Err(ReadLimit::CellSize.into()) } else { Ok(()) }
    }

    fn cell(&mut self, array: &dyn Array, row: usize) -> ReadResult<TypedCell> {
        self.spend(size_of::<TypedCell>())?;
        if array.is_null(row) {
            return Ok(TypedCell::Null);
        }
        match array.data_type() {
            DataType::Null => Ok(TypedCell::Null),
            DataType::Boolean => Ok(TypedCell::Spelled(array.as_boolean().value(row).to_string())),
            DataType::Utf8 => self.text(array.as_string::<i32>().value(row)),
            DataType::LargeUtf8 => self.text(array.as_string::<i64>().value(row)),
            DataType::Utf8View => self.text(array.as_string_view().value(row)),
            DataType::Binary => self.bytes(array.as_binary::<i32>().value(row)),
            DataType::LargeBinary => self.bytes(array.as_binary::<i64>().value(row)),
            DataType::BinaryView => self.bytes(array.as_binary_view().value(row)),
            DataType::FixedSizeBinary(_) => self.bytes(array.as_fixed_size_binary().value(row)),
            DataType::List(_) => self.items(&array.as_list::<i32>().value(row)),
            DataType::LargeList(_) => self.items(&array.as_list::<i64>().value(row)),
            DataType::ListView(_) => self.items(&array.as_list_view::<i32>().value(row)),
            DataType::LargeListView(_) => self.items(&array.as_list_view::<i64>().value(row)),
            DataType::FixedSizeList(..) => self.items(&array.as_fixed_size_list().value(row)),
            DataType::Map(..) => self.items(&array.as_map().value(row)),
            DataType::Struct(_) => {
                let mut fields = Vec::new();
                for field in array.as_struct().columns() {
                    fields.push(self.cell(field, row)?);
                }
                Ok(TypedCell::Parts(fields))
            }
            DataType::Union(..) => {
                let union = array.as_union();
                let value = self.cell(&union.value(row), 0)?;
                Ok(TypedCell::Parts(vec![TypedCell::Spelled(union.type_id(row).to_string()), value]))
            }
            DataType::Dictionary(..) => downcast_dictionary_array!(
                array => match array.key(row) {
                    Some(key) => self.cell(array.values(), key),
                    None => Ok(TypedCell::Null),
                },
                _ => Err(Malformed::Unsupported("a column of an unknown type").into())
            ),
            DataType::RunEndEncoded(..) => downcast_run_array!(
                array => self.cell(array.values(), array.get_physical_index(row)),
                _ => Err(Malformed::Unsupported("a column of an unknown type").into())
            ),
            _ => Ok(primitive(array, row).ok_or(Malformed::Unsupported("a column of an unknown type"))?),
        }
    }

    fn text(&mut self, text: &str) -> ReadResult<TypedCell> {
        self.spend(text.len())?;
        Ok(TypedCell::Text(text.to_owned()))
    }

    fn bytes(&mut self, bytes: &[u8]) -> ReadResult<TypedCell> {
        self.spend(bytes.len())?;
        Ok(TypedCell::Bytes(bytes.to_vec()))
    }

    fn items(&mut self, items: &dyn Array) -> ReadResult<TypedCell> {
        let mut cells = Vec::new();
        for index in 0..items.len() {
            cells.push(self.cell(items, index)?);
        }
        Ok(TypedCell::Parts(cells))
    }
}

fn value<T: ArrowPrimitiveType>(array: &dyn Array, row: usize) -> T::Native {
    array.as_primitive::<T>().value(row)
}

fn wide<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array, row: usize) -> i128 {
    value::<T>(array, row).into()
}

/// Returns a cell that is a number, a time or an interval.
fn primitive(array: &dyn Array, row: usize) -> Option<TypedCell> {
    use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
    use TypedCell::{Integer, Spelled, Time};

    let interval = |months: i32, days: i32, nanoseconds: i128| {
        Spelled(format!("{months} months, {days} days and {nanoseconds} ns"))
    };
    let cell = match array.data_type() {
        DataType::Int8 => Integer(wide::<Int8Type>(array, row)),
        DataType::Int16 => Integer(wide::<Int16Type>(array, row)),
        DataType::Int32 => Integer(wide::<Int32Type>(array, row)),
        DataType::Int64 => Integer(wide::<Int64Type>(array, row)),
        DataType::UInt8 => Integer(wide::<UInt8Type>(array, row)),
        DataType::UInt16 => Integer(wide::<UInt16Type>(array, row)),
        DataType::UInt32 => Integer(wide::<UInt32Type>(array, row)),
        DataType::UInt64 => Integer(wide::<UInt64Type>(array, row)),

        DataType::Float16 => TypedCell::float(value::<Float16Type>(array, row).to_bits().into(), 16),
        DataType::Float32 => TypedCell::float(value::<Float32Type>(array, row).to_bits().into(), 32),
        DataType::Float64 => TypedCell::double(value::<Float64Type>(array, row)),

        DataType::Decimal32(_, scale) => decimal(value::<Decimal32Type>(array, row), *scale),
        DataType::Decimal64(_, scale) => decimal(value::<Decimal64Type>(array, row), *scale),
        DataType::Decimal128(_, scale) => decimal(value::<Decimal128Type>(array, row), *scale),
        DataType::Decimal256(_, scale) => decimal(value::<Decimal256Type>(array, row), *scale),

        DataType::Date32 => Time(wide::<Date32Type>(array, row) * DAY),
        DataType::Date64 => Time(wide::<Date64Type>(array, row) * MILLISECOND),
        DataType::Timestamp(Second, _) => Time(wide::<TimestampSecondType>(array, row) * SECOND),
        DataType::Timestamp(Millisecond, _) => {
            Time(wide::<TimestampMillisecondType>(array, row) * MILLISECOND)
        }
        DataType::Timestamp(Microsecond, _) => {
            Time(wide::<TimestampMicrosecondType>(array, row) * MICROSECOND)
        }
        DataType::Timestamp(Nanosecond, _) => Time(wide::<TimestampNanosecondType>(array, row)),

        DataType::Time32(Second) => Integer(wide::<Time32SecondType>(array, row) * SECOND),
        DataType::Time32(Millisecond) => Integer(wide::<Time32MillisecondType>(array, row) * MILLISECOND),
        DataType::Time64(Microsecond) => Integer(wide::<Time64MicrosecondType>(array, row) * MICROSECOND),
        DataType::Time64(Nanosecond) => Integer(wide::<Time64NanosecondType>(array, row)),
        DataType::Duration(Second) => Integer(wide::<DurationSecondType>(array, row) * SECOND),
        DataType::Duration(Millisecond) => Integer(wide::<DurationMillisecondType>(array, row) * MILLISECOND),
        DataType::Duration(Microsecond) => Integer(wide::<DurationMicrosecondType>(array, row) * MICROSECOND),
        DataType::Duration(Nanosecond) => Integer(wide::<DurationNanosecondType>(array, row)),

        DataType::Interval(IntervalUnit::YearMonth) => {
            interval(value::<IntervalYearMonthType>(array, row), 0, 0)
        }
        DataType::Interval(IntervalUnit::DayTime) => {
            let parts = value::<IntervalDayTimeType>(array, row);
            interval(0, parts.days, i128::from(parts.milliseconds) * MILLISECOND)
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let parts = value::<IntervalMonthDayNanoType>(array, row);
            interval(parts.months, parts.days, parts.nanoseconds.into())
        }
        _ => return None,
    };
    Some(cell)
}

/// Spells a decimal, of which `scale` digits lie after the point, as in `1250e-2`.
fn decimal(digits: impl std::fmt::Display, scale: i8) -> TypedCell {
    TypedCell::Spelled(format!("{digits}e{}", -i16::from(scale)))
}
