//! A scratch folder with a pipeline in it, and the means to time that.
//!
//! Each measured run is a process of its own: this program again, acting as `tidewell`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant, SystemTime};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use tempfile::TempDir;
use tidewell::{Error, Plan, Result};
use tidewell_model::record::{LakeState, Part};

const ACT_AS_TIDEWELL: &str = "TIDEWELL_EXPERIMENT_CHILD";

#[derive(Clone, Copy)]
pub struct Scale {
    pub quick: bool,
}

impl Scale {
    pub fn pick<T>(self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// Peak resident memory.
    pub megabytes: f64,
}

/// In a child, runs the command, and ends its stderr with its peak memory.
pub fn act_as_tidewell() -> Option<ExitCode> {
    std::env::var_os(ACT_AS_TIDEWELL)?;
    let code = tidewell::command_line::main();
    eprintln!("{}", megabytes("self", "VmHWM"));
    Some(code)
}

/// A figure of a process's memory, on Linux.
fn megabytes(process: &str, figure: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find(|line| line.starts_with(figure));
    line.and_then(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok())
        .map_or(f64::NAN, |kilobytes| kilobytes / 1024.0)
}

pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
        .get(((sorted.len() as f64 * share) as usize).min(sorted.len().saturating_sub(1)))
        .copied()
        .unwrap_or(f64::NAN)
}

pub struct Bench {
    folder: TempDir,
}

/// A command that is under way. It is killed when this is dropped.
pub struct Running {
    child: Child,
    started: Instant,
}

impl Bench {
    pub fn new() -> Result<Self> {
        let bench = Self { folder: tempfile::tempdir()? };
        fs::create_dir(bench.path("in"))?;
        Ok(bench)
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// A source of the files in `in/`, and a table `t`. The arguments are more keys for each section.
    pub fn configure(&self, lake: &str, source: &str, table: &str) -> Result<()> {
        let config = format!(
            "[lake]\npath = 'lake'\n{lake}\n[sources.s]\nkind = 'files'\npaths = ['in/*']\n{source}\n[tables.t]\nsource = 's'\n{table}\n"
        );
        Ok(fs::write(self.path("pipeline.toml"), config)?)
    }

    pub fn append(&self, relative: &str, bytes: &[u8]) -> Result<()> {
        Ok(fs::File::options().append(true).create(true).open(self.path(relative))?.write_all(bytes)?)
    }

    /// Starts `tidewell NAME pipeline.toml ARGUMENTS`, on only the given `core` if there is one.
    pub fn start_on(&self, core: Option<usize>, name: &str, arguments: &[&str]) -> Result<Running> {
        let mut command = Command::new(if core.is_some() { "taskset".into() } else { std::env::current_exe()? });
        if let Some(core) = core {
            command.args(["--cpu-list", &core.to_string()]).arg(std::env::current_exe()?);
        }
        command.args([name, "pipeline.toml"]).args(arguments).current_dir(self.folder.path());
        command.env(ACT_AS_TIDEWELL, "1").env("TIDEWELL_CLUSTER_SECRET", "only ever used on loopback");
        Ok(Running { started: Instant::now(), child: command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()? })
    }

    pub fn start(&self, name: &str, arguments: &[&str]) -> Result<Running> {
        self.start_on(None, name, arguments)
    }

    /// Runs all the input into a new lake.
    pub fn load(&self, arguments: &[&str]) -> Result<Cost> {
        // Ext4 can be slow to make files just after many were deleted, which is no part of the job.
        _ = fs::rename(self.path("lake"), tempfile::tempdir_in(&self.folder)?.keep());
        self.start("run", &[&["--once"], arguments].concat())?.wait()
    }

    pub fn remove(&self, folder: &str) {
        _ = fs::remove_dir_all(self.path(folder));
    }

    pub fn plan(&self) -> Result<Plan> {
        Plan::load(&self.path("pipeline.toml"))
    }

    pub fn state(&self) -> Result<LakeState> {
        self.plan()?.lake()?.state()
    }

    /// The values of the column `n`, which numbers the changes, in all tables' history or current rows.
    pub fn numbers(&self, part: Part) -> Result<Vec<u64>> {
        let (lake, mut numbers) = (self.plan()?.lake()?, Vec::new());
        for (name, table) in &lake.state()?.tables {
            for file in table.part(part).iter() {
                let (file, live, _) = lake.open_live(&part.folder(name), file)?;
                for batch in file.read(Some(&["n".to_string()]), live)? {
                    numbers.extend(
                        batch?.column(0).as_primitive::<Int64Type>().values().iter().map(|number| *number as u64),
                    );
                }
            }
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// When a version of `t/current` became readable, if it has.
    pub fn published(&self, version: u64) -> Option<SystemTime> {
        self.path(&format!("lake/t/current/_delta_log/{version:020}.json")).metadata().ok()?.modified().ok()
    }

    /// Waits until a version of `t/current` is readable.
    pub fn await_version(&self, running: &mut Running, version: u64) -> Result<()> {
        while self.published(version).is_none() {
            if running.child.try_wait()?.is_some() {
                return running.finish().and(Err(Error::new("the pipeline has ended")));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// The number of files under a folder, and their bytes.
    pub fn usage(&self, folder: &str) -> (usize, u64) {
        let (mut folders, mut usage) = (vec![self.path(folder)], (0, 0));
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                    metadata => usage = (usage.0 + 1, usage.1 + metadata.map_or(0, |metadata| metadata.len())),
                }
            }
        }
        usage
    }
}

impl Running {
    /// Its resident memory now.
    pub fn megabytes(&self) -> f64 {
        megabytes(&self.child.id().to_string(), "VmRSS")
    }

    fn finish(&mut self) -> Result<Cost> {
        let said = self.child.stderr.take().map(std::io::read_to_string).transpose()?.unwrap_or_default();
        let megabytes = said.lines().last().and_then(|line| line.parse().ok());
        match (self.child.wait()?.success(), megabytes) {
            (true, Some(megabytes)) => Ok(Cost { seconds: self.started.elapsed().as_secs_f64(), megabytes }),
            _ => Err(Error::new(format!("tidewell failed: {said}"))),
        }
    }

    pub fn wait(mut self) -> Result<Cost> {
        self.finish()
    }

    /// Has it commit and stop.
    pub fn interrupt(self) -> Result<Cost> {
        Command::new("sh").args(["-c", &format!("kill -s INT {}", self.child.id())]).status()?;
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
