//! Reads a procedure call and its parameters.

use bytes::Buf;

use super::{cells, take};
use crate::sqlserver::error::{Result, unsupported};
use crate::sqlserver::execute::Arguments;
use crate::sqlserver::parse::Name;
use crate::sqlserver::types::{KINDS, Kind, Storage, Type};
use crate::sqlserver::value::{self, DAY, Scalar, Value, from_utf16};

const EXECUTE_SQL: u16 = 10;

pub fn decode(mut message: &[u8]) -> Result<(Name, Arguments)> {
    let input = &mut message;
    let name = match input.try_get_u16_le()? {
        u16::MAX if input.try_get_u16_le()? == EXECUTE_SQL => Name::new("sys", "sp_executesql"),
        u16::MAX => return Err(unsupported("prepared statements and cursors")),
        length => Name::parse(&from_utf16(take(input, 2 * usize::from(length))?))?,
    };
    let _options = input.try_get_u16_le()?;
    let mut arguments = Vec::new();
    while let Ok(length) = input.try_get_u8() {
        let name = from_utf16(take(input, 2 * usize::from(length))?);
        let _status = input.try_get_u8()?;
        arguments.push((Some(name).filter(|name| !name.is_empty()), parameter(input)?));
    }
    Ok((name, Arguments(arguments)))
}

fn parameter(input: &mut &[u8]) -> Result<Scalar> {
    let id = input.try_get_u8()?;
    let kind = match id {
        cells::INTEGER | cells::BIT => Kind::BigInt,
        cells::FLOAT => Kind::Float,
        _ => KINDS.iter().find(|kind| kind.2 == i64::from(id)).ok_or_else(|| unsupported(format!("TDS type {id}")))?.0,
    };
    let mut ty = Type::from(kind);
    if kind.has_length() {
        let chunked = input.try_get_u16_le()? == u16::MAX;
        take(input, if ty.storage() == Storage::Text { cells::COLLATION.len() } else { 0 })?;
        let bytes = if chunked { chunks(input)? } else { short_bytes(input)? };
        return Ok(match ty.storage() {
            Storage::Text => Scalar::new(bytes.map(|bytes| value::decode_text(&bytes, kind)), Kind::NVarChar),
            _ => Scalar::new(bytes, Kind::VarBinary),
        });
    }
    match kind {
        Kind::BigInt | Kind::Float | Kind::Guid => drop(input.try_get_u8()?),
        Kind::Numeric | Kind::Decimal => ty = Type::new(kind, 38, take(input, 3)?[2].min(38)),
        Kind::Time | Kind::DateTime2 | Kind::DateTimeOffset => ty.scale = input.try_get_u8()?.min(7),
        Kind::Date => {}
        _ => return Err(unsupported(format!("parameters of type {}", kind.name()))),
    }
    let length = input.try_get_u8()?.into();
    Ok(Scalar { value: if length == 0 { Value::Null } else { fixed(take(input, length)?, ty)? }, ty })
}

fn fixed(mut body: &[u8], ty: Type) -> Result<Value> {
    Ok(match (ty.storage(), body.len()) {
        (Storage::Integer, 1) => Value::Integer(body[0].into()),
        (Storage::Integer, length) => Value::Integer(body.try_get_int_le(length.min(8))?),
        (Storage::Float, 4) => Value::Real(body.try_get_f32_le()?.into()),
        (Storage::Float, _) => Value::Real(body.try_get_f64_le()?),
        (Storage::Guid, _) => value::guid(uuid::Uuid::from_bytes_le(value::array(body))),
        (Storage::Decimal, _) => {
            let magnitude = i128::from_le_bytes(value::array(&body[1..]));
            value::decimal(if body[0] == 0 { magnitude.wrapping_neg() } else { magnitude })
        }
        _ => {
            let of_day = if ty.kind == Kind::Date { 0 } else { body.try_get_uint_le(cells::time_bytes(ty.scale))? };
            let days = if ty.kind == Kind::Time { 0 } else { body.try_get_uint_le(3)?.min(3_652_058) };
            let ticks = days as i64 * DAY + of_day as i64 * 10i64.pow(7 - u32::from(ty.scale));
            if ty.kind == Kind::DateTimeOffset { value::zoned(ticks, body.try_get_i16_le()?) } else { ticks.into() }
        }
    })
}

fn short_bytes(input: &mut &[u8]) -> Result<Option<Vec<u8>>> {
    match input.try_get_u16_le()? {
        u16::MAX => Ok(None),
        length => Ok(Some(take(input, length.into())?.into())),
    }
}

fn chunks(input: &mut &[u8]) -> Result<Option<Vec<u8>>> {
    if input.try_get_u64_le()? == u64::MAX {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    while let length @ 1.. = input.try_get_u32_le()? {
        bytes.extend(take(input, length as usize)?);
    }
    Ok(Some(bytes))
}
