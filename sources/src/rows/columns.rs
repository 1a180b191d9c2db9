//! Builds all the columns of a table's rows: matches fields to columns, adds columns and widens them.

use std::sync::Arc;

use arrow::array::ArrayRef;
use tidewell_model::{COLUMNS_MAX, Column, ColumnType, Context, Error, Origin, Result, nanos_column, same_name};

use super::column::ColumnBuilder;
use super::infer::{infer, infer_spelled, keeps_type};
use super::reading::{Pass, Reading};
use super::{Cell, Description, NameId, Names, Syntax, Value, Wire};
use crate::catalog::column_name;
use crate::format::{change_table, json};
use crate::{DecimalMark, Format, Spelling, TableSpec};

pub(super) struct Columns {
    spec: Arc<TableSpec>,
    format: Format,
    spelling: Spelling,
    /// Columns whose names are paths into a nested field.
    paths: Vec<String>,
    /// Columns that identify rows. They are never inferred to be inexact numbers.
    identity: Vec<String>,
    entries: Vec<Entry>,
    by_name: foldhash::HashMap<String, usize>,
    /// By [`NameId`].
    slots: Vec<Slot>,
    /// Whether a column was added or widened since this was last cleared.
    pub changed: bool,
}

struct Entry {
    name: String,
    origin: Origin,
    is_identity: bool,
    builder: ColumnBuilder,
}

/// What to do with a field.
#[derive(Clone, Default)]
enum Slot {
    #[default]
    Unseen,
    Skip,
    Column(usize),
    /// A field that has columns or excluded fields inside it.
    Parent(Arc<Parent>),
}

struct Parent {
    column: Option<usize>,
    inner: Vec<(String, usize)>,
    excluded: Vec<String>,
}

impl Columns {
    pub fn new(spec: Arc<TableSpec>, format: Format, spelling: Spelling) -> Self {
        let identity: Vec<_> = spec.key.iter().flatten().chain(&spec.id).cloned().collect();
        let declared = spec.columns.iter().map(|(name, _)| name);
        let paths = declared
            .chain(&identity)
            .chain(&spec.time)
            .chain(spec.delete_when.iter().map(|(name, _)| name))
            .filter(|name| name.contains('.') && !spec.excludes(name));
        let mut paths: Vec<_> = paths.cloned().collect();
        paths.sort();
        paths.dedup();
        let (entries, by_name, slots) = Default::default();
        Self { spec, format, spelling, paths, identity, entries, by_name, slots, changed: false }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(&name.to_lowercase()).copied()
    }

    /// The column that takes a field, if a row has had that field.
    #[inline]
    pub fn column_of(&self, name: NameId) -> Option<usize> {
        match self.slots.get(name)? {
            Slot::Column(index) => Some(*index),
            _ => None,
        }
    }

    pub fn name(&self, index: usize) -> &str {
        &self.entries[index].name
    }

    pub fn has_value(&self, index: usize, row: usize) -> bool {
        self.entries[index].builder.len() > row
    }

    /// Adds `column`, or widens the one of its name to hold it.
    pub fn ensure(&mut self, column: &Column, pass: &mut Pass) -> Result<usize> {
        if let Some(index) = self.find(&column.name) {
            let Entry { name, origin, builder, .. } = &self.entries[index];
            let known = Column::new(name.clone(), builder.kind.clone(), *origin);
            // A declared type is not the source's to change: each value either fits it or is an error.
            if known.origin != Origin::Declared && known != *column {
                let joined = known.join(column)?;
                self.changed |= joined != known;
                self.entries[index].origin = joined.origin;
                self.retype(index, joined.kind, pass);
            }
            return Ok(index);
        }
        if self.entries.len() >= COLUMNS_MAX {
            return Err(Error::new(format!("the table would have more than {COLUMNS_MAX} columns"))
                .hint("Nest the varying fields in one object, or name some in `exclude`."));
        }
        let unit = self.spec.declared(&column.name).and_then(|declared| declared.unit);
        let reading = Reading { wire: self.usual_wire(&column.kind), unit, spelling: self.spelling };
        self.by_name.insert(column.name.to_lowercase(), self.entries.len());
        self.entries.push(Entry {
            name: column.name.clone(),
            origin: column.origin,
            is_identity: self.identity.iter().any(|name| same_name(name, &column.name)),
            builder: ColumnBuilder::new(column.kind.clone(), reading),
        });
        self.changed = true;
        Ok(self.entries.len() - 1)
    }

    fn skips(&self, field: &str) -> bool {
        self.spec.excludes(field) || self.format == Format::SqlserverCdc && change_table::is_meta(field)
    }

