//! Searches text eight bytes at a time. Most values are too short to repay a call to `memchr`.

const ONES: u64 = 0x0101_0101_0101_0101;
const HIGH_BITS: u64 = ONES * 0x80;

/// Marks the first byte of `word` that is below `limit`, and perhaps some after it.
#[inline(always)]
pub(super) fn first_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(limit)) & !word & HIGH_BITS
}

/// Marks the first byte of `word` that is `byte`, and perhaps some after it.
#[inline(always)]
pub(super) fn first_equal(word: u64, byte: u8) -> u64 {
    first_below(word ^ (ONES * u64::from(byte)), 1)
}

/// The offset of the first byte that `marks` marks, eight bytes at a time. Zeros follow the end, and must be marked.
#[inline(always)]
pub(super) fn find(bytes: &[u8], marks: impl Fn(u64) -> u64) -> usize {
    let mut offset = 0;
    loop {
        let word = bytes[offset..].first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 8];
            padded[..bytes.len() - offset].copy_from_slice(&bytes[offset..]);
            padded
        });
        match marks(u64::from_le_bytes(word)) {
            0 => offset += 8,
            marked => return offset + marked.trailing_zeros() as usize / 8,
        }
    }
}

/// Marks the first byte of `word` that is not a digit, and perhaps some after it.
#[inline(always)]
pub(super) fn first_non_digit(word: u64) -> u64 {
    (word.wrapping_sub(ONES * 0x30) | word.wrapping_add(ONES * 0x46)) & HIGH_BITS
}

/// A bit for each byte of `word` that is `byte`.
#[inline(always)]
pub(super) fn equal_bits(word: u64, byte: u8) -> u64 {
    const LOW_BITS: u64 = 0x7F7F_7F7F_7F7F_7F7F;
    let difference = word ^ u64::from_le_bytes([byte; 8]);
    let zeros = !(((difference & LOW_BITS) + LOW_BITS) | difference | LOW_BITS);
    zeros.wrapping_mul(0x0002_0408_1020_4081) >> 56
}
