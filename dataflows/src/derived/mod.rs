//! The library interface: a program builds on tables' current state, and its results are committed with them.
//!
//! ```text
//! write ─±rows of current─► the program's operators ─exchange by key─► derive ─► committer
//!   └──────────────────────────── report ─────────────────────────────────┘
//! ```
//! The report passes through `derive`, which adds the derived tables' files to it. So both are in one commit.
//! A restart computes the results afresh from `current`, and commits only where they differ from the stored ones.

mod datum;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use foldhash::HashMap;
use tidewell_model::record::{LakeState, Part};
use tidewell_model::{ChangeBatch, Column, Error, Key, Origin, Result, Schema};
use tidewell_operators::{Epoch, per_epoch};
use tidewell_sinks::{Lake, recovered_ids, stored};
use tidewell_sources::Declared;
use timely::dataflow::StreamVec;
use timely::dataflow::operators::vec::{Filter, Map, ToStream};
use timely::dataflow::operators::{Concat, Exchange};

pub use self::datum::{Datum, Row};
use self::table::{DerivedTable, Event};
use crate::committing::Report;
use crate::parcel::{Json, Seat};
use crate::{Control, Plan};

/// Builds a program's part of the dataflow. Every worker calls it once, and all must build the same.
pub type Program = Arc<dyn Fn(&mut Tables<'_>) -> Result<()> + Send + Sync>;

pub type Rows<'scope> = VecCollection<'scope, Epoch, Row, isize>;

/// What an epoch changed in one worker's share of a table's `current`.
#[derive(Clone)]
pub(crate) struct CurrentChange {
    pub table: String,
    /// With their row ids.
    pub added: Option<(ChangeBatch, Vec<u64>)>,
    pub retracted: Vec<u64>,
}

/// A running pipeline's tables, as a program sees them.
pub struct Tables<'scope> {
    pub(crate) context: Context,
    pub(crate) changes: StreamVec<'scope, Epoch, CurrentChange>,
    pub(crate) reports: StreamVec<'scope, Epoch, Json<Report>>,
    /// The tables whose changes are wanted.
    pub(crate) watched: BTreeSet<String>,
}

pub(crate) struct Context {
    pub plan: Arc<Plan>,
    pub lake: Lake,
    pub state: Arc<LakeState>,
    pub seat: Seat,
    pub control: Arc<Control>,
}

impl<'scope> Tables<'scope> {
    /// The current rows of `table`, with the values of `columns`. A column that the table lacks so far is null.
    pub fn current(&mut self, table: &str, columns: &[&str]) -> Result<Rows<'scope>> {
        let Context { plan, state, seat, control, .. } = &self.context;
        let mut specs = plan.sources.iter().flat_map(|source| &source.spec.tables);
        if !state.tables.contains_key(table) && !specs.any(|spec| spec.name == table || spec.is_pattern()) {
            return Err(Error::usage(format!("the pipeline has no table {table:?}")));
        }
        self.watched.insert(table.to_string());
        let (name, columns): (_, Vec<_>) = (table.to_string(), columns.iter().map(|name| name.to_string()).collect());
        let (peers, control) = (seat.peers, control.clone());
        let recovered = self.context.stored_rows(table, &columns)?.to_stream(self.changes.scope());
        let recovered = recovered.exchange(move |(key, _, _)| key.shard(peers) as u64);
        // The state retracts a row by its id, so the values are kept here.
        let mut live: HashMap<u64, Row> = HashMap::default();
        let changes = self.changes.clone().filter(move |change| change.table == name);
        let (updates, _) = per_epoch::<_, _, _, ()>("Current", changes, recovered, move |epoch, changes, recovered| {
            let mut added: Vec<_> = recovered.into_iter().map(|(_, id, row)| (id, row)).collect();
            for (batch, ids) in changes.iter().filter_map(|change| change.added.as_ref()) {
                added.extend(ids.iter().copied().zip(control.ok(datum::rows(batch, &columns)).unwrap_or_default()));
            }
            let mut updates: Vec<_> = added.iter().map(|(_, row)| (row.clone(), epoch, 1)).collect();
            live.extend(added);
            let retracted = changes.iter().flat_map(|change| &change.retracted);
            updates.extend(retracted.filter_map(|id| Some((live.remove(id)?, epoch, -1))));
            (updates, Vec::new())
        });
        Ok(updates.as_collection())
    }

    /// Has `rows` committed as the table `name`, with history and current state like any other.
    ///
    /// `columns` are names and types as a config spells them. The first `key_columns` are the key, and at each
    /// commit no two rows may have the same.
    pub fn commit(
        &mut self,
        name: &str,
        columns: &[(&str, &str)],
        key_columns: usize,
        rows: Rows<'scope>,
    ) -> Result<()> {
        let schema = self.context.schema(name, columns, key_columns)?;
        let names: Vec<_> = columns.iter().map(|(name, _)| name.to_string()).collect();
        let stored = self.context.stored_rows(name, &names)?.into_iter().map(|(_, id, row)| (row, Event::Stored(id)));
        let events = rows
            .inner
            .map(|(row, _, change)| (row, Event::Changed(change)))
            .concat(stored.to_stream(self.changes.scope()));
        let events = events.exchange(move |(row, _)| differential_dataflow::Hashable::hashed(&row.get(..key_columns)));

        let Context { lake, seat, control, state, .. } = &self.context;
        let mut table = DerivedTable::new(name, schema, names, lake.clone(), *seat, state.commit + 1);
        let control = control.clone();
        (self.reports, _) =
            per_epoch::<_, _, _, ()>("Derive", self.reports.clone(), events, move |_, mut reports, events| {
                table.take(events);
                // A failure anywhere in the program's part must stop the commit, as one in the pipeline's does.
                reports.retain_mut(|Json(report)| {
                    !control.has_failed() && (!report.commits || control.ok(table.write(&mut report.staged)).is_some())
                });
                (reports, Vec::new())
            });
        Ok(())
    }
}

