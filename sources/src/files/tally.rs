//! How much text has been read, and its checksum.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

/// A block this small is still in the core's own cache when it has been read.
const BLOCK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    /// Counted after decompression and decoding.
    pub bytes: u64,
    pub lines: u64,
    checksum: u32,
}

impl Tally {
    fn and(self, text: &[u8]) -> Self {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(text);
        Self {
            bytes: self.bytes + text.len() as u64,
            lines: self.lines + bytecount::count(text, b'\n') as u64,
            checksum: checksum.finalize(),
        }
    }
}

impl io::Write for Tally {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        *self = self.and(text);
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Text that is tallied a block at a time as it is read, before anyone knows where its last whole record ends.
pub(super) struct Tallied {
    pub bytes: Vec<u8>,
    /// The tally up to each of some ascending places in `bytes`, the first being its start.
    marks: Vec<(usize, Tally)>,
}

impl Tallied {
    /// `before` is of all that came before `bytes`.
    pub fn new(before: Tally, bytes: Vec<u8>) -> Self {
        Self { bytes, marks: vec![(0, before)] }
    }

    /// Reads `wanted` more bytes or all that there are, and returns how many.
    pub fn read(&mut self, reader: &mut impl Read, wanted: usize) -> io::Result<usize> {
        let mut read = 0;
        loop {
            let block = BLOCK_BYTES.min(wanted - read);
            let got = reader.take(block as u64).read_to_end(&mut self.bytes)?;
            read += got;
            if got < block || read == wanted {
                return Ok(read);
            }
            self.marks.push((self.bytes.len(), self.up_to(self.bytes.len())));
        }
    }

    pub fn up_to(&self, end: usize) -> Tally {
        let (start, tally) = self.marks[self.marks.partition_point(|(place, _)| *place <= end) - 1];
        tally.and(&self.bytes[start..end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_does_not_depend_on_the_blocks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let text: Vec<_> = (0..3 * BLOCK_BYTES).map(|_| rng.u8(..)).collect();
        let mut tallied = Tallied::new(Tally::default().and(&text[..10]), text[10..30].to_vec());
        assert_eq!(tallied.read(&mut &text[30..], text.len()).unwrap(), text.len() - 30);
        for end in [0, 25, BLOCK_BYTES + 19, BLOCK_BYTES + 20, text.len() - 10] {
            assert!(tallied.up_to(end) == Tally::default().and(&text[..10 + end]));
        }
    }
}
