//! The source tables that a config asks for, as the database's catalog describes them.

use std::sync::Arc;

use tidewell_model::{ColumnType, Context, Error, Origin, Result, same_name};

use super::column::{Column, Field};
use super::connection::Connection;
use super::row::Row;
use super::sql::{ObjectName, Query, list};
use crate::catalog::is_or_holds;
use crate::rows::{Description, Wire};
use crate::{Catalog, Finding, TableSpec, exclusions};

/// A key's values, in the spelling of [`Row::text`].
pub type KeyText = Vec<String>;

/// A user's table, as the catalog lists it.
#[derive(Clone)]
pub struct Listed {
    pub object_id: i64,
    pub name: ObjectName,
    pub is_captured: bool,
}

/// A lake table, and where its rows come from.
#[derive(Clone)]
pub struct Wanted {
    pub name: String,
    pub spec: Arc<TableSpec>,
    pub source: Listed,
}

/// How to read one table's rows. In SQL its relation is always called `t`.
pub struct Table {
    pub wanted: Wanted,
    pub columns: Vec<Column>,
    /// The lake's key. Empty for a table that has history only.
    pub key: Vec<String>,
    /// The columns of a unique index, by which a scan is paged. Empty if there is none to use.
    pub index: Vec<String>,
    pub fields: Vec<Field>,
    pub description: Arc<Description>,
}

pub fn listed(connection: &mut Connection) -> Result<Vec<Listed>> {
    let sql = "SELECT object_id, SCHEMA_NAME(schema_id), name, is_tracked_by_cdc FROM sys.tables
               WHERE is_ms_shipped = 0 ORDER BY 2, 3";
    let table = |row: &Row| Listed {
        object_id: row.int(0),
        name: ObjectName::new(row.text(1), row.text(2)),
        is_captured: row.flag(3),
    };
    Ok(connection.rows(&Query::new(sql, []))?.iter().map(table).collect())
}

/// Matches the config's tables with the database's. A pattern takes only the tables that `fits_pattern` accepts.
pub fn wanted(listed: &[Listed], catalog: &Catalog, fits_pattern: impl Fn(&Listed) -> bool) -> Result<Vec<Wanted>> {
    let mut wanted: Vec<Wanted> = Vec::new();
    for source in listed {
        for (name, spec) in catalog.route(Some(&source.name.to_string())) {
            if spec.is_pattern() && !fits_pattern(source) {
                continue;
            }
            if let Some(other) = wanted.iter().find(|other| other.name == name) {
                return Err(Error::usage(format!("table {name} would mix {} and {}", other.source.name, source.name))
                    .hint(format!("Give each an entry of its own, such as `from = \"{}\"`.", source.name)));
            }
            if let Some(other) = wanted.iter().find(|other| other.source.object_id == source.object_id) {
                return Err(Error::usage(format!("tables {} and {name} both come from {}", other.name, source.name))
                    .hint("Give one of them a source of its own."));
            }
            wanted.push(Wanted { name, spec, source: source.clone() });
        }
    }
    let is_found = |spec: &&Arc<TableSpec>| wanted.iter().any(|table| Arc::ptr_eq(&table.spec, spec));
    let Some(spec) = catalog.spec.tables.iter().find(|spec| !is_found(spec)) else { return Ok(wanted) };
    let from = spec.from.as_ref().unwrap_or(&spec.name);
    Err(Error::usage(format!("table {} finds nothing to read in {from:?}", spec.name))
        .detail(format!("The login can see: {}.", list(listed.iter().take(20).map(|table| table.name.to_string()))))
        .hint("Check `from`, `Database` in the connection string, and the login's permission to SELECT."))
}

/// The columns of `source`, or of the query that stands for it.
fn all_columns(connection: &mut Connection, spec: &TableSpec, source: &Listed) -> Result<Vec<Column>> {
    match &spec.query {
        Some(query) => {
            Column::of_query(connection, query).context(|| format!("the `query` of table {} is refused", spec.name))
        }
        None => Column::of_table(connection, source.object_id),
    }
}

/// A warning for each name in `exclude` that is no column, and no path into one, in any table of its entry.
pub fn unmet_exclusions(connection: &mut Connection, catalog: &Catalog) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for spec in catalog.spec.tables.iter().filter(|spec| !spec.exclude.is_empty()) {
        let mut unmet = spec.exclude.clone();
        for source in listed(connection)?.iter().filter(|source| spec.takes(&source.name.to_string())) {
            let columns = all_columns(connection, spec, source)?;
            unmet.retain(|path| !columns.iter().any(|column| is_or_holds(&column.name, path)));
        }
        findings.extend(unmet.iter().map(|name| exclusions::warning(&spec.name, name)));
    }
    Ok(findings)
}