impl Context {
    fn schema(&self, name: &str, columns: &[(&str, &str)], key_columns: usize) -> Result<Arc<Schema>> {
        let mut specs = self.plan.sources.iter().flat_map(|source| &source.spec.tables);
        let stored = self.state.tables.get(name).map(|table| &table.schema);
        if specs.any(|spec| spec.name == name)
            || stored.is_some_and(|schema| !schema.source.is_empty())
            || tidewell_sources::table_name(name) != name
        {
            return Err(Error::usage(format!(
                "a derived table needs a name of its own, in lower case, and {name:?} is not one"
            )));
        }
        let column = |(name, kind): &(&str, &str)| {
            Ok(Column::new(*name, kind.parse::<Declared>().map_err(Error::usage)?.kind, Origin::Declared))
        };
        let columns = columns.iter().map(column).collect::<Result<Vec<_>>>()?;
        let key = columns.get(..key_columns).filter(|key| !key.is_empty());
        let key =
            key.ok_or_else(|| Error::usage(format!("the key of {name} must be 1 to {} columns", columns.len())))?;
        let schema =
            Schema { key: Some(key.iter().map(|column| column.name.clone()).collect()), columns, ..Schema::default() };
        let fitted = stored.map_or(Ok(schema.clone()), |stored| schema.join(stored).and_then(|_| stored.join(&schema)));
        fitted.map(Arc::new).map_err(|error| error.within(format!("table {name} no longer fits its lake")))
    }

    /// This worker's share of a table's `current`, as the run found it: keys, row ids and values.
    fn stored_rows(&self, name: &str, columns: &[String]) -> Result<Vec<(Key, u64, Row)>> {
        let Some(table) = self.state.tables.get(name) else { return Ok(Vec::new()) };
        let wanted = [stored::identity(&table.schema).1, columns.to_vec()].concat();
        let mut rows = Vec::new();
        for (file, first_id) in recovered_ids(&table.current).skip(self.seat.index).step_by(self.seat.peers) {
            let (opened, live, deleted) = self.lake.open_live(&Part::Current.folder(name), file)?;
            let mut ids = (0..file.rows).filter(|row| !deleted.contains(*row as u32)).map(|row| first_id + row);
            for batch in opened.read(Some(&wanted), live)? {
                let batch = stored::to_changes(&batch?, &table.schema)?;
                let values = datum::rows(&batch, columns)?.into_iter().zip(&mut ids).enumerate();
                rows.extend(values.map(|(row, (values, id))| (batch.key(row), id, values)));
            }
        }
        Ok(rows)
    }
}
