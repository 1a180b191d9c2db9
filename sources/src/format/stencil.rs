//! Reads a JSON object whose values are where an earlier one's were, without looking for them.
//!
//! Debezium's `source` block is half of each message, and differs from the last in little but some digits. One
//! comparison, which the compiler vectorises, shows that it has the same names, and values of the same kind and length.

use std::ops::Range;

use super::json::Token;
use crate::rows::NameId;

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

    /// Learns `object` up to the end of its next value, which is at `place`.
    pub fn add(&mut self, object: &[u8], kind: Token, place: Range<usize>, wanted_as: Option<NameId>) {
        self.fix(&object[..place.start]);
        for byte in &object[place.clone()] {
            let (least, most) = match (kind, byte) {
                (Token::Text, b'#'..=b'~') => (b'#', b'~'),
                (Token::Number | Token::Escaped, b'0'..=b'9') => (b'0', b'9'),
                _ => (*byte, *byte),
            };
            self.least.push(least);
            self.spans.push(most - least);
        }
        self.values.extend(wanted_as.map(|name| (name, place)));
    }

    /// Learns the rest of `object` as bytes that may not vary.
    pub fn fix(&mut self, object: &[u8]) {
        self.least.extend_from_slice(&object[self.least.len()..]);
        self.spans.resize(object.len(), 0);
    }

    /// The length of the object that `bytes` start with, if it fits.
    #[inline]
    pub fn fit(&self, bytes: &[u8]) -> Option<usize> {
        let bytes = bytes.get(..self.least.len()).filter(|bytes| !bytes.is_empty())?;
        let misfits = bytes.iter().zip(&self.least).zip(&self.spans).map(|((byte, least), span)| {
            byte.wrapping_sub(*least).saturating_sub(*span) | if *byte == b'\\' { *span } else { 0 }
        });
        (misfits.fold(0, |any, misfit| any | misfit) == 0).then_some(bytes.len())
    }
}