/// The primary key, or else the first unique index that every row has a place in.
pub fn unique_index(connection: &mut Connection, object_id: i64) -> Result<Vec<String>> {
    let sql = "SELECT i.index_id, c.name, c.is_nullable FROM sys.indexes i
               JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id
               JOIN sys.columns c ON c.object_id = k.object_id AND c.column_id = k.column_id
               WHERE i.object_id = @P1 AND i.is_unique = 1 AND i.has_filter = 0 AND i.is_disabled = 0
                   AND k.key_ordinal > 0
               ORDER BY i.is_primary_key DESC, i.index_id, k.key_ordinal";
    let rows = connection.rows(&Query::new(sql, [object_id.into()]))?;
    let index = rows.chunk_by(|a, b| a.int(0) == b.int(0)).find(|columns| !columns.iter().any(|column| column.flag(2)));
    Ok(index.unwrap_or_default().iter().map(|column| column.text(1)).collect())
}

impl Table {
    pub fn describe(connection: &mut Connection, wanted: Wanted) -> Result<Self> {
        let columns = all_columns(connection, &wanted.spec, &wanted.source)?;
        let index = unique_index(connection, wanted.source.object_id)?;
        let key = wanted.spec.key.clone().unwrap_or_else(|| index.clone());
        Self::new(wanted, columns, key, index)
    }

    /// The same table, read through other columns.
    pub fn with_columns(&self, columns: impl IntoIterator<Item = Column>) -> Result<Self> {
        Self::new(self.wanted.clone(), columns.into_iter().collect(), self.key.clone(), self.index.clone())
    }

    /// The same table, with only the columns that identify a row.
    pub fn keys_only(&self) -> Result<Self> {
        let identifies =
            |column: &&Column| self.key.iter().chain(&self.index).any(|name| same_name(name, &column.name));
        self.with_columns(self.columns.iter().filter(identifies).cloned())
    }

    fn new(wanted: Wanted, mut columns: Vec<Column>, key: Vec<String>, mut index: Vec<String>) -> Result<Self> {
        // An excluded column never leaves the database.
        columns.retain(|column| !wanted.spec.excludes(&column.name));
        for column in columns.iter_mut().filter(|column| column.is_text()) {
            column.wants_bytes =
                wanted.spec.declared(&column.name).is_some_and(|declared| declared.kind == ColumnType::Binary);
        }
        let find = |name: &String| columns.iter().find(|column| same_name(&column.name, name));
        if let Some(missing) = key.iter().find(|name| find(name).is_none()) {
            let readable = list(columns.iter().map(|column| column.name.clone()));
            return Err(Error::usage(format!("table {} can't read its key column {missing:?}", wanted.name))
                .detail(format!("Of {} it can read {readable}.", wanted.source.name))
                .hint("Set `key` to other columns.")
                .hint("A key can't be excluded, and with CDC it must be captured and not computed."));
        }
        if !index.iter().all(|name| find(name).is_some_and(Column::can_bind)) {
            index.clear();
        }
        let fields: Vec<_> = columns.iter().flat_map(|column| column.fields("t")).collect();
        let described = |field: &Field| tidewell_model::Column::new(&field.name, field.kind.clone(), Origin::Described);
        let description =
            Arc::new(Description { columns: fields.iter().map(|field| (described(field), Wire::Plain)).collect() });
        Ok(Self { wanted, columns, key, index, fields, description })
    }

    pub fn name(&self) -> &str {
        &self.wanted.name
    }

    pub fn source(&self) -> &ObjectName {
        &self.wanted.source.name
    }

    /// The table or the user's query, for a `FROM` clause.
    pub fn relation(&self) -> String {
        match &self.wanted.spec.query {
            // The line break ends any comment that the query ends with.
            Some(query) => format!("({}\n) AS t", query.trim().trim_end_matches(';')),
            None => format!("{} AS t", self.source().quoted()),
        }
    }

    pub fn select_list(&self) -> String {
        list(self.fields.iter().map(|field| field.sql.clone()))
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| same_name(&column.name, name))
    }

    pub fn named<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a Column> {
        names.iter().filter_map(|name| self.column(name))
    }

    /// Whether a key can be spelled in two ways that the server takes for one.
    pub fn has_text_key(&self) -> bool {
        self.named(&self.key).any(Column::is_text)
    }

    /// Where these columns are in a row.
    pub fn places(&self, names: &[String]) -> Vec<usize> {
        names.iter().filter_map(|name| self.fields.iter().position(|field| same_name(&field.name, name))).collect()
    }

    /// Selects just these columns, each as it is selected in a whole row, from the relation called `alias`.
    pub fn select_only(&self, names: &[String], alias: &str) -> String {
        list(self.named(names).map(|column| column.fields(alias).swap_remove(0).sql))
    }

    /// Says what was being done when reading this table failed.
    pub fn unreadable(&self) -> String {
        format!("could not read {}", self.source())
    }
}

pub fn key_text(row: &Row, places: impl IntoIterator<Item = usize>) -> KeyText {
    places.into_iter().map(|place| row.text(place)).collect()
}
