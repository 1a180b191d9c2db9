//! Reads whole tables on several connections, a range of keys at a time, with no lock beyond the row being read.
//!
//! Only the server compares keys, since their order depends on collations.

use std::collections::VecDeque;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tidewell_model::{Context, Error, Result};

use super::column::Column;
use super::connection::Connection;
use super::page::Pager;
use super::row::Row;
use super::sql::{Query, list};
use super::table::{KeyText, Table, key_text};

/// The keys above `after`, up to and including `through`. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    after: Option<KeyText>,
    through: Option<KeyText>,
}

/// A table, and the ranges of it that are still to be read.
pub struct Scan {
    pub table: Arc<Table>,
    pub remaining: Vec<KeyRange>,
}

enum Step {
    /// The range with no upper limit was cut in two at this key.
    Split(KeyText),
    /// Rows of a range, and what is left of the range after them.
    Rows { rows: Vec<Row>, through: Option<KeyText>, rest: Option<KeyRange> },
}

/// Each range or step, with the number of its scan.
type Work = Mutex<VecDeque<(usize, KeyRange)>>;
type Steps = SyncSender<Result<(usize, Step)>>;

impl Scan {
    pub fn whole(table: Arc<Table>) -> Self {
        Self { table, remaining: vec![KeyRange::default()] }
    }

    fn take(&mut self, step: Step) -> Option<Vec<Row>> {
        match step {
            Step::Split(key) => {
                self.remaining.iter_mut().for_each(|range| _ = range.through.get_or_insert_with(|| key.clone()));
                self.remaining.push(KeyRange { after: Some(key), through: None });
                None
            }
            Step::Rows { rows, through, rest } => {
                self.remaining.retain(|range| range.through != through);
                self.remaining.extend(rest);
                Some(rows)
            }
        }
    }
}

/// Calls `each` with every page of rows, and with the scan as it stands after that page.
///
/// A table with no index to page by is read in one query, and starts again if that fails, so its rows can repeat.
pub fn run(
    connection: &Connection,
    mut scans: Vec<Scan>,
    mut each: impl FnMut(&Scan, Vec<Row>) -> Result<()>,
) -> Result<()> {
    let connections = connection.config().connections();
    let tables: Vec<_> = scans.iter().map(|scan| scan.table.clone()).collect();
    let ranges = scans
        .iter()
        .enumerate()
        .flat_map(|(number, scan)| scan.remaining.iter().map(move |range| (number, range.clone())));
    let work = Mutex::new(ranges.collect());
    std::thread::scope(|scope| {
        let (sender, steps) = sync_channel(connections);
        for _ in 0..connections {
            let (mut connection, sender, tables, work) = (connection.another()?, sender.clone(), &tables, &work);
            scope.spawn(move || {
                read_ranges(&mut connection, tables, work, &sender).map_err(|error| sender.send(Err(error)).is_ok())
            });
        }
        drop(sender);
        for step in steps {
            let (number, step) = step?;
            if let Some(rows) = scans[number].take(step) {
                each(&scans[number], rows)?;
            }
        }
        Ok(())
    })
}

fn read_ranges(connection: &mut Connection, tables: &[Arc<Table>], work: &Work, steps: &Steps) -> Result<()> {
    let send = |number, step| steps.send(Ok((number, step))).map_err(|_| Error::new("the scan was stopped"));
    loop {
        // The lock is held while a range is cut, so that no connection gives up when more work is on its way.
        let mut waiting = work.lock().expect("a panic ends the process");
        let Some((number, mut range)) = waiting.pop_front() else { return Ok(()) };
        let table = &tables[number];
        if range.through.is_none()
            && let Some(key) = boundary(connection, table, &range).context(|| table.unreadable())?
        {
            send(number, Step::Split(key.clone()))?;
            waiting.push_back((number, KeyRange { after: Some(key.clone()), through: None }));
            range.through = Some(key);
        }
        drop(waiting);
        read_range(connection, table, range, |step| send(number, step)).context(|| table.unreadable())?;
    }
}

/// The key at which to cut a long range, which leaves the rest of it to other connections.
fn boundary(connection: &mut Connection, table: &Table, range: &KeyRange) -> Result<Option<KeyText>> {
    if table.index.is_empty() {
        return Ok(None);
    }
    let mut query = select(table, &table.select_only(&table.index, "t"), range);
    query.text += &format!(" OFFSET {} ROWS FETCH NEXT 1 ROWS ONLY", connection.config().range_rows() - 1);
    Ok(connection.rows(&query)?.first().map(|row| key_text(row, 0..table.index.len())))
}

fn read_range(
    connection: &mut Connection,
    table: &Table,
    mut range: KeyRange,
    send: impl Fn(Step) -> Result<()>,
) -> Result<()> {
    let places = table.places(&table.index);
    connection.retrying(|connection| {
        let mut pager = Pager::new();
        connection.stream(&select(table, &table.select_list(), &range), |row| {
            let Some(rows) = pager.push(row.memory_bytes(), row) else { return Ok(()) };
            range.after = rows.last().filter(|_| !places.is_empty()).map(|row| key_text(row, places.iter().copied()));
            send(Step::Rows { rows, through: range.through.clone(), rest: Some(range.clone()) })
        })?;
        Ok(send(Step::Rows { rows: pager.rest(), through: range.through.clone(), rest: None })?)
    })
}

fn select(table: &Table, select_list: &str, range: &KeyRange) -> Query {
    let index: Vec<_> = table.named(&table.index).collect();
    Query::build(|query| {
        let limits = [(&range.after, ">", ">"), (&range.through, "<", "<=")];
        let mut sql = format!("SELECT {select_list} FROM {} WHERE 1 = 1", table.relation());
        for (key, strict, last) in limits {
            if let Some(key) = key {
                sql += &format!(" AND {}", compare(&index, key, strict, last, query));
            }
        }
        if !index.is_empty() {
            sql += &format!(" ORDER BY {}", list(index.iter().map(|column| column.within("t"))));
        }
        sql
    })
}

/// Compares several columns in order, as `a >= 1 AND (a > 1 OR b > 2)`, a form that an index can seek.
fn compare(columns: &[&Column], key: &[String], strict: &str, last: &str, query: &mut Query) -> String {
    let pairs = columns.iter().zip(key).map(|(column, value)| (column.within("t"), column.bind(value, query)));
    pairs.rfold(String::new(), |rest, (column, value)| match rest.as_str() {
        "" => format!("{column} {last} {value}"),
        _ => format!("{column} {strict}= {value} AND ({column} {strict} {value} OR {rest})"),
    })
}
