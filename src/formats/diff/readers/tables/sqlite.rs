//! Opens SQLite databases. The schema and the rows of each table are content. Pages, free space, the planner's
//! statistics and the ids of rows that no column shows are packaging.
//!
//! Invariant: no SQL from the file is run. Views, triggers, indexes, virtual tables and computed columns are compared
//! by their definitions.

use std::{
    io,
    sync::{Arc, Mutex},
};

use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig, limits::Limit, types::ValueRef};
use tempfile::NamedTempFile;

use crate::{
    base::error::Doing as _,
    formats::{
        blob::Blob,
        diff::{
            document::{self, ContentDocument, ContentFields, ContentNode},
            numbers::ParsedNumber,
            packaging::Packaging,
            readers::{SniffedFile, library::refusal},
            typed::{BatchReceiver, RowBatcher, TypedCell, TypedColumn, TypedTable},
        },
        fault::{Malformed, ReadFault, ReadResult, ensure},
    },
};

pub const MAGIC: &[u8] = b"SQLite format 3\0";
const LONGEST_CELL_BYTES: i32 = 128 << 20;
/// `pragma table_xinfo` marks a column with this if its cells are computed whenever they are read.
const COMPUTED_COLUMN: i64 = 2;

/// SQLite reads only whole files, so it is given a copy.
struct SqliteCopy {
    connection: Mutex<Connection>,
    _file: NamedTempFile,
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let copy = Arc::new(SqliteCopy::of(file.blob)?);
    let connection = copy.connection.lock().expect("no holder of the lock panics");
    let setting =
        |name: &str| -> ReadResult<i64> { Ok(connection.pragma_query_value(None, name, |row| row.get(0))?) };
    let page_bytes = setting("page_size")?;
    let listed_bytes = (setting("page_count")? * page_bytes).cast_unsigned();
    // SQLite would fill a last page that is cut short with zeros.
    ensure(file.blob.len() >= listed_bytes, Malformed::CutShort)?;
    ensure(file.blob.len() == listed_bytes, Malformed::TrailingBytes)?;
    let mut packaging = Packaging::default();
    packaging.note("page size", "", page_bytes);
    packaging.note("free pages", "", setting("freelist_count")?);

    let mut schema = ContentFields::new();
    let mut tables = ContentFields::new();
    let mut statement =
        connection.prepare("SELECT name, sql, type = 'table' AND rootpage > 0 FROM sqlite_schema")?;
    let mut entries = statement.query([])?;
    while let Some(entry) = entries.next()? {
        let name: String = entry.get(0)?;
        // An index that SQLite has made for a constraint has no definition of its own.
        let Some(definition) = entry.get::<_, Option<String>>(1)? else { continue };
        if name.starts_with("sqlite_stat") {
            continue;
        }
        if entry.get(2)? {
            let table = table(&connection, &name, Arc::clone(&copy), file.blob)?;
            document::insert(&mut tables, name.clone(), table.into());
        }
        document::insert(&mut schema, name, ContentNode::text(&definition));
    }

    let mut root = ContentFields::from([
        ("schema".to_owned(), ContentNode::Map(schema)),
        ("tables".to_owned(), ContentNode::Map(tables)),
    ]);
    for name in ["user_version", "application_id"] {
        root.insert(name.to_owned(), ContentNode::Number(ParsedNumber::Integer(setting(name)?.into())));
    }
    Ok(ContentDocument::of_values("SQLite", ContentNode::Map(root), file.terms, packaging))
}

impl SqliteCopy {
    fn of(blob: &Blob) -> ReadResult<Self> {
        let mut file = NamedTempFile::new().doing("write in", std::env::temp_dir())?;
        io::copy(&mut blob.reader(), &mut file)?;
        // With `immutable`, SQLite takes no lock, and neither seeks nor makes a journal beside the copy.
        let path: String =
            file.path().as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(format!("file:{path}?immutable=1"), flags)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, LONGEST_CELL_BYTES)?;
        connection.pragma_update(None, "cell_size_check", true)?;
        Ok(Self { connection: Mutex::new(connection), _file: file })
    }

    fn read_rows(&self, query: &str, file: &Blob, receiver: &mut BatchReceiver<'_>) -> ReadResult<()> {
        let connection = self.connection.lock().expect("no holder of the lock panics");
        let mut statement = connection.prepare(query)?;
        let width = statement.column_count();
        let mut batcher = RowBatcher::new(width, receiver);
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let mut cells = Vec::with_capacity(width);
            for column in 0..width {
                cells.push(cell(row.get_ref(column)?));
            }
            // In a damaged file, many rows may share their pages.
            file.charge(cells.iter().map(TypedCell::memory_bytes).sum::<usize>() as u64)?;
            batcher.push(cells)?;
        }
        batcher.flush()
    }
}

fn table(connection: &Connection, name: &str, copy: Arc<SqliteCopy>, file: &Blob) -> ReadResult<TypedTable> {
    let mut columns = Vec::new();
    connection.pragma(None, "table_xinfo", name, |column| {
        if column.get::<_, i64>("hidden")? != COMPUTED_COLUMN {
            // The declared type is in the table's definition. Any cell may have any type.
            columns.push(TypedColumn { name: column.get("name")?, type_name: "any".to_owned() });
        }
        Ok(())
    })?;
    let selected: Vec<_> = columns.iter().map(|column| quoted(&column.name)).collect();
    // With no index, the rows come in the order of the table's own key.
    let query = format!("SELECT {} FROM {} NOT INDEXED", selected.join(", "), quoted(name));
    connection.prepare(&query)?;
    let charged = file.clone();
    let source = move |receiver: &mut BatchReceiver<'_>| copy.read_rows(&query, &charged, receiver);
    Ok(TypedTable { columns, first_row: 1, file: file.clone(), source: Arc::new(source) })
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn cell(value: ValueRef<'_>) -> TypedCell {
    match value {
        ValueRef::Null => TypedCell::Null,
        ValueRef::Integer(value) => TypedCell::Integer(value.into()),
        ValueRef::Real(value) => TypedCell::double(value),
        ValueRef::Blob(bytes) => TypedCell::Bytes(bytes.to_vec()),
        ValueRef::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) => TypedCell::Text(text.to_owned()),
            Err(_) => TypedCell::Spelled(format!("the text b\"{}\"", bytes.escape_ascii())),
        },
    }
}

impl From<rusqlite::Error> for ReadFault {
    fn from(error: rusqlite::Error) -> Self {
        // These codes say nothing about the bytes.
        let system_code = match error.sqlite_error_code() {
            Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen) => libc::EIO,
            Some(ErrorCode::OutOfMemory) => libc::ENOMEM,
            _ => return refusal(error),
        };
        io::Error::from_raw_os_error(system_code).into()
    }
}
