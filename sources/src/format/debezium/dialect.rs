//! What orders and identifies a change in each database.
//!
//! | Connector | Position | A transaction's rows share |
//! |---|---|---|
//! | SQL Server | `commit_lsn`, `change_lsn`, `event_serial_no` | `commit_lsn` |
//! | PostgreSQL | the commit LSN of the transaction before, `lsn` | the first of those |
//! | MySQL, MariaDB | the binlog's number, `pos`, `row` | `gtid` |

use tidewell_model::position::FIRST_GENERATION;
use tidewell_model::{Error, Op, Result};

use crate::format::change_table::{lsn, lsn_bytes};
use crate::format::is_same;
use crate::format::json::{Scanner, Shape, Token};
use crate::format::stencil::Stencil;
use crate::rows::{Names, Value, parse_integer};

/// The members of the `source` block that matter, in the order of their name ids.
#[derive(Clone, Copy)]
enum Member {
    Connector,
    Db,
    Schema,
    Table,
    Snapshot,
    TsMs,
    TsUs,
    CommitLsn,
    ChangeLsn,
    Serial,
    Sequence,
    Lsn,
    File,
    Pos,
    Row,
    Gtid,
}

const MEMBERS: [&str; 16] = [
    "connector",
    "db",
    "schema",
    "table",
    "snapshot",
    "ts_ms",
    "ts_us",
    "commit_lsn",
    "change_lsn",
    "event_serial_no",
    "sequence",
    "lsn",
    "file",
    "pos",
    "row",
    "gtid",
];

const STENCILS: usize = 64;

/// A message's `source` block. A member that is absent or null is empty.
#[derive(Default)]
pub(super) struct Source<'a>([Option<&'a str>; MEMBERS.len()]);

/// Where a change stands.
pub(super) struct Located<'a> {
    pub upstream: Option<&'a str>,
    pub time: Option<i64>,
    /// Empty when the message has none.
    pub position: &'a [u8],
    /// A position at which its transaction is known to start, or with a GTID, its statement.
    pub transaction: Option<&'a [u8]>,
    pub continues_run: bool,
    pub ends_snapshot: bool,
}

pub(super) struct Log {
    names: Names,
    shape: Shape,
    /// By the length of the rest of the message, which tells most tables and operations apart.
    stencils: Vec<Stencil>,
    position: Vec<u8>,
    /// The last table's full name, and its parts as they were spelled.
    upstream: String,
    parts: [String; 3],
}

impl Default for Log {
    fn default() -> Self {
        let mut names = Names::default();
        MEMBERS.iter().for_each(|name| _ = names.id(name));
        Self {
            names,
            shape: Shape::default(),
            stencils: vec![Stencil::default(); STENCILS],
            position: Vec::new(),
            upstream: String::new(),
            parts: Default::default(),
        }
    }
}

impl<'a> Source<'a> {
    /// The number of the member called `name`, if it is one that matters.
    pub fn find(name: &str) -> Option<usize> {
        MEMBERS.iter().position(|member| *member == name)
    }

    #[inline]
    pub fn set(&mut self, member: usize, text: &'a str) {
        self.0[member] = Some(text);
    }

    #[inline]
    pub fn gtid(&self) -> Option<&str> {
        Some(self.text(Member::Gtid)).filter(|gtid| !gtid.is_empty())
    }

    #[inline]
    fn text(&self, member: Member) -> &str {
        self.0[member as usize].unwrap_or_default()
    }

    #[inline(always)]
    fn number(&self, member: Member) -> Result<Option<i64>> {
        match self.text(member) {
            "" => Ok(None),
            text => parse_integer(text).map(Some).ok_or_else(|| self.invalid(member)),
        }
    }

    #[inline(always)]
    fn lsn(&self, member: Member) -> Result<u128> {
        match self.text(member) {
            "" | "NULL" => Ok(0),
            text => lsn(text).ok_or_else(|| self.invalid(member)),
        }
    }

    #[cold]
    fn invalid(&self, member: Member) -> Error {
        Error::new(format!("source.{} can't be {}", MEMBERS[member as usize], Value::Text(self.text(member))))
    }
}

