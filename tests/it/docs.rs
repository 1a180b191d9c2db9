//! The manual's configs, commands and links.

use std::path::{Path, PathBuf};

use crate::support::{Project, read};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([root.join("README.md")])
        .collect()
}

fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = read(page);
    text.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_string()))
        .collect()
}

/// A block that has a `[lake]` is a whole config. The others are parts of one, and need only be TOML.
#[test]
fn every_whole_config_is_accepted() {
    let mut count = 0;
    for config in pages()
        .iter()
        .flat_map(|page| blocks(page, "toml"))
        .filter(|block| block.contains("[lake]") && block.contains("[tables"))
    {
        // Each variable is given a value, and nothing is contacted.
        let config = config
            .split("${")
            .enumerate()
            .map(|(index, part)| if index == 0 { part } else { part.split_once('}').unwrap().1 });
        let config = config.collect::<Vec<_>>().join("Server=localhost");
        tidewell::Plan::parse(Path::new("pipeline.toml"), &config)
            .unwrap_or_else(|error| panic!("{error}\nin\n{config}"));
        count += 1;
    }
    assert!(count >= 3);
}

/// Each line that works on the demo's files is run, in the order of its page.
#[test]
fn every_command_on_the_demo_works() {
    let project = Project::empty();
    project.tidewell(&["demo"]).ok();
    let lines = pages().iter().flat_map(|page| blocks(page, "sh")).collect::<String>();
    let commands: Vec<_> =
        lines.lines().filter(|line| line.starts_with("tidewell ") && line.contains("tidewell-demo/")).collect();
    for command in &commands {
        let (command, output) = command
            .split(" #")
            .next()
            .unwrap()
            .split_once(" > ")
            .map_or((command.split(" #").next().unwrap(), None), |(command, file)| (command, Some(file)));
        let printed = project.tidewell(&command.split_whitespace().skip(1).collect::<Vec<_>>()).ok();
        output.inspect(|file| project.write(file.trim(), printed));
    }
    assert!(commands.len() >= 10);
}

#[test]
fn every_link_leads_to_a_file() {
    for page in pages() {
        let text = read(&page);
        let targets = text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(page.parent().unwrap().join(target).exists(), "{} links to {target}", page.display());
        }
    }
}

#[test]
fn completions_know_the_commands() {
    assert!(Project::empty().tidewell(&["completions", "bash"]).ok().contains("snapshot"));
}