    fn usual_wire(&self, kind: &ColumnType) -> Wire {
        if self.format == Format::SqlserverCdc && *kind == ColumnType::Binary { Wire::Hex } else { Wire::Plain }
    }

    /// Values already read would have to be converted, so the chunk is read again instead.
    fn retype(&mut self, index: usize, kind: ColumnType, pass: &mut Pass) {
        let builder = &mut self.entries[index].builder;
        if builder.kind != kind {
            pass.stale |= builder.len() > 0 && builder.kind != ColumnType::Unknown;
            *builder = ColumnBuilder::new(kind, builder.reading.clone());
            self.changed = true;
        }
    }

    /// Takes the types and encodings of the next rows from their source.
    pub fn describe(&mut self, description: Option<&Description>, pass: &mut Pass) -> Result<()> {
        for index in 0..self.entries.len() {
            let wire = self.usual_wire(&self.entries[index].builder.kind);
            self.entries[index].builder.set_wire(wire);
        }
        for (column, wire) in description.iter().flat_map(|description| &description.columns) {
            if !self.skips(&column.name) {
                let index = self.ensure(&Column { name: column_name(&column.name), ..column.clone() }, pass)?;
                let builder = &mut self.entries[index].builder;
                builder.set_wire(aligned(wire, &column.kind, &builder.kind));
            }
        }
        Ok(())
    }

    /// Forgets the spellings that another file's values proved.
    pub fn forget_spellings(&mut self) {
        for Entry { builder, .. } in &mut self.entries {
            builder.reading.spelling = Spelling { decimals: builder.reading.spelling.decimals, ..self.spelling };
        }
    }

    #[cold]
    fn resolve(&mut self, name: NameId, names: &Names, pass: &mut Pass) -> Result<()> {
        let field = names.name(name);
        let inside = |path: &String| {
            let (parent, rest) = path.split_at_checked(field.len())?;
            Some(rest.strip_prefix('.').filter(|_| same_name(parent, field))?.to_string())
        };
        let excluded: Vec<_> = self.spec.exclude.iter().filter_map(inside).collect();
        let inner: Vec<_> = self.paths.iter().filter_map(|path| Some((inside(path)?, path.clone()))).collect();
        let skip = self.skips(field);
        let mut column =
            |name: &str| self.ensure(&Column::new(column_name(name), ColumnType::Unknown, Origin::Inferred), pass);
        let inner = inner.into_iter().map(|(rest, path)| Ok((rest, column(&path)?))).collect::<Result<Vec<_>>>()?;
        let slot = match (!skip).then(|| column(field)).transpose()? {
            column if !inner.is_empty() || !excluded.is_empty() => {
                Slot::Parent(Arc::new(Parent { column, inner, excluded }))
            }
            column => column.map_or(Slot::Skip, Slot::Column),
        };
        self.slots.resize(self.slots.len().max(name + 1), Slot::Unseen);
        self.slots[name] = slot;
        Ok(())
    }

    /// Sets `row` from `cells`, and returns whether any is omitted. After an error the columns must be cut back.
    #[inline]
    pub fn push(&mut self, row: usize, cells: &[Cell], names: &Names, pass: &mut Pass) -> Result<bool> {
        let mut any_omitted = false;
        for (name, value) in cells {
            any_omitted |= matches!(value, Value::Omitted);
            match self.column_of(*name) {
                Some(index) => self.push_value(index, row, value, pass)?,
                None => self.push_other(row, (*name, *value), names, pass)?,
            }
        }
        Ok(any_omitted)
    }

    #[inline(never)]
    fn push_other(&mut self, row: usize, (name, value): Cell, names: &Names, pass: &mut Pass) -> Result<()> {
        match self.slots.get(name) {
            Some(Slot::Skip) => Ok(()),
            Some(Slot::Parent(parent)) => self.push_parent(&parent.clone(), row, &value, pass),
            _ => {
                self.resolve(name, names, pass)?;
                self.push(row, &[(name, value)], names, pass).map(drop)
            }
        }
    }

    fn push_parent(&mut self, parent: &Parent, row: usize, value: &Value, pass: &mut Pass) -> Result<()> {
        let text = value.text()?;
        let object = Some(&*text).filter(|text| text.starts_with(['{', '[']));
        for (path, index) in &parent.inner {
            let inner = object.map(|object| json::at_path(object, path)).transpose()?;
            self.push_inner(*index, row, &inner.unwrap_or_default(), pass)?;
        }
        match (parent.column, object.filter(|_| !parent.excluded.is_empty())) {
            (Some(index), Some(object)) => {
                self.push_inner(index, row, &Value::Nested(&json::without(object, &parent.excluded)?), pass)
            }
            (Some(index), None) => self.push_inner(index, row, value, pass),
            (None, _) => Ok(()),
        }
    }

