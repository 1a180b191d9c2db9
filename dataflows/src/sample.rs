//! Reads a source without a dataflow and without writing, for `init`, `check` and `profile`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use tidewell_model::record::LakeState;
use tidewell_model::{ColumnType, Error, Result};
use tidewell_sources::{
    Carry, Catalog, Connector, Declared, Decoded, Decoder, Finding, Offsets, Opening, Order, Severity,
};

use crate::{Plan, SourcePlan, recovery};

const CHUNK_BYTES: usize = 256 << 10;
const CHECKED_MESSAGES: u64 = 10_000;

/// Decodes a source from its start, a chunk of each partition in turn, until about `messages_max` are read.
/// `visit` is given each chunk with its partition's name.
pub fn sample(plan: &Plan, source: &SourcePlan, messages_max: u64, visit: impl FnMut(&str, Decoded)) -> Result<()> {
    if source.spec.order == Order::Exact {
        let name = &source.spec.name;
        return Err(Error::usage(format!(
            "source {name} gives each change once and in order, so there is nothing to sample"
        )));
    }
    let catalog = Arc::new(Catalog::new(source.spec.clone(), [])?);
    read(&mut *open(plan, source, Offsets::new())?, catalog, messages_max, visit)
}

/// What a source says of running it on the lake at `state`, and what comes of trying a few of its messages.
pub fn check(plan: &Plan, source: &SourcePlan, state: &LakeState) -> Vec<Finding> {
    let mut findings = Vec::new();
    let tried = recovery::fit(&source.spec, state).and_then(|(start, catalog)| {
        let mut connector = open(plan, source, start.offsets)?;
        findings = connector.check()?;
        if source.spec.order == Order::Exact || findings.iter().any(|finding| finding.severity == Severity::Problem) {
            return Ok(());
        }
        let (mut rejects, mut messages) = (Vec::new(), 0);
        read(&mut *connector, catalog, CHECKED_MESSAGES, |_, decoded| {
            messages += decoded.messages;
            rejects.extend(decoded.rejects);
        })?;
        findings.push(match rejects.first() {
            Some(first) => Error::new(format!("{} of {messages} messages would be rejected", rejects.len()))
                .detail(format!("{}: {}", first.place, first.reason))
                .into(),
            None => Finding::fine(format!("tried {messages} new messages")),
        });
        findings.extend(unmet_names(plan, source)?);
        Ok(())
    });
    findings.extend(tried.err().map(Finding::from));
    findings
}

/// Warns of the tables and columns that the config names and the first messages lack, as a slip of spelling leaves.
fn unmet_names(plan: &Plan, source: &SourcePlan) -> Result<Vec<Finding>> {
    // Excluded columns are read too, only to see whether they are there.
    let mut spec = source.spec.clone();
    for table in spec.tables.iter_mut().map(Arc::make_mut) {
        let text = Declared { kind: ColumnType::String, unit: None };
        table.columns.extend(table.exclude.drain(..).map(|name| (name, text.clone())));
    }
    let (catalog, mut messages) = (Arc::new(Catalog::new(spec, [])?), 0);
    let mut met = BTreeMap::<String, BTreeSet<String>>::new();
    read(&mut *open(plan, source, Offsets::new())?, catalog.clone(), CHECKED_MESSAGES, |_, decoded| {
        messages += decoded.messages - (decoded.rejects.len() as u64).min(decoded.messages);
        for (table, batch) in &decoded.batches {
            let columns = batch.schema.columns.iter().zip(&batch.columns);
            let filled = columns.filter(|(_, values)| values.logical_null_count() < values.len());
            let filled: Vec<_> = filled.map(|(column, _)| column.name.to_lowercase()).collect();
            for (_, entry) in catalog.route(batch.schema.upstream.as_deref()).iter().filter(|(name, _)| name == table) {
                met.entry(entry.name.clone()).or_default().extend(filled.clone());
            }
        }
    })?;
    let mut findings = Vec::new();
    for table in source.spec.tables.iter().filter(|_| messages > 0) {
        let lack = |what: String| Finding::warning(format!("none of the first {messages} messages has {what}"));
        let Some(met) = met.get(&table.name) else {
            findings.push(lack(format!("a row for table {}", table.name)).hint("Check the spelling of its `from`."));
            continue;
        };
        let named = (table.exclude.iter().map(|name| ("exclude", name)))
            .chain(table.columns.iter().map(|(name, _)| ("columns", name)))
            .chain(table.delete_when.iter().map(|(name, _)| ("delete_when", name)));
        findings.extend(named.filter(|(_, name)| !met.contains(&name.to_lowercase())).map(|(setting, name)| {
            lack(format!("a value for {name:?}"))
                .hint(format!("Check its spelling in tables.{}.{setting}.", table.name))
        }));
    }
    Ok(findings)
}

/// A source's connector as the lake at `state` leaves it, to ask things of.
pub fn inspect(plan: &Plan, source: &SourcePlan, state: &LakeState) -> Result<Box<dyn Connector>> {
    open(plan, source, state.sources.get(&source.spec.name).map(|source| source.offsets.clone()).unwrap_or_default())
}

fn open(plan: &Plan, source: &SourcePlan, offsets: Offsets) -> Result<Box<dyn Connector>> {
    let current = Arc::new(recovery::Current(plan.lake()?));
    source.connector.open(
        plan,
        &source.spec,
        Opening { offsets, is_rewound: false, once: true, process: (0, 1), current, reload: Vec::new() },
    )
}

fn read(
    connector: &mut dyn Connector,
    catalog: Arc<Catalog>,
    messages_max: u64,
    mut visit: impl FnMut(&str, Decoded),
) -> Result<()> {
    let mut partitions = VecDeque::from(connector.discover()?);
    let (mut decoder, mut carry, mut messages, mut arrival) = (Decoder::new(catalog), Carry::default(), 0, 0);
    while let Some(mut partition) = partitions.pop_front().filter(|_| messages < messages_max) {
        let Some(chunk) = partition.wait(CHUNK_BYTES)? else { continue };
        let mut decoded = decoder.decode(partition.name(), &chunk.payload, arrival)?;
        decoder.stitch(partition.name(), arrival, &mut carry, &mut decoded)?;
        (messages, arrival) = (messages + decoded.messages, arrival + chunk.payload.bytes() as u64);
        visit(partition.name(), decoded);
        partitions.push_back(partition);
    }
    Ok(())
}
