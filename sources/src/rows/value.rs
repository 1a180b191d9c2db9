//! One value of one row, before it is given its column's type.

use std::borrow::Cow;
use std::fmt::{self, Display};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tidewell_model::Result;

use super::{number, time};

/// The wide tag aligns every payload. With a narrow one, each copy stalls on overlapping stores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u64)]
pub enum Value<'a> {
    #[default]
    Null,
    /// Unchanged, and left out by the source.
    Omitted,
    Bool(bool),
    Text(&'a str),

    /// A JSON number.
    Number(&'a str),
    /// A JSON string that has escapes, with its quotes.
    Escaped(&'a str),
    /// A JSON object or array.
    Nested(&'a str),
    /// A CSV field, which could be of any type.
    Field(&'a str),
    /// A quoted CSV field that still has its doubled quotes.
    Doubled(&'a str),

    Int(i64),
    Float32(f32),
    Float64(f64),
    /// Digits, and how many of them follow the point.
    Decimal(Digits, u8),
    Bytes(&'a [u8]),
    /// Days since 1970.
    Date(i32),
    /// Nanoseconds since midnight.
    Time(i64),
    /// Microseconds since 1970, and further nanoseconds.
    Instant(i64, u16),
}

/// An `i128` that does not raise the alignment, and so the size, of every [`Value`].
pub type Digits = [u8; 16];

/// A field of a row.
pub type Cell<'a> = (NameId, Value<'a>);

impl<'a> Value<'a> {
    pub fn decimal(digits: i128, scale: u8) -> Self {
        Self::Decimal(digits.to_le_bytes(), scale)
    }

    /// The instant `nanos` after 1970, if microseconds can hold it.
    pub fn instant(nanos: i128) -> Option<Self> {
        Some(Self::Instant(nanos.div_euclid(1000).try_into().ok()?, nanos.rem_euclid(1000) as u16))
    }

    /// A whole number, in JSON or in binary.
    #[inline]
    pub(super) fn integer(&self) -> Option<i64> {
        match *self {
            Self::Number(text) => number::parse_integer(text),
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    /// The value as text, in a spelling that reads back as the same value.
    pub fn text(&self) -> Result<Cow<'a, str>> {
        Ok(match *self {
            Self::Null | Self::Omitted => "".into(),
            Self::Text(text) | Self::Number(text) | Self::Nested(text) | Self::Field(text) => text.into(),
            Self::Escaped(quoted) => jiter::Jiter::new(quoted.as_bytes()).next_str()?.to_string().into(),
            Self::Doubled(text) => text.replace("\"\"", "\"").into(),
            Self::Bool(value) => value.to_string().into(),
            Self::Int(value) => value.to_string().into(),
            Self::Float32(value) => value.to_string().into(),
            Self::Float64(value) => value.to_string().into(),
            Self::Decimal(digits, scale) => number::with_point(&i128::from_le_bytes(digits), scale.into()).into(),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Date(days) => time::date_text(days)?.into(),
            Self::Time(nanos) => time::time_text(nanos).into(),
            Self::Instant(micros, nanos) => time::instant_text(micros, nanos)?.into(),
        })
    }
}

/// Short enough for an error message.
impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const CHARS_MAX: usize = 60;
        let text = self.text().unwrap_or("…".into());
        let more = if text.chars().nth(CHARS_MAX).is_some() { "…" } else { "" };
        let shown: String = text.chars().take(CHARS_MAX).collect();
        match self {
            Self::Null | Self::Omitted => write!(f, "null"),
            // What is inside may be an excluded field.
            Self::Nested(json) => write!(f, "{}", if json.starts_with('[') { "an array" } else { "an object" }),
            Self::Text(_) | Self::Escaped(_) | Self::Field(_) | Self::Doubled(_) => write!(f, "{shown:?}{more}"),
            _ => write!(f, "{shown}{more}"),
        }
    }
}

/// A field's name as a small number, so that a row is matched to columns without hashing.
pub type NameId = usize;

#[derive(Default)]
pub struct Names {
    ids: foldhash::HashMap<Box<str>, NameId>,
    names: Vec<Box<str>>,
}

impl Names {
    pub fn id(&mut self, name: &str) -> NameId {
        if let Some(id) = self.ids.get(name) {
            return *id;
        }
        let id = self.names.len();
        self.ids.insert(name.into(), id);
        self.names.push(name.into());
        id
    }

    pub fn name(&self, id: NameId) -> &str {
        &self.names[id]
    }

    pub(crate) fn len(&self) -> usize {
        self.names.len()
    }
}
