//! Reads JSON members whose values are where an earlier object's were, without looking for them.
//!
//! Debezium's `source` block and what follows it are most of each message, and differ from the last in little but some
//! digits. One comparison shows that they have the same names, and values of the same kind and length.

use std::ops::Range;

use tidewell_model::Result;
use wide::u8x16;

use super::json::{Scanner, Shape, Token};
use super::search::equal;
use crate::rows::{NameId, Names};

#[derive(Clone, Default)]
pub(crate) struct Stencil {
    /// Each byte may be from `least` up to `spans` more. One that may vary may not be a backslash.
    least: Vec<u8>,
    spans: Vec<u8>,
    /// The members that were asked for, and where their values are.
    pub values: Vec<(NameId, Range<usize>)>,
}

impl Stencil {
    pub fn clear(&mut self) {
        self.least.clear();
        self.spans.clear();
        self.values.clear();
    }

    /// Learns the members that come after `previous`, up to the end of their object, and returns their length.
    pub fn learn(
        &mut self,
        mut scanner: Scanner,
        mut previous: Option<NameId>,
        (shape, names): (&mut Shape, &mut Names),
        mut is_wanted: impl FnMut(NameId, Token) -> bool,
    ) -> Result<usize> {
        // Taken out, so that malformed text leaves no half-learned stencil.
        let (mut learned, text) = (std::mem::take(self), scanner.rest());
        learned.clear();
        while let Some(name) = scanner.member(previous, shape, names)? {
            let (kind, value) = scanner.token()?;
            let end = text.len() - scanner.rest().len() - usize::from(kind == Token::Text);
            learned.fix(&text[..end - value.len()]);
            learned.vary(value.as_bytes(), kind);
            learned.values.extend(is_wanted(name, kind).then_some((name, end - value.len()..end)));
            previous = Some(name);
        }
        learned.fix(&text[..text.len() - scanner.rest().len()]);
        *self = learned;
        Ok(self.least.len())
    }

    fn vary(&mut self, value: &[u8], kind: Token) {
        for byte in value {
            let (least, most) = match (kind, byte) {
                (Token::Text, b'#'..=b'~') => (b'#', b'~'),
                (Token::Number | Token::Escaped, b'0'..=b'9') => (b'0', b'9'),
                _ => (*byte, *byte),
            };
            self.least.push(least);
            self.spans.push(most - least);
        }
    }

    /// Learns the rest of `text` as bytes that may not vary.
    fn fix(&mut self, text: &[u8]) {
        self.least.extend_from_slice(&text[self.least.len()..]);
        self.spans.resize(text.len(), 0);
    }

    /// The length of the members that `bytes` start with, if they fit. Less than 16 bytes never do.
    #[inline]
    pub fn fit(&self, bytes: &[u8]) -> Option<usize> {
        let bytes = bytes.get(..self.least.len())?;
        let misfits = |block: &[u8; 16], least: &[u8; 16], spans: &[u8; 16]| {
            let [block, least, spans] = [block, least, spans].map(|bytes| u8x16::from_array(*bytes));
            (block - least).saturating_sub(spans) | equal(block, b'\\') & spans
        };
        let last = misfits(bytes.last_chunk()?, self.least.last_chunk()?, self.spans.last_chunk()?);
        let blocks = bytes.as_chunks().0.iter().zip(self.least.as_chunks().0).zip(self.spans.as_chunks().0);
        let any = blocks.fold(last, |any, ((block, least), spans)| any | misfits(block, least, spans));
        (any == u8x16::splat(0)).then_some(bytes.len())
    }
}