    #[inline(never)]
    fn push_inner(&mut self, index: usize, row: usize, value: &Value, pass: &mut Pass) -> Result<()> {
        self.push_value(index, row, value, pass)
    }

    #[inline(always)]
    fn push_value(&mut self, index: usize, row: usize, value: &Value, pass: &mut Pass) -> Result<()> {
        if matches!(value, Value::Null | Value::Omitted) {
            return Ok(());
        }
        let entry = &mut self.entries[index];
        let is_inferred = entry.origin == Origin::Inferred;
        let pushed = if entry.builder.len() > row {
            Err(Error::new("the row has it twice").hint("Names that differ only in case are one column."))
        } else if (!is_inferred || keeps_type(&entry.builder.kind, value))
            && entry.builder.push_if_common(row, value, pass)
        {
            Ok(())
        } else {
            self.push_unusual(index, row, value, pass)
        };
        pushed.context(|| format!("column {:?}", self.entries[index].name))?;
        if pass.nanos != 0 { self.push_nanos(index, row, pass) } else { Ok(()) }
    }

    #[inline(never)]
    fn push_unusual(&mut self, index: usize, row: usize, value: &Value, pass: &mut Pass) -> Result<()> {
        let Entry { builder, is_identity, origin, .. } = &mut self.entries[index];
        if *origin != Origin::Inferred || builder.kind == ColumnType::String && !matches!(value, Value::Number(_)) {
            return builder.push(row, value, pass);
        }
        let seen = match (infer(value), *value, pass.syntax) {
            // A library that has no integers writes the key 3 as `3.0`.
            (ColumnType::Float64 | ColumnType::Decimal(_, 1..), Value::Number(text) | Value::Field(text), _)
                if *is_identity && text.trim_end_matches('0').ends_with('.') =>
            {
                ColumnType::Int53
            }
            (ColumnType::String, Value::Field(text), Syntax::Csv { semicolons }) if !*is_identity => {
                infer_spelled(text, self.spelling.decimal_mark.map_or(semicolons, |mark| mark == DecimalMark::Comma))
            }
            (plain, ..) => plain,
        };
        if seen != builder.kind {
            let inexact = matches!(seen, ColumnType::Float64 | ColumnType::Decimal(_, 1..));
            let kind = if *is_identity && inexact { ColumnType::String } else { builder.kind.inferred_with(&seen) };
            self.retype(index, kind, pass);
        }
        let builder = &mut self.entries[index].builder;
        match value {
            // The same text as if the number had been stored first, and the column widened after.
            Value::Number(text) if builder.kind == ColumnType::String && seen == ColumnType::Float64 => {
                builder.push(row, &Value::Float64(text.parse()?), pass)
            }
            _ => builder.push(row, value, pass),
        }
    }

    #[cold]
    fn push_nanos(&mut self, timestamp: usize, row: usize, pass: &mut Pass) -> Result<()> {
        let nanos = Value::Int(std::mem::take(&mut pass.nanos).into());
        let column = Column::new(nanos_column(&self.entries[timestamp].name), ColumnType::Int16, Origin::Described);
        let index = self.ensure(&column, pass)?;
        self.entries[index].builder.push(row, &nanos, pass)
    }

    pub fn truncate(&mut self, rows: usize) {
        self.entries.iter_mut().for_each(|entry| entry.builder.resize(rows.min(entry.builder.len())));
    }

    pub fn columns(&self) -> Vec<Column> {
        self.entries
            .iter()
            .map(|entry| Column::new(entry.name.clone(), entry.builder.kind.clone(), entry.origin))
            .collect()
    }

    pub fn finish(&mut self, rows: usize) -> Result<Vec<ArrayRef>> {
        self.entries.iter_mut().map(|entry| entry.builder.finish(rows)).collect()
    }
}

/// The wire of a `described` type, with its struct fields in the order of the `stored` one, which may have more.
fn aligned(wire: &Wire, described: &ColumnType, stored: &ColumnType) -> Wire {
    match (wire, described, stored) {
        (Wire::Within(wires), ColumnType::Array(from), ColumnType::Array(to)) => {
            Wire::Within(wires.iter().map(|wire| aligned(wire, from, to)).collect())
        }
        (Wire::Within(wires), ColumnType::Struct(from), ColumnType::Struct(to)) => {
            let of = |field: &Column| {
                let (old, wire) = from.iter().zip(wires).find(|(old, _)| same_name(&old.name, &field.name))?;
                Some(aligned(wire, &old.kind, &field.kind))
            };
            Wire::Within(to.iter().map(|field| of(field).unwrap_or_default()).collect())
        }
        _ => wire.clone(),
    }
}
