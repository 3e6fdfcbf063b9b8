//! Opens Excel's workbooks. Each cell's value and formula are content, and so are the order of the sheets, defined
//! names, and every part that this reader does not know, such as a chart. Styles and the author are packaging.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::BufReader,
    sync::{Arc, Mutex},
};

use calamine::{DataRef, Reader as _, SheetType, SheetVisible, Xlsx};

use crate::formats::{
    blob::Blob,
    diff::{
        Terms,
        document::{self, ContentDocument, ContentFields, ContentNode},
        packaging::Packaging,
        readers::{
            folder::MemberList,
            library::{LibrarySource, refusal},
        },
        typed::{BatchReceiver, RowBatcher, TypedCell, TypedColumn, TypedTable},
    },
    fault::{Malformed, ReadResult, ensure},
};

/// The parts whose names start so are either read here, or packaging.
const KNOWN_PARTS: [&str; 13] = [
    "[Content_Types].xml",
    "_rels/",
    "docProps/app.xml",
    "docProps/core.xml",
    "docProps/thumbnail.",
    "xl/_rels/",
    "xl/calcChain.xml",
    "xl/printerSettings/",
    "xl/sharedStrings.xml",
    "xl/styles.xml",
    "xl/theme/",
    "xl/workbook.xml",
    SHEET_PARTS,
];
const SHEET_PARTS: &str = "xl/worksheets/sheet";
/// Every part but a sheet is held in memory whole, so it may be no longer than this.
const LONGEST_PART_BYTES: u64 = 256 << 20;
const MOST_COLUMNS: u32 = 16_384;
const MOST_ROWS: u32 = 1_048_576;
/// Up to this size, a double holds every integer.
const LARGEST_INTEGER: f64 = (1_u64 << 53) as f64;

struct Workbook {
    source: LibrarySource,
    reader: Mutex<Xlsx<BufReader<LibrarySource>>>,
}

pub fn is_workbook(members: &MemberList) -> bool {
    members.nodes.contains_key("xl/workbook.xml") && members.nodes.contains_key("[Content_Types].xml")
}

/// Opens the zip in `blob`, which has these `members`.
pub fn open(blob: &Blob, members: MemberList, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let mut other_parts = ContentFields::new();
    for (name, node) in members.nodes {
        let ContentNode::File(part) = &node else { continue };
        // Opening a part checks it against its length and checksum, and charges the file for it.
        let length = part.source.open()?.len();
        let is_held = !name.starts_with(SHEET_PARTS) && name.ends_with(".xml");
        ensure(!is_held || length <= LONGEST_PART_BYTES, Malformed::TooManyValues)?;
        if !KNOWN_PARTS.iter().any(|start| name.starts_with(start)) {
            other_parts.insert(name, node);
        }
    }

    let source = LibrarySource::of(blob);
    let reader = source.call(|| Xlsx::new(BufReader::new(source.clone())).map_err(refusal))?;
    let listed_sheets = reader.sheets_metadata().to_vec();
    let mut names = ContentFields::new();
    for (name, formula) in reader.defined_names() {
        document::insert(&mut names, name.clone(), ContentNode::text(formula));
    }
    let workbook = Arc::new(Workbook { source, reader: Mutex::new(reader) });

    let mut order = Vec::new();
    let mut links = ContentFields::new();
    let mut sheets = ContentFields::new();
    for sheet in listed_sheets {
        ensure(!sheets.contains_key(&sheet.name), Malformed::RepeatedMember)?;
        let mark = if sheet.visible == SheetVisible::Visible { "" } else { "hidden " };
        order.push(ContentNode::Atom(format!("{mark}{}", serde_json::json!(sheet.name))));
        if sheet.typ == SheetType::WorkSheet {
            links.insert(sheet.name.clone(), workbook.links(&sheet.name)?);
            sheets.insert(sheet.name.clone(), table(&workbook, sheet.name)?.into());
        }
    }
    let root = ContentFields::from([
        ("sheets".to_owned(), ContentNode::Map(sheets)),
        ("order of sheets".to_owned(), ContentNode::List(order)),
        ("defined names".to_owned(), ContentNode::Map(names)),
        ("links".to_owned(), ContentNode::Map(links)),
        ("parts".to_owned(), ContentNode::Map(other_parts)),
    ]);
    Ok(ContentDocument::of_values("xlsx", ContentNode::Map(root), terms, Packaging::default()))
}

/// Describes a sheet. Its first row is a header if it has only texts, and those tell the columns apart.
fn table(workbook: &Arc<Workbook>, sheet: String) -> ReadResult<TypedTable> {
    let mut width = 0;
    let mut height = 0;
    let mut first_cells = BTreeMap::new();
    workbook.read_cells(&sheet, &mut |row, column, cell| {
        width = width.max(column + 1);
        height = row + 1;
        if row == 0 {
            first_cells.insert(column, cell);
        }
        Ok(())
    })?;
    // The empty cells are compared too, and one cell in a far corner makes billions of them.
    workbook.source.blob.charge((8 * width * height) as u64)?;
    let header = header(first_cells);
    let mut columns = Vec::new();
    for column in 0..width {
        let name = header.get(&column).cloned().unwrap_or_else(|| format!("[{}]", column_letters(column)));
        columns.push(TypedColumn { name, type_name: "any".to_owned() });
    }

    let header_rows = usize::from(!header.is_empty());
    let file = workbook.source.blob.clone();
    let workbook = Arc::clone(workbook);
    let source =
        move |receiver: &mut BatchReceiver<'_>| workbook.read_rows(&sheet, width, header_rows, receiver);
    Ok(TypedTable { columns, first_row: header_rows as u64 + 1, file, source: Arc::new(source) })
}

