//! `tidewell check`, `verify` and `rebuild`.

use indicatif::HumanCount;
use tidewell_dataflows::Plan;
use tidewell_model::{Error, Result};
use tidewell_queries::Table;

use super::print;

fn conclude(problems: usize) -> Result<()> {
    match problems {
        0 => Ok(()),
        1 => Err(Error::new("found 1 problem")),
        _ => Err(Error::new(format!("found {problems} problems"))),
    }
}

pub fn check(plan: &Plan) -> Result<()> {
    let state = plan.lake()?.state()?;
    print(&match state.commit {
        0 => "ok    lake: new\n".to_string(),
        commit => format!("ok    lake: at commit {commit}\n"),
    })?;
    let mut count = 0;
    for source in &plan.sources {
        let (problems, messages) = tidewell_dataflows::check(plan, source, &state);
        if problems.is_empty() {
            print(&format!("ok    source {}: tried {} new messages\n", source.spec.name, HumanCount(messages)))?;
        }
        for problem in &problems {
            print(&format!("FAIL  source {}: {}\n", source.spec.name, problem.to_string().replace('\n', "\n      ")))?;
        }
        count += problems.len();
    }
    conclude(count)
}

pub fn verify(plan: &Plan) -> Result<()> {
    let lake = plan.lake()?;
    let state = lake.state()?;
    let mut count = 0;
    for table in Table::all(&lake, &state)? {
        let (rows, problems) = table.verify().unwrap_or_else(|error| (0, vec![error.summary()]));
        if problems.is_empty() {
            print(&format!("ok    {}: {} current rows follow from history\n", table.name, HumanCount(rows)))?;
        }
        problems.iter().try_for_each(|problem| print(&format!("FAIL  {}: {problem}\n", table.name)))?;
        count += problems.len();
    }
    conclude(count)
        .map_err(|error| error.hint("If history is whole, `tidewell rebuild` makes current state again from it."))
}

pub fn rebuild(plan: &Plan) -> Result<()> {
    let configured = |name: &str| {
        let mut specs = plan.sources.iter().map(|source| &source.spec);
        specs.find_map(|spec| Some(spec.first_schema(spec.tables.iter().find(|table| table.name == name)?)))
    };
    let state = tidewell_queries::rebuild(&plan.lake()?, configured)?;
    print(&format!("Rebuilt current state from history. The lake is at commit {}.\n", state.commit))
}
