//! A lake in a local or shared folder.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use bytes::Bytes;
use tidewell_model::{Context, Result};

use super::{Ranges, SCRATCH, Store};

/// A scratch file this old was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct LocalStore {
    root: PathBuf,
    swept: Once,
}

impl LocalStore {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), swept: Once::new() }
    }

    /// Writes a scratch file, and has `name` give it its place once it is whole.
    fn write(&self, path: &Path, bytes: &[u8], name: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let (scratch, folder) = (self.root.join(SCRATCH), path.parent().unwrap_or(&self.root));
        make_folder(&scratch)?;
        make_folder(folder)?;
        self.swept.call_once(|| sweep(&scratch));
        let temporary = scratch.join(uuid::Uuid::new_v4().to_string());
        let written = File::create_new(&temporary).and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_data()?;
            name(&temporary)
        });
        // After a rename there is nothing to remove.
        _ = fs::remove_file(&temporary);
        written.and_then(|()| sync_folder(folder))
    }
}

fn sweep(scratch: &Path) {
    for entry in fs::read_dir(scratch).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        if age > Some(ABANDONED_AFTER) {
            _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// A new name is durable only once its folder is synced.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    make_folder(parent)?;
    fs::create_dir_all(folder)?;
    sync_folder(parent)
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn could_not(verb: &str, path: &Path) -> impl FnOnce() -> String {
    move || format!("could not {verb} {}", path.display())
}

impl Store for LocalStore {
    fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let path = self.root.join(path);
        self.write(&path, &bytes, |temporary| fs::rename(temporary, &path)).context(could_not("write", &path))
    }

    fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        let path = self.root.join(path);
        match self.write(&path, &bytes, |temporary| fs::hard_link(temporary, &path)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => Ok(false),
            written => written.map(|()| true).context(could_not("write", &path)),
        }
    }

    fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let path = self.root.join(path);
        Ok(absent_as_none(fs::read(&path)).context(could_not("read", &path))?.map(Bytes::from))
    }

    fn open(&self, path: &str, _bytes: u64) -> Result<Arc<dyn Ranges>> {
        let path = self.root.join(path);
        Ok(Arc::new(File::open(&path).context(could_not("read", &path))?))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.root.join(folder);
        let entries = absent_as_none(fs::read_dir(&path)).context(could_not("list", &path))?.into_iter().flatten();
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>().context(could_not("list", &path))?;
        names.sort();
        Ok(names)
    }

    fn delete(&self, path: &str) -> Result<()> {
        let path = self.root.join(path);
        absent_as_none(fs::remove_file(&path)).map(drop).context(could_not("remove", &path))
    }

    fn delete_folder(&self, folder: &str) -> Result<()> {
        let path = self.root.join(folder);
        absent_as_none(fs::remove_dir_all(&path)).map(drop).context(could_not("remove", &path))
    }

    fn staging(&self, folder: &str) -> String {
        format!("{SCRATCH}/{}", folder.replace('/', "-"))
    }

    fn publish(&self, folder: &str) -> Result<()> {
        let path = self.root.join(folder);
        let parent = path.parent().unwrap_or(&self.root);
        let renamed = make_folder(parent).and_then(|()| fs::rename(self.root.join(self.staging(folder)), &path));
        renamed.and_then(|()| sync_folder(parent)).context(could_not("write", &path))
    }
}

impl Ranges for File {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        std::os::unix::fs::FileExt::read_exact_at(self, &mut bytes, range.start)?;
        Ok(bytes.into())
    }
}
