//! One worker's share of every table, and what each stage of the graph does with it in an epoch.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use tidewell_model::position::without_rank;
use tidewell_model::record::LakeState;
use tidewell_model::{ChangeBatch, Error, Key, Op, Position, Reject, Result, Schema};
use tidewell_operators::state::{RowId, State, TableKey, Update, Version};
use tidewell_operators::{Bounds, Candidates, Epoch, Reorder, Retries, Winners, dedup, earlier_versions, fill};
use tidewell_sinks::{HistoryIndex, Lake, Staged, TableFiles, Writer};
use tidewell_sources::Order;

use crate::Plan;
use crate::cut::{Cut, Mark};
use crate::derived::CurrentChange;
use crate::parcel::{Contents, Parcel, Rows, Seat};
use crate::run::Limits;

pub(crate) struct Shard {
    plan: Arc<Plan>,
    limits: Limits,
    seat: Seat,
    lake: Lake,
    /// As the run found it.
    recovered: Arc<LakeState>,
    tables: Vec<Table>,
    numbers: BTreeMap<String, usize>,
    writer: Writer,
    pub state: Option<State<RowId>>,
    next_row_id: RowId,
    rejects: Vec<Reject>,
    forced: BTreeMap<String, Position>,
    /// The tables that a program builds on.
    pub watched: BTreeSet<String>,
}

struct Table {
    name: String,
    schema: Arc<Schema>,
    /// Whether its rows come in transactions, which a commit must not tear.
    has_transactions: bool,
    reorder: Reorder,
    history: HistoryIndex,
    retry_window: Option<Duration>,
    retries: Option<Retries>,
    winners: Winners,
    floor: Position,
    /// The places of key changes that wait for the old key's values.
    moves: BTreeSet<Position>,
    report: TableFiles,
}

/// An epoch's new rows, sorted and distinct.
#[derive(Clone)]
pub(crate) struct Ordered {
    pub cut: Rc<Cut>,
    /// A table's number, its rows, and whether they are late.
    runs: Vec<(usize, ChangeBatch, bool)>,
    recovered: Vec<Update<RowId>>,
}

/// The rows of a key that a key change has deleted, for the new key's worker to fill values from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lineage {
    table: String,
    rows: Rows,
}

/// The rows that an epoch offers as current. Each table's have consecutive ids.
#[derive(Clone)]
pub(crate) struct Offered {
    pub cut: Rc<Cut>,
    tables: Vec<(usize, RowId, Candidates)>,
}

impl Shard {
    pub fn new(plan: Arc<Plan>, limits: Limits, seat: Seat, lake: Lake, recovered: Arc<LakeState>) -> Self {
        let next_row_id = seat.first_row_id();
        let writer = Writer::new(lake.clone(), (seat.index, seat.peers));
        let (tables, numbers, rejects, forced, watched) = Default::default();
        Self {
            plan,
            limits,
            seat,
            lake,
            recovered,
            tables,
            numbers,
            writer,
            state: None,
            next_row_id,
            rejects,
            forced,
            watched,
        }
    }

    /// This worker's part of the next mark.
    pub fn mark(&self) -> Mark {
        Mark {
            worker: self.seat.index,
            forced: self.forced.clone(),
            is_full: self.held_bytes() > self.limits.held_bytes,
            ..Mark::default()
        }
    }

    fn held_bytes(&self) -> usize {
        self.tables.iter().map(|table| table.reorder.bytes()).sum()
    }

