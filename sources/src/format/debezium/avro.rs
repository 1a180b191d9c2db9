//! Debezium's envelopes in Avro.

use bumpalo::Bump;
use tidewell_model::{Error, Result};

use super::dialect::Source;
use super::{Envelope, Parser};
use crate::format::avro::{NodeId, Reader, Row, Schema};
use crate::format::key::Key;
use crate::rows::{Cell, Names, Output};

/// What to do with each field of one schema's envelopes.
pub(super) struct Fields {
    parts: Vec<(NodeId, Part)>,
    is_rowless: bool,
    is_transaction: bool,
}

enum Part {
    /// `before` or `after`.
    Image(usize, Row),
    /// Each field of the block, and which member of [`Source`] it is.
    Source(Vec<(NodeId, Option<usize>)>),
    Op,
    Other,
}

impl Fields {
    fn new(schema: &Schema, names: &mut Names) -> Option<Self> {
        let fields = schema.fields(schema.root)?;
        let mut part = |name: &str, node| match name {
            "before" | "after" => Some(Part::Image(usize::from(name == "after"), Row::new(schema, node, names)?)),
            "source" => Some(Part::Source(
                schema.fields(node)?.iter().map(|(name, node)| (*node, Source::find(name))).collect(),
            )),
            "op" => Some(Part::Op),
            _ => None,
        };
        let has = |wanted: &str| fields.iter().any(|(name, _)| name == wanted);
        let is_transaction = has("status") && has("event_count");
        Some(Self {
            parts: fields.iter().map(|(name, node)| (*node, part(name, *node).unwrap_or(Part::Other))).collect(),
            is_rowless: is_transaction || has("ddl") || has("tableChanges") || has("ts_ms") && fields.len() == 1,
            is_transaction,
        })
    }
}

impl Parser {
    /// `images` is scratch space for the rows before and after.
    #[inline]
    pub(in crate::format) fn avro<'a>(
        &mut self,
        (id, schema, bytes): (u32, &'a Schema, &'a [u8]),
        arena: &'a Bump,
        key: Key<'_, 'a>,
        mut images: [&mut Vec<Cell<'a>>; 2],
        output: &mut Output,
    ) -> Result<()> {
        let fields = self.avro.entry(id).or_insert_with(|| Fields::new(schema, &mut output.names));
        let Fields { parts, is_rowless, is_transaction } =
            fields.as_ref().ok_or_else(|| Error::new("this is not a Debezium change: it is not a record"))?;
        let mut envelope = Envelope { is_rowless: *is_rowless, is_transaction: *is_transaction, ..Envelope::default() };
        let mut reader = Reader::new(schema, bytes, arena);
        images.iter_mut().for_each(|cells| cells.clear());
        for (node, part) in if reader.is_present(schema.root)? { &parts[..] } else { &[] } {
            match part {
                Part::Image(which, row) => reader.row(*node, row, images[*which])?,
                Part::Source(members) => {
                    for (node, member) in if reader.is_present(*node)? { &members[..] } else { &[] } {
                        match member {
                            Some(member) => envelope.source.set(*member, reader.spelled(*node)?),
                            None => reader.skip(*node)?,
                        }
                    }
                }
                Part::Op => envelope.op = reader.value(*node)?,
                Part::Other => reader.skip(*node)?,
            }
        }
        reader.finish()?;
        super::emit(&mut self.log, &mut self.rows, &envelope, key, schema.as_change.as_ref(), images, output)
    }
}
