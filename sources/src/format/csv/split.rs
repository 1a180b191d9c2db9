//! Splits CSV into fields without copying them. Unlike the usual libraries, it tells `""` from an empty field.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::format::search::Places;
use crate::rows::{Cell, NameId, Value};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dialect {
    pub separator: u8,
    /// sqlcmd and bcp never quote, so a quote is part of the value.
    pub never_quoted: bool,
    /// Spaces around a field are not part of it.
    pub padded: bool,
    /// The header is all quoted, so in a row that is too, `""` is null.
    pub always_quoted: bool,
    /// The columns' widths in characters, where they are fixed.
    pub widths: Vec<usize>,
    pub null: Option<String>,
}

pub(super) struct Records<'a, 'd> {
    text: &'a str,
    dialect: &'d Dialect,
    /// What to call each field.
    pub names: &'d [NameId],
    /// Where fields end, unless within quotes.
    ends: Places<'a>,
    at: usize,
    malformed: bool,
}

impl<'a, 'd> Records<'a, 'd> {
    pub fn new(text: &'a str, dialect: &'d Dialect) -> Self {
        let ends = Places::new(text.as_bytes(), [dialect.separator, b'\n', b'\r']);
        Self { text, dialect, names: &[], ends, at: 0, malformed: false }
    }

    /// Where the next record starts.
    pub fn offset(&self) -> usize {
        self.at
    }

    /// Whether the last record had a quote that was not closed, or text after one that was.
    pub fn is_malformed(&self) -> bool {
        self.malformed
    }

    /// Replaces `fields` with the next record's, and returns where that is.
    #[inline]
    pub fn next(&mut self, fields: &mut Vec<Cell<'a>>) -> Option<Range<usize>> {
        let (bytes, start) = (self.text.as_bytes(), self.at);
        if start >= bytes.len() {
            return None;
        }
        fields.clear();
        self.malformed = false;
        if self.dialect.widths.is_empty() {
            self.separated(fields)
        } else {
            self.fixed(fields)
        }
        let record = start..self.at;
        self.at = bytes.len().min(self.at + if bytes[self.at..].starts_with(b"\r\n") { 2 } else { 1 });
        Some(record)
    }

    #[inline]
    fn separated(&mut self, fields: &mut Vec<Cell<'a>>) {
        let (bytes, Dialect { separator, padded, never_quoted, .. }) = (self.text.as_bytes(), self.dialect);
        let mut quoted = 0;
        loop {
            while *padded && bytes.get(self.at) == Some(&b' ') {
                self.at += 1;
            }
            if bytes.get(self.at) == Some(&b'"') && !never_quoted {
                let value = self.quoted();
                fields.push((self.name(fields.len()), value));
                self.malformed |= !self.until_separator().trim_ascii().is_empty();
                quoted += 1;
            } else {
                let bare = self.until_separator();
                self.push_bare(if *padded { bare.trim_end_matches(' ') } else { bare }, fields);
            }
            if bytes.get(self.at) != Some(separator) {
                break;
            }
            self.at += 1;
        }
        if self.dialect.always_quoted && quoted == fields.len() {
            fields
                .iter_mut()
                .filter(|(_, field)| *field == Value::Text(""))
                .for_each(|(_, field)| *field = Value::Null);
        }
    }

    #[inline(always)]
    fn until_separator(&mut self) -> &'a str {
        let start = self.at;
        self.at = self.ends.first_from(start);
        &self.text[start..self.at]
    }

    #[inline(always)]
    fn name(&self, index: usize) -> NameId {
        self.names.get(index).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn push_bare(&self, text: &'a str, fields: &mut Vec<Cell<'a>>) {
        let is_null = |null: &String| null.len() == text.len() && null.bytes().eq(text.bytes());
        let name = self.name(fields.len());
        match text {
            _ if text.is_empty() || self.dialect.null.as_ref().is_some_and(is_null) => fields.push((name, Value::Null)),
            // How bcp writes an empty string.
            "\0" => fields.push((name, Value::Text(""))),
            _ => fields.push((name, Value::Field(text))),
        }
    }

    fn quoted(&mut self) -> Value<'a> {
        let start = self.at + 1;
        let closing = closing_quote(self.text.as_bytes(), start);
        self.malformed |= closing.is_none();
        self.at = closing.map_or(self.text.len(), |closing| closing + 1);
        match &self.text[start..closing.unwrap_or(self.text.len())] {
            "" => Value::Text(""),
            inside if inside.contains('"') => Value::Doubled(inside),
            inside => Value::Field(inside),
        }
    }

    fn fixed(&mut self, fields: &mut Vec<Cell<'a>>) {
        let mut line = self.text[self.at..].split(['\r', '\n']).next().unwrap_or_default();
        self.at += line.len();
        for width in &self.dialect.widths {
            let (field, rest) = line.split_at(line.char_indices().nth(*width).map_or(line.len(), |(end, _)| end));
            self.push_bare(field.trim_matches(' '), fields);
            let mut rest = rest.chars();
            match rest.next() {
                None => break,
                Some(next) => self.malformed |= next != char::from(self.dialect.separator),
            }
            line = rest.as_str();
        }
    }
}

/// The quote that ends the field whose inside starts at `at`.
fn closing_quote(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += memchr::memchr(b'"', &bytes[at..])?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

impl Dialect {
    /// Where the last record that has its line break ends. It looks only at quotes, so it is much quicker than a split.
    pub(super) fn whole_lines(&self, bytes: &[u8]) -> usize {
        let last_break =
            |range: Range<usize>| memchr::memrchr2(b'\n', b'\r', &bytes[range.clone()]).map(|at| range.start + at + 1);
        let (mut outside, mut at, mut end) = (0, 0, 0);
        while let Some(quote) =
            memchr::memchr(b'"', &bytes[at..]).filter(|_| !self.never_quoted).map(|found| at + found)
        {
            let before = bytes[..quote].iter().rev().find(|byte| !self.padded || **byte != b' ');
            at = quote + 1;
            if before.is_none_or(|byte| [self.separator, b'\n', b'\r'].contains(byte)) {
                end = last_break(outside..quote).unwrap_or(end);
                let Some(closing) = closing_quote(bytes, at) else { return end };
                (outside, at) = (closing + 1, closing + 1);
            }
        }
        last_break(outside..bytes.len()).unwrap_or(end)
    }
}