    fn number(&mut self, name: &str, cut: &Cut) -> Result<usize> {
        if let Some(number) = self.numbers.get(name) {
            return Ok(*number);
        }
        if self.tables.len() == TableKey::TABLES_MAX {
            return Err(Error::new(format!("a pipeline can have at most {} tables", TableKey::TABLES_MAX)));
        }
        let schema = cut.schemas[name].clone();
        let source = self.plan.sources.iter().map(|source| &source.spec).find(|source| source.name == schema.source);
        let spec = source.and_then(|source| source.tables.iter().find(|table| table.name == name));
        let order = source.map(|source| source.order);
        let mut history =
            HistoryIndex::new(self.lake.clone(), name, schema.clone(), (self.seat.index, self.seat.peers));
        let stored = self.recovered.tables.get(name);
        stored.iter().flat_map(|table| table.history.iter()).for_each(|file| history.add(file));
        self.tables.push(Table {
            name: name.to_string(),
            schema,
            has_transactions: order == Some(Order::Log),
            reorder: Reorder::default(),
            history,
            // An event with an id and no time is the same event whenever it comes.
            retry_window: spec.and_then(|spec| {
                if order == Some(Order::Arrival) { spec.id.as_ref().map(|_| Duration::MAX) } else { spec.retry_window }
            }),
            retries: None,
            winners: Winners::default(),
            floor: stored.map(|table| table.floor()).unwrap_or_default(),
            moves: BTreeSet::new(),
            report: TableFiles::default(),
        });
        self.numbers.insert(name.to_string(), self.tables.len() - 1);
        Ok(self.tables.len() - 1)
    }

    /// Stage 1: releases the rows that the frontier has passed, and drops the repeats among them.
    pub fn order(&mut self, epoch: Epoch, parcels: Vec<Parcel>, cut: Rc<Cut>) -> Result<(Ordered, Vec<Lineage>)> {
        let recovered = self.receive(epoch, parcels, &cut)?;
        let mut ordered = Ordered { cut: cut.clone(), runs: Vec::new(), recovered };
        let mut lineage = Vec::new();
        if epoch == 0 {
            return Ok((ordered, lineage));
        }
        // History is about to be read, this worker's last files included.
        self.writer.sync()?;
        self.forced.retain(|source, position| *position >= cut.bounds_of(source).release_below);
        for number in 0..self.tables.len() {
            self.release(number, None, &mut ordered, &mut lineage)?;
        }
        let mut largest_first: Vec<_> = (0..self.tables.len()).collect();
        largest_first.sort_by_cached_key(|number| Reverse(self.tables[*number].reorder.bytes()));
        for number in largest_first {
            if cut.commits || self.held_bytes() <= self.limits.held_bytes {
                break;
            }
            self.release(number, Some(self.tables[number].reorder.median()), &mut ordered, &mut lineage)?;
        }
        for table in &mut self.tables {
            table.moves.retain(|place| *place >= cut.bounds_of(&table.schema.source).release_below);
        }
        Ok((ordered, lineage))
    }

    /// Releases a table's rows up to the frontier or, when the buffer is full, up to `forced_to`.
    fn release(
        &mut self,
        number: usize,
        forced_to: Option<Position>,
        ordered: &mut Ordered,
        lineage: &mut Vec<Lineage>,
    ) -> Result<()> {
        let table = &mut self.tables[number];
        if table.reorder.rows() == 0 {
            return Ok(());
        }
        let (bounds, is_forced) = (ordered.cut.bounds_of(&table.schema.source), forced_to.is_some());
        let release_below = bounds.release_below.clone().max(forced_to.unwrap_or_default());
        let released = table.reorder.release(
            &table.schema,
            &Bounds { release_below, ..bounds.clone() },
            ordered.cut.commits || is_forced,
        )?;
        let (late, on_time) = released.rows.split_at(released.late);
        for (rows, is_late) in [(late, true), (on_time, false)].into_iter().filter(|(rows, _)| !rows.is_empty()) {
            let batch = table.distinct(&released.batches, rows, is_late, &mut self.rejects)?;
            // A snapshot is no transaction: it may be committed in parts.
            let ahead =
                (batch.rows_before(&bounds.release_below)..batch.len()).rev().find(|row| batch.op(*row) != Op::Read);
            if let Some(row) = ahead.filter(|_| table.has_transactions) {
                let forced = self.forced.entry(table.schema.source.clone()).or_default();
                *forced = std::mem::take(forced).max(batch.position(row).into());
            }
            lineage.extend(table.lineage(number, &batch, self.state.as_mut().expect("the graph is built"))?);
            ordered.runs.extend((!batch.is_empty()).then_some((number, batch, is_late)));
        }
        Ok(())
    }

