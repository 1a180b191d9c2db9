//! Makes `current` and the tombstones again, from history alone.

use std::sync::Arc;

use roaring::RoaringTreemap;
use tidewell_model::record::LakeState;
use tidewell_model::{ChangeBatch, Error, Op, Result, Schema};
use tidewell_sinks::store::in_parallel;
use tidewell_sinks::{Committer, Lake, Staged, TableFiles, Writer, stored};

use crate::newest::Version;
use crate::{Period, Table, threads};

/// Rebuilds every table in one commit. `configured` gives what today's config says of a table: the key and
/// `delete_when` of app events are taken from it.
pub fn rebuild(lake: &Lake, configured: impl Fn(&str) -> Option<Schema>) -> Result<LakeState> {
    let state = lake.state()?;
    let mut staged = Staged::default();
    // A table with no row is left for the next run, which reads its source again if the rules have changed.
    let has_rows = |table: &Table| {
        let ledger = state.tables[table.name].ledger;
        ledger.applied + ledger.held > 0
    };
    for mut table in Table::all(lake, &state)?.into_iter().filter(has_rows) {
        if let Some(rules) =
            configured(table.name).filter(|rules| rules.delete_when.is_some() && table.schema.delete_when.is_some())
        {
            let key = rules.key.filter(|key| !key.is_empty()).or_else(|| table.schema.key.clone());
            table.schema = Arc::new(Schema { key, delete_when: rules.delete_when, ..(*table.schema).clone() });
        }
        if table.has_key() {
            staged.tables.insert(table.name.to_string(), table.rebuilt_files(state.commit + 1)?);
            staged.schemas.insert(table.name.to_string(), table.schema.clone());
        }
    }
    Committer::rebuild(lake.clone(), state, staged)
}

impl Table<'_> {
    fn rebuilt_files(&self, commit: u64) -> Result<TableFiles> {
        let new_writer = || {
            let mut writer = Writer::new(self.lake.clone(), (0, 1));
            writer.commit = commit;
            writer
        };
        let all = Period::default();
        let newest = self.by_key::<Version>(&all)?;
        let current =
            in_parallel(threads(), &newest.live(&self.floor(&all)), |picked| {
                let parts = self
                    .fetch(picked, None)?
                    .iter()
                    .map(|stored| stored::to_changes(stored, &self.schema))
                    .collect::<Result<Vec<_>>>()?;
                let (rows, mut writer) = (ChangeBatch::concat(&self.schema, &parts)?, new_writer());
                if let Some(name) = self.schema.key().iter().find(|name| {
                    self.schema.find(name).is_none_or(|index| rows.columns[index].logical_null_count() > 0)
                }) {
                    return Err(Error::usage(format!(
                        "column {name:?} can't be the key of {}: some rows lack it",
                        self.name
                    )));
                }
                let file = writer.current(self.name, &rows)?;
                writer.sync().map(|()| (file, RoaringTreemap::new()))
            })?;
        let deleted: Vec<_> = newest.iter().filter(|(_, version)| version.op == Op::Delete).collect();
        let mut writer = new_writer();
        let tombstones = deleted
            .chunks(1 << 20)
            .map(|some| writer.tombstones(self.name, some.iter().map(|(key, version)| (**key, &version.position[..]))));
        let tombstones = tombstones.collect::<Result<_>>()?;
        writer.sync()?;
        Ok(TableFiles { current, tombstones, ..TableFiles::default() })
    }
}
