//! Runs the other engines, through `peers.py`.

use std::path::{Path, PathBuf};
use std::process::Command;

use tidewell::{Error, Result};

use crate::bench::Cost;

/// A Python that has the engines: the one in `PYTHON`, or else an environment that is made under `target/`.
fn python(root: &Path) -> Result<PathBuf> {
    if let Some(python) = std::env::var_os("PYTHON") {
        return Ok(python.into());
    }
    let environment = root.join("target/venv");
    let python = environment.join("bin/python");
    if !python.exists() {
        eprintln!("installing the other engines into {}", environment.display());
        output(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
        output(Command::new(&python).args(["-m", "pip", "install", "-r"]).arg(root.join(".ci/requirements.txt")))?;
    }
    Ok(python)
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(Error::new(format!(
            "{} failed: {}",
            command.get_program().display(),
            String::from_utf8_lossy(&output.stderr)
        ))),
    }
}

/// The median cost of so many `rounds` of a task, and the count that it gave.
pub fn run(task: &str, rounds: usize, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Result<(Cost, u64)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let printed = output(
        Command::new(python(&folder.join(".."))?)
            .arg(folder.join("peers.py"))
            .args([task, &rounds.to_string()])
            .args(arguments),
    )?;
    let last_line = printed.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    let result: serde_json::Value = serde_json::from_slice(last_line)?;
    let figure = |name: &str| result[name].as_f64().unwrap_or(f64::NAN);
    Ok((Cost { seconds: figure("seconds"), megabytes: figure("megabytes") }, figure("count") as u64))
}

/// Like [`run`], for a task that must count `rows`: a fast wrong answer is no result.
pub fn checked(task: &str, rounds: usize, arguments: &[impl AsRef<std::ffi::OsStr>], rows: usize) -> Result<Cost> {
    match run(task, rounds, arguments)? {
        (cost, count) if count == rows as u64 => Ok(cost),
        (_, count) => Err(Error::new(format!("{task} gave {count} rows, not {rows}"))),
    }
}