    fn receive(&mut self, epoch: Epoch, parcels: Vec<Parcel>, cut: &Cut) -> Result<Vec<Update<RowId>>> {
        self.writer.commit = cut.commit;
        for (name, schema) in &cut.new_schemas {
            let number = self.number(name, cut)?;
            let table = &mut self.tables[number];
            table.schema = schema.clone();
            table.history.set_schema(schema);
            table.winners.conform(schema)?;
        }
        for (name, changes) in
            cut.landed.iter().flat_map(|landed| &landed.history).filter(|(name, _)| cut.schemas.contains_key(*name))
        {
            let number = self.number(name, cut)?;
            changes.remove.iter().for_each(|name| self.tables[number].history.remove(name));
            changes.put.iter().for_each(|file| self.tables[number].history.add(file));
        }
        for (name, place) in &cut.moves {
            let number = self.number(name, cut)?;
            self.tables[number].moves.insert(place.clone());
        }
        let mut recovered = Vec::new();
        for parcel in parcels {
            match parcel.contents {
                Contents::Rows { table, rows, are_new } => {
                    let (number, (batch, rows)) = (self.number(&table, cut)?, rows.open()?);
                    self.tables[number].report.ledger.received += if are_new { rows.len() as u64 } else { 0 };
                    self.tables[number].reorder.push(batch, rows);
                }
                Contents::Rejects(rejects) => {
                    for table in rejects.iter().filter_map(|reject| reject.table.as_ref()) {
                        let number = self.number(table, cut)?;
                        self.tables[number].report.ledger.received += 1;
                        self.tables[number].report.ledger.rejected += 1;
                    }
                    self.rejects.extend(rejects);
                }
                Contents::Recovered { table, versions } => {
                    let number = self.number(&table, cut)?;
                    recovered.extend(
                        versions.into_iter().map(|(key, version)| ((TableKey::new(number, key), ()), epoch, version)),
                    );
                }
            }
        }
        Ok(recovered)
    }

    /// Stage 2: fills in omitted values, writes history, and at a flush offers each key's newest row to the state.
    pub fn apply(
        &mut self,
        epoch: Epoch,
        ordered: Ordered,
        lineage: Vec<Lineage>,
    ) -> Result<(Offered, Vec<Update<RowId>>)> {
        let Ordered { cut, runs, recovered: mut updates } = ordered;
        let state = self.state.as_mut().expect("the graph is built");
        let lineage = lineage
            .into_iter()
            .map(|Lineage { table, rows }| Ok((table, rows.open()?.0)))
            .collect::<Result<Vec<_>>>()?;
        for (number, mut batch, is_late) in runs {
            let table = &mut self.tables[number];
            if batch.omitted.is_some() {
                // The late run just before may hold the earlier version.
                self.writer.sync()?;
                let mut context =
                    table.earlier_versions(number, &batch, |row| batch.omitted_in(row).next().is_some(), state)?;
                context.extend(lineage.iter().filter(|(name, _)| *name == table.name).map(|(_, rows)| rows.clone()));
                batch = fill(&batch, &context)?;
            }
            let file = self.writer.history(&table.name, &batch, is_late)?;
            table.history.add(&file);
            table.report.history.push(file);
            if !table.schema.key().is_empty() {
                table.winners.offer(&batch);
            }
        }
        self.writer.send()?;

        for (name, floor) in &cut.floors {
            let number = self.number(name, &cut)?;
            self.tables[number].raise_floor(
                number,
                floor,
                epoch,
                self.state.as_mut().expect("the graph is built"),
                &mut updates,
            );
        }
        let bytes =
            |tables: &[Table], of: fn(&Winners) -> usize| tables.iter().map(|table| of(&table.winners)).sum::<usize>();
        let live_bytes = bytes(&self.tables, Winners::live_bytes);
        let flushes = cut.commits || live_bytes > self.limits.winners_bytes;
        if !flushes && bytes(&self.tables, Winners::bytes) > 2 * live_bytes + self.limits.epoch_bytes {
            self.tables.iter_mut().try_for_each(|table| table.winners.compact())?;
        }
        let mut offered = Vec::new();
        for (number, table) in self.tables.iter_mut().enumerate().filter(|_| flushes) {
            let Candidates { batches, rows } = table.winners.drain(&table.floor);
            let is_live = |&(batch, row): &(usize, usize)| batches[batch].op(row) != Op::Delete;
            let first_id = self.next_row_id;
            updates.reserve(rows.len());
            for at @ (batch, row) in &rows {
                let value = is_live(at).then(|| {
                    let next = self.next_row_id.saturating_add(1);
                    std::mem::replace(&mut self.next_row_id, next)
                });
                let version = Version { position: batches[*batch].position(*row).into(), value };
                updates.push(((TableKey::new(number, batches[*batch].key(*row)), ()), epoch, version));
            }
            let (live, deleted): (Vec<_>, Vec<_>) = rows.into_iter().partition(is_live);
            if !deleted.is_empty() {
                let tombstones =
                    deleted.iter().map(|(batch, row)| (batches[*batch].key(*row), batches[*batch].position(*row)));
                table.report.tombstones.push(self.writer.tombstones(&table.name, tombstones)?);
            }
            offered.push((number, first_id, Candidates { batches, rows: live }));
        }
        Ok((Offered { cut, tables: offered }, updates))
    }

