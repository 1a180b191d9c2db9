//! A table's rows at one point.

use tidewell_model::Result;
use tidewell_model::record::Part;
use tidewell_sinks::{needs_rebuild, stored};

use crate::newest::Version;
use crate::output::Output;
use crate::{Destination, Period, Point, Table};

impl Table<'_> {
    /// Writes the rows that were current at `as_of`, or that are now, and returns how many they are.
    pub fn snapshot(&self, as_of: Option<Point>, destination: &Destination) -> Result<u64> {
        self.require_key()?;
        let period = Period::new(None, as_of);
        self.check(&period)?;
        let columns = stored::own_columns(&self.schema);
        let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        let mut output = Output::create(destination, columns)?;
        if period.to.is_some() {
            let live = self.by_key::<Version>(&period)?.live(&self.floor(&period));
            output.write_parts(&live, |picked| self.fetch(picked, Some(&names)))?;
        } else {
            output.write_parts(&self.stored.current.iter().collect::<Vec<_>>(), |file| {
                let (opened, live, _) =
                    self.lake.open_live(&Part::Current.folder(self.name), file).map_err(needs_rebuild)?;
                opened.read(Some(&names), live)?.collect()
            })?;
        }
        output.finish()
    }
}
