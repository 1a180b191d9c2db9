//! The thread that reads a database, and the loads that all modes share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidewell_model::Result;

use super::connection::Connection;
use super::outbox::Outbox;
use super::page::Entry;
use super::progress::Load;
use super::row::Row;
use super::scan::{self, Scan};
use super::table::{self, Table};
use super::{Config, Mode, cdc, poll};
use crate::kafka::Kafka;
use crate::{Catalog, Finding};

const ROUND_MAX: Duration = Duration::from_secs(30);

pub struct Reader {
    pub config: Arc<Config>,
    pub catalog: Arc<Catalog>,
    pub connection: Connection,
    pub outbox: Outbox,
    pub once: bool,
    /// The tables that `tidewell reload` named, until their loads have been started.
    pub reload: Vec<String>,
}

impl Reader {
    pub fn run(&mut self, kafka: Option<Kafka>) -> Result<()> {
        table::unmet_exclusions(&mut self.connection, &self.catalog)?.iter().for_each(Finding::log);
        if self.config.mode == Mode::Cdc { cdc::follow(self) } else { poll::follow(self, kafka) }
    }

    /// Messages that never stop coming must not keep new columns, new tables and sweeps waiting.
    pub fn is_round_over(&self, started: Instant) -> bool {
        !self.once && started.elapsed() > ROUND_MAX
    }

    /// Finishes the loads that these tables have pending. `filter` can leave rows out of a first load.
    pub fn load(&mut self, tables: &[Arc<Table>], filter: impl Fn(&Table, &mut Vec<Row>)) -> Result<()> {
        let (mut first, mut again) = (Vec::new(), Vec::new());
        for table in tables {
            match self.outbox.progress.table(table.name()).load.clone() {
                Some(Load::First(remaining)) => first.push(Scan { table: table.clone(), remaining }),
                Some(Load::Again) => again.push(table.clone()),
                None => continue,
            }
            tracing::info!("loading {}", table.source());
        }
        let outbox = &mut self.outbox;
        scan::run(&self.connection, first, |Scan { table, remaining }, mut rows| {
            filter(table, &mut rows);
            let entries = rows.into_iter().map(Entry::read).collect();
            if table.index.is_empty() {
                return outbox.observe(table, entries);
            }
            outbox.progress.table(table.name()).load = Some(Load::First(remaining.clone()));
            outbox.append(table, entries)
        })?;
        self.compare(&again)?;
        tables.iter().for_each(|table| self.outbox.progress.table(table.name()).load = None);
        self.outbox.save()
    }

    /// Reads whole tables, and records how they differ from the lake.
    pub fn compare(&mut self, tables: &[Arc<Table>]) -> Result<()> {
        self.pass_over(tables, tables, |outbox, table, entries| outbox.observe(table, entries))
    }

    /// Reads only the keys of tables, and records the deletes.
    pub fn sweep(&mut self, tables: &[Arc<Table>]) -> Result<()> {
        let keys = tables.iter().map(|table| table.keys_only().map(Arc::new)).collect::<Result<Vec<_>>>()?;
        self.pass_over(tables, &keys, |outbox, table, entries| {
            let mirror = outbox.mirror(table)?;
            mirror.keys(table, entries)?.into_iter().for_each(|key| mirror.see(key));
            Ok(())
        })
    }

    /// Scans `views` of the tables, and then deletes the rows whose keys `see` did not mark as seen.
    fn pass_over(
        &mut self,
        tables: &[Arc<Table>],
        views: &[Arc<Table>],
        see: impl Fn(&mut Outbox, &Arc<Table>, Vec<Entry>) -> Result<()>,
    ) -> Result<()> {
        for table in tables {
            self.outbox.mirror(table)?.forget_seen();
        }
        let scans = views.iter().cloned().map(Scan::whole).collect();
        scan::run(&self.connection, scans, |scan, rows| {
            see(&mut self.outbox, &scan.table, rows.into_iter().map(Entry::read).collect())
        })?;
        tables.iter().try_for_each(|table| self.outbox.delete_unseen(table))
    }
}