    /// Stage 3: writes what the state says has changed. An addition is an appended row, and a retraction is reported
    /// for the deletion vectors. `changes` are row ids with their table's number.
    pub fn write(
        &mut self,
        epoch: Epoch,
        offered: Offered,
        mut changes: Vec<((usize, RowId), isize)>,
    ) -> Result<(Staged, Vec<CurrentChange>)> {
        let Offered { cut, tables } = offered;
        self.state.as_mut().expect("the graph is built").advance_to(epoch + 1);
        differential_dataflow::consolidation::consolidate(&mut changes);
        let ids = |number: usize, sign: isize| {
            let of_table = &changes[changes.partition_point(|((table, _), _)| *table < number)..];
            let of_table = of_table.iter().take_while(move |((table, _), _)| *table == number);
            of_table.filter(move |(_, change)| *change == sign).map(|((_, id), _)| id.get())
        };
        let mut watched = Vec::new();
        for (number, first_id, Candidates { batches, rows }) in tables {
            let table = &mut self.tables[number];
            let added: Vec<_> = ids(number, 1).collect();
            let row_bytes = batches.iter().map(ChangeBatch::bytes).sum::<usize>()
                / batches.iter().map(ChangeBatch::len).sum::<usize>().max(1);
            for added in added.chunks((self.limits.winners_bytes / 2 / row_bytes.max(1)).max(1)) {
                let rows: Vec<_> = added.iter().map(|id| rows[(id - first_id.get()) as usize]).collect();
                let batch = ChangeBatch::gather(&table.schema, &batches, &rows)?;
                let file = self.writer.current(&table.name, &batch)?;
                if self.watched.contains(&table.name) {
                    watched.push(CurrentChange {
                        table: table.name.clone(),
                        added: Some((batch, added.to_vec())),
                        retracted: Vec::new(),
                    });
                }
                table.report.current.push((file, RoaringTreemap::from_sorted_iter(added.iter().copied())?));
            }
        }
        let mut staged = Staged::default();
        for (number, table) in self.tables.iter_mut().enumerate() {
            table.report.retracted = RoaringTreemap::from_sorted_iter(ids(number, -1))?;
            if self.watched.contains(&table.name) {
                watched.push(CurrentChange {
                    table: table.name.clone(),
                    added: None,
                    retracted: ids(number, -1).collect(),
                });
            }
            if let Some(held) = cut.commits.then(|| table.reorder.held(&table.schema)).transpose()?.flatten() {
                table.report.ledger.held = held.len() as u64;
                table.report.held.push(self.writer.held(&table.name, &held)?);
            }
            let report = std::mem::take(&mut table.report);
            if report.ledger != Default::default()
                || !report.current.is_empty()
                || !report.retracted.is_empty()
                || !report.tombstones.is_empty()
            {
                staged.tables.insert(table.name.clone(), report);
            }
        }
        if !self.rejects.is_empty() {
            staged.rejects.push(self.writer.rejects(&std::mem::take(&mut self.rejects))?);
        }
        if self.seat.index == 0 {
            (staged.schemas, staged.floors, staged.sources) =
                (cut.new_schemas.clone(), cut.all_floors.clone(), cut.sources.clone());
        }
        if cut.commits { self.writer.sync() } else { self.writer.send() }?;
        Ok((staged, watched))
    }
}