impl Log {
    #[inline]
    pub fn read<'a>(&mut self, scanner: &mut Scanner<'a>, source: &mut Source<'a>) -> Result<()> {
        let stencil = &mut self.stencils[scanner.rest().len() % STENCILS];
        let is_wanted = |name, kind| name < MEMBERS.len() && kind != Token::Null;
        let length = match stencil.fit(scanner.rest()) {
            Some(length) => length,
            None => stencil.learn(scanner.clone(), None, (&mut self.shape, &mut self.names), is_wanted)?,
        };
        let block = scanner.take(length);
        stencil.values.iter().for_each(|(member, place)| source.set(*member, &block[place.clone()]));
        Ok(())
    }

    #[inline]
    pub fn locate(&mut self, source: &Source, op: Op) -> Result<Located<'_>> {
        self.position.clear();
        self.position.extend_from_slice(&FIRST_GENERATION);
        let connector = source.text(Member::Connector);
        let transaction_bytes = match connector {
            "sqlserver" => self.sql_server(source)?,
            "postgresql" => self.postgres(source, op)?,
            "mysql" | "mariadb" => self.mysql(source)?,
            _ => None,
        };
        let has_position = self.position.len() > FIRST_GENERATION.len();
        let parts = [Member::Db, Member::Schema, Member::Table].map(|part| source.text(part));
        let [db, schema, table] = &self.parts;
        if !(is_same(db, parts[0]) && is_same(schema, parts[1]) && is_same(table, parts[2])) {
            self.name_table(parts)?;
        }
        let snapshot = source.text(Member::Snapshot);
        Ok(Located {
            upstream: Some(self.upstream.as_str()).filter(|_| !source.text(Member::Table).is_empty()),
            time: match source.number(Member::TsUs)? {
                None => source.number(Member::TsMs)?.and_then(|millis| millis.checked_mul(1000)),
                micros => micros,
            },
            position: if has_position { &self.position } else { &[] },
            transaction: transaction_bytes.map(|bytes| &self.position[..bytes]),
            // A snapshot's rows share one position, and so do those of PostgreSQL's COPY.
            continues_run: if op == Op::Read { snapshot != "first" } else { connector == "postgresql" },
            ends_snapshot: op == Op::Read && matches!(snapshot, "last" | "last_in_data_collection"),
        })
    }

    fn name_table(&mut self, parts: [&str; 3]) -> Result<()> {
        let unescaped = |part| if str::starts_with(part, '"') { Value::Escaped(part).text() } else { Ok(part.into()) };
        let names = parts.into_iter().filter(|part| !part.is_empty()).map(unescaped);
        self.upstream = names.collect::<Result<Vec<_>>>()?.join(".");
        parts.into_iter().zip(&mut self.parts).for_each(|(part, known)| part.clone_into(known));
        Ok(())
    }

    /// Each dialect adds to `position`, and returns how many of its bytes mark the start of the transaction.
    #[inline]
    fn sql_server(&mut self, source: &Source) -> Result<Option<usize>> {
        if source.text(Member::CommitLsn).is_empty() {
            return Ok(None);
        }
        self.position.extend_from_slice(&lsn_bytes(source.lsn(Member::CommitLsn)?));
        let transaction_bytes = self.position.len();
        self.position.extend_from_slice(&lsn_bytes(source.lsn(Member::ChangeLsn)?));
        let serial =
            u32::try_from(source.number(Member::Serial)?.unwrap_or(0)).map_err(|_| source.invalid(Member::Serial))?;
        self.position.extend_from_slice(&serial.to_be_bytes());
        Ok(Some(transaction_bytes))
    }

    /// `lsn` rises for each key, but transactions interleave in it. `sequence` puts them in commit order.
    fn postgres(&mut self, source: &Source, op: Op) -> Result<Option<usize>> {
        let part = |text: &str| text.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().ok();
        let (previous, own) = source.text(Member::Sequence).split_once(',').unwrap_or_default();
        let Some(lsn) = part(source.text(Member::Lsn)).or_else(|| part(own)) else { return Ok(None) };
        // A snapshot and the transaction after it have no transaction before. They stand at their own LSN.
        self.position.extend_from_slice(&part(previous).unwrap_or(lsn).to_be_bytes());
        let transaction_bytes = self.position.len();
        self.position.extend_from_slice(&lsn.to_be_bytes());
        Ok((part(previous).is_some() || op == Op::Read || own.is_empty()).then_some(transaction_bytes))
    }

    fn mysql(&mut self, source: &Source) -> Result<Option<usize>> {
        let file = source
            .text(Member::File)
            .trim_end_matches('"')
            .rsplit('.')
            .next()
            .and_then(|number| number.parse::<u32>().ok());
        let (Some(file), Some(pos)) = (file, source.number(Member::Pos)?) else { return Ok(None) };
        self.position.extend_from_slice(&file.to_be_bytes());
        self.position.extend_from_slice(&pos.to_be_bytes());
        let statement_bytes = self.position.len();
        self.position.extend_from_slice(&source.number(Member::Row)?.unwrap_or(0).to_be_bytes());
        Ok(Some(statement_bytes))
    }
}
