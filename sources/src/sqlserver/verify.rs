//! `tidewell verify`: compares the lake's current state with the live tables.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tidewell_model::{Key, Op, Result, nanos_column, same_name};

use super::cdc::job::{Crossing, Fence};
use super::cdc::log::Log;
use super::connection::Connection;
use super::database::Database;
use super::mirror::Mirror;
use super::page::Entry;
use super::progress::{Lsn, Progress};
use super::scan::{self, Scan};
use super::table::{self, Table, key_text};
use super::{Config, Mode};
use crate::catalog::column_name;
use crate::{Catalog, CurrentRows, Finding, Offsets, counted};

/// The keys of this many differences are kept, to show a few of those that remain.
const EXAMPLES_KEPT: usize = 1000;
const EXAMPLES_SHOWN: usize = 3;

/// How the table differs from the lake at a key, as the change that would mend the lake, and perhaps the key's text.
type Differences = HashMap<Key, (Op, Option<String>)>;

pub fn verify(
    config: &Arc<Config>,
    catalog: &Catalog,
    offsets: &Offsets,
    lake: &dyn CurrentRows,
) -> Result<Vec<Finding>> {
    let (mut connection, progress) = (Connection::new(config)?, Progress::from_offsets(offsets)?);
    let is_cdc = config.mode == Mode::Cdc;
    let mut findings = Vec::new();
    for wanted in table::wanted(&table::listed(&mut connection)?, catalog, |table| table.is_captured || !is_cdc)? {
        let mut table = Table::describe(&mut connection, wanted)?;
        if table.key.is_empty() {
            continue;
        }
        let log = is_cdc.then(|| Log::read(&mut connection)).transpose()?;
        if let Some(instance) = log.as_ref().and_then(|log| log.of(&table).next_back()) {
            table = instance.scan_view(&mut connection, &table)?;
        }
        let table = Arc::new(table);
        // A column that the table has dropped keeps its old values in the lake.
        let names: Vec<_> = table.fields.iter().map(|field| column_name(&field.name)).collect();
        let is_read =
            |name: &str| names.iter().any(|read| same_name(read, name) || same_name(&nanos_column(read), name));
        let mut mirror = Mirror::of_lake(lake, &catalog.spec, table.name(), is_read)?;
        let (rows, mut differences) = compare(&connection, &table, &mut mirror)?;
        let found = differences.len();
        if let Some(mark) = progress.tables.get(table.name()).and_then(|table| table.log.as_ref()).filter(|_| found > 0)
        {
            excuse_later_changes(&mut connection, &table, mark.lsn, &mut mirror, &mut differences)?;
        }
        findings.push(report(&table, is_cdc, rows, found - differences.len(), &differences));
    }
    Ok(findings)
}

/// Returns the number of rows in the table too.
fn compare(connection: &Connection, table: &Arc<Table>, mirror: &mut Mirror) -> Result<(usize, Differences)> {
    let (mut count, mut differences, places) = (0, Differences::default(), table.places(&table.key));
    scan::run(connection, vec![Scan::whole(table.clone())], |_, rows| {
        count += rows.len();
        for (key, entry) in mirror.compare(table, rows.into_iter().map(Entry::read).collect())? {
            let example =
                (differences.len() < EXAMPLES_KEPT).then(|| key_text(&entry.row, places.iter().copied()).join(", "));
            differences.extend(key.map(|key| (key, (entry.op, example))));
        }
        Ok(())
    })?;
    differences.extend(mirror.take_unseen().into_iter().map(|key| (key, (Op::Delete, None))));
    Ok((count, differences))
}

/// A key that has changed since the lake's LSN is expected to differ.
fn excuse_later_changes(
    connection: &mut Connection,
    table: &Arc<Table>,
    lsn: Lsn,
    mirror: &mut Mirror,
    differences: &mut Differences,
) -> Result<()> {
    let database = Database::read(connection)?;
    let fence = Fence::set(connection, &database)?;
    while let Crossing::Waiting = fence.check(connection, &database)? {
        std::thread::sleep(fence.age().min(Duration::from_secs(1)));
    }
    let (log, places) = (Log::read(connection)?, table.places(&table.key));
    let mut excuse =
        |entries| mirror.keys(table, entries).map(|keys| keys.iter().for_each(|key| _ = differences.remove(key)));
    let mut entries = Vec::new();
    for instance in log.of(table) {
        instance.changed_keys(
            connection,
            &table.select_only(&table.key, "t"),
            lsn..=log.end.unwrap_or_default(),
            |row| {
                entries.push(Entry::read(row.spread(&places)));
                if entries.len() < EXAMPLES_KEPT { Ok(()) } else { excuse(std::mem::take(&mut entries)) }
            },
        )?;
    }
    excuse(entries)
}

fn report(table: &Table, is_cdc: bool, rows: usize, excused: usize, differences: &Differences) -> Finding {
    let (name, source) = (table.name(), table.source());
    if differences.is_empty() {
        let later =
            if excused > 0 { format!(", but for {excused} that changed after the last commit") } else { String::new() };
        return Finding::fine(format!("table {name} equals the {} of {source}{later}", counted(rows, "row")));
    }
    let count = |op| differences.values().filter(|(found, _)| *found == op).count();
    let mut examples: Vec<_> = differences.values().filter_map(|(_, example)| example.as_deref()).collect();
    examples.sort_unstable();
    examples.truncate(EXAMPLES_SHOWN);
    let examples = if examples.is_empty() { String::new() } else { format!(", among them the keys {examples:?}") };
    let (missing, extra, different) = (count(Op::Insert), count(Op::Delete), count(Op::Update));
    let behind = if is_cdc { "" } else { "The table may just have changed since the last commit. If not, " };
    Finding::problem(format!(
        "table {name} differs from {source}: {missing} missing, {extra} extra, {different} different{examples}"
    ))
    .hint(format!("{behind}`tidewell reload CONFIG {name}` records the differences."))
}