impl Table {
    /// The released `rows` that are neither repeats nor conflicts. All are counted.
    fn distinct(
        &mut self,
        batches: &[ChangeBatch],
        rows: &[(usize, usize)],
        is_late: bool,
        rejects: &mut Vec<Reject>,
    ) -> Result<ChangeBatch> {
        let distinct = dedup(&self.schema, batches, rows, &mut self.history)?;
        let mut batch = distinct.rows;
        if let Some(window) = self.retry_window {
            let retries = self.retries.get_or_insert_with(|| Retries::new(window, !self.schema.key().is_empty()));
            batch = retries.filter(&batch, &mut self.history)?;
        }
        let rejected_before = rejects.len();
        for conflicts in &distinct.conflicts {
            let mut json = arrow::json::LineDelimitedWriter::new(Vec::new());
            json.write(&conflicts.values()?)?;
            rejects.extend(json.into_inner().split(|byte| *byte == b'\n').zip(0..conflicts.len()).map(|(raw, row)| {
                Reject {
                    source: self.schema.source.clone(),
                    table: Some(self.name.clone()),
                    place: format!("position {}", Position::from(conflicts.position(row))),
                    reason: "conflict: another row with this key and position has other values".to_string(),
                    raw: Some(raw.to_vec()),
                }
            }));
        }
        let (ledger, rejected) = (&mut self.report.ledger, rejects.len() - rejected_before);
        ledger.applied += batch.len() as u64;
        ledger.late += if is_late { batch.len() as u64 } else { 0 };
        ledger.rejected += rejected as u64;
        ledger.duplicate += (rows.len() - batch.len() - rejected) as u64;
        Ok(batch)
    }

    fn earlier_versions(
        &mut self,
        number: usize,
        batch: &ChangeBatch,
        wanted: impl Fn(usize) -> bool,
        state: &mut State<RowId>,
    ) -> Result<Vec<ChangeBatch>> {
        let newest = |key| {
            let settled = state.get(TableKey::new(number, key)).map(|version| Position::from(&version.position[..]));
            settled.max(self.winners.get(key).map(|(position, _)| position.into()))
        };
        earlier_versions(batch, (0..batch.len()).filter(|row| wanted(*row)), newest, &mut self.history)
    }

    /// What other workers need of the keys that `batch` deletes in key changes.
    fn lineage(&mut self, number: usize, batch: &ChangeBatch, state: &mut State<RowId>) -> Result<Vec<Lineage>> {
        if self.moves.is_empty() {
            return Ok(Vec::new());
        }
        let is_moved = |row: &usize| {
            batch.op(*row) == Op::Delete && self.moves.contains(&without_rank(batch.position(*row)).into())
        };
        let keys: BTreeSet<_> = (0..batch.len()).filter(is_moved).map(|row| batch.key(row)).collect();
        let own = batch.filter(|row| keys.contains(&batch.key(row)))?;
        let earlier = self.earlier_versions(number, &own, |_| true, state)?;
        let rows = earlier.iter().chain([&own]).filter(|rows| !rows.is_empty());
        rows.map(|rows| Ok(Lineage { table: self.name.clone(), rows: Rows::Encoded(rows.encode()?) })).collect()
    }

    /// Deletes every key whose newest version is below `floor`.
    fn raise_floor(
        &mut self,
        number: usize,
        floor: &Position,
        epoch: Epoch,
        state: &mut State<RowId>,
        updates: &mut Vec<Update<RowId>>,
    ) {
        if *floor <= self.floor {
            return;
        }
        let dies = |position: &[u8]| (&self.floor[..]..&floor[..]).contains(&position);
        let pending_dies = |key| self.winners.get(key).is_some_and(|(position, is_live)| is_live && dies(position));
        let mut derived = self.winners.keys().filter(|key| pending_dies(*key)).count() as u64;
        state.scan(TableKey::new(number, Key::default()), |key, version| {
            if key.table() == number && version.value.is_some() && dies(&version.position) {
                derived += u64::from(self.winners.get(key.key()).is_none());
                updates.push(((key, ()), epoch, Version { position: floor[..].into(), value: None }));
            }
            key.table() == number
        });
        self.report.ledger.derived_deletes += derived;
        self.floor = floor.clone();
    }
}