/// Returns the names of the columns, or none if these cells are no header.
fn header(first_cells: BTreeMap<usize, TypedCell>) -> BTreeMap<usize, String> {
    let mut names = BTreeMap::new();
    let mut seen = BTreeSet::new();
    for (column, cell) in first_cells {
        match cell {
            // A name in brackets could be taken for that of a column with no name.
            TypedCell::Text(name) if !name.starts_with('[') && seen.insert(name.clone()) => {
                names.insert(column, name);
            }
            _ => return BTreeMap::new(),
        }
    }
    names
}

/// Returns `A` for 0, `Z` for 25 and `AA` for 26.
fn column_letters(column: usize) -> String {
    let last = char::from(b'A' + (column % 26) as u8);
    if column < 26 { last.to_string() } else { format!("{}{last}", column_letters(column / 26 - 1)) }
}

impl Workbook {
    /// Returns where each link of a sheet leads, by its cell.
    fn links(&self, sheet: &str) -> ReadResult<ContentNode> {
        let mut reader = self.reader.lock().expect("a panic is caught inside the lock");
        let mut links = ContentFields::new();
        for link in self.source.call(|| reader.hyperlinks_by_sheet_name(sheet).map_err(refusal))? {
            let [first, last] = [link.range.start, link.range.end]
                .map(|(row, column)| format!("{}{}", column_letters(column as usize), u64::from(row) + 1));
            let target = format!("{}#{}", link.target.unwrap_or_default(), link.location.unwrap_or_default());
            document::insert(&mut links, format!("{first}:{last}"), ContentNode::text(&target));
        }
        Ok(ContentNode::Map(links))
    }

    /// Calls `each` with the row, the column and the content of every cell that is not empty, in the order of reading.
    fn read_cells(
        &self,
        sheet: &str,
        each: &mut dyn FnMut(usize, usize, TypedCell) -> ReadResult<()>,
    ) -> ReadResult<()> {
        let mut reader = self.reader.lock().expect("a panic is caught inside the lock");
        self.source.call(|| {
            let mut cells = reader.worksheet_cells_reader(sheet).map_err(refusal)?;
            let mut last_position = None;
            while let Some(found) = cells.next_cell_with_formula().map_err(refusal)? {
                let (row, column) = found.pos;
                let is_in_place = Some(found.pos) > last_position && row < MOST_ROWS && column < MOST_COLUMNS;
                ensure(is_in_place, Malformed::Unsupported("a cell that is out of its place"))?;
                last_position = Some(found.pos);

                let cell = match found.formula.filter(|formula| !formula.is_empty()) {
                    Some(formula) => {
                        TypedCell::Parts(vec![TypedCell::Spelled(format!("={formula}")), value(found.value)])
                    }
                    None => value(found.value),
                };
                if cell != TypedCell::Null {
                    // Any number of cells may share one long text.
                    self.source.blob.charge(cell.memory_bytes() as u64)?;
                    each(row as usize, column as usize, cell)?;
                }
            }
            Ok(())
        })
    }

    /// Reads the rows below the header, up to the last that has a cell. An empty row keeps its place.
    fn read_rows(
        &self,
        sheet: &str,
        width: usize,
        header_rows: usize,
        receiver: &mut BatchReceiver<'_>,
    ) -> ReadResult<()> {
        let empty_row = vec![TypedCell::Null; width];
        let mut batcher = RowBatcher::new(width, receiver);
        let mut present_row = header_rows;
        let mut cells = empty_row.clone();
        self.read_cells(sheet, &mut |row, column, cell| {
            while present_row < row {
                batcher.push(std::mem::replace(&mut cells, empty_row.clone()))?;
                present_row += 1;
            }
            if row >= header_rows {
                cells[column] = cell;
            }
            Ok(())
        })?;
        if cells != empty_row {
            batcher.push(cells)?;
        }
        batcher.flush()
    }
}

fn value(data: DataRef<'_>) -> TypedCell {
    match data {
        DataRef::Empty => TypedCell::Null,
        DataRef::Int(value) => TypedCell::Integer(value.into()),
        // A workbook has only doubles, and some writers spell a whole one with a point.
        DataRef::Float(value) if value.abs() <= LARGEST_INTEGER && value.fract() == 0.0 => {
            TypedCell::Integer(value as i128)
        }
        DataRef::Float(value) => TypedCell::double(value),
        DataRef::String(text) => TypedCell::Text(text),
        DataRef::SharedString(text) => TypedCell::Text(text.to_owned()),
        DataRef::Bool(value) => TypedCell::Spelled(value.to_string()),
        DataRef::DateTime(time) if time.is_duration() => {
            TypedCell::Spelled(format!("{:?} days", time.as_f64()))
        }
        DataRef::DateTime(time) => date(time),
        DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => TypedCell::Spelled(text),
        DataRef::Error(error) => TypedCell::Spelled(error.to_string()),
    }
}

/// Spells a date to the millisecond, as Excel keeps it. Writers round the fraction of the day in different ways.
fn date(time: calamine::ExcelDateTime) -> TypedCell {
    const YEAR_10000: f64 = 2_958_466.0;

    if !(0.0..YEAR_10000).contains(&time.as_f64()) {
        return TypedCell::Spelled(format!("day {:?}", time.as_f64()));
    }
    let (year, month, day, hour, minute, second, millisecond) = time.to_ymd_hms_milli();
    TypedCell::Spelled(format!(
        "{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{millisecond:03}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_lettered_as_in_excel() {
        assert_eq!([0, 25, 26, 701, 702, 16_383].map(column_letters), ["A", "Z", "AA", "ZZ", "AAA", "XFD"]);
    }
}
