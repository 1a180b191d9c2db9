//! Lakes and input in an object store, on the stand-in for S3.

use fastrand::Rng;
use tidewell_testkit::s3::{Behaviour, S3, SECRET_KEY};
use tidewell_testkit::workload::{self, Change};

use crate::support::network::Cluster;
use crate::support::{Project, delta, eventually};

/// A pipeline whose input and lake are in the bucket `b`.
struct Remote {
    project: Project,
    store: S3,
    log: Vec<Change>,
}

impl Remote {
    fn new(lake: &str) -> Self {
        let project = Project::empty();
        project.write("b/unrelated", "");
        let store = S3::serve(project.path(""));
        let (storage, tables) = (store.storage(), workload::TABLES_CONFIG);
        let source = "kind = 'files'\npaths = ['s3://b/**/*.json*']\nformat = 'debezium'\nmax_lateness = 0";
        let config =
            format!("[lake]\npath = 's3://b/lake'\n{storage}\n{lake}\n[sources.s]\n{source}\n{storage}\n{tables}");
        project.write("pipeline.toml", config);
        Self { project, store, log: workload::simulate(&mut Rng::with_seed(1), 200, 20) }
    }

    /// An object shows whole or not at all.
    fn upload(&self, key: &str, changes: &[Change]) {
        self.project.write("upload", workload::debezium_lines(changes));
        std::fs::create_dir_all(self.project.path(key).parent().unwrap()).unwrap();
        std::fs::rename(self.project.path("upload"), self.project.path(key)).unwrap();
    }

    fn applied(&self) -> usize {
        (self.project.count("a", "applied") + self.project.count("b", "applied")) as usize
    }

    #[track_caller]
    fn assert_right(&self) {
        workload::assert_lake(&self.project.path("b/lake"), &self.log);
    }
}

#[test]
fn runs_and_queries_work_in_an_object_store() {
    let remote = Remote::new("snapshot_every = 0\nsnapshots_kept = 1\nretention = 0");
    let Remote { project, log, .. } = &remote;
    remote.upload("b/in/deep/1.jsonl", &log[..200]);
    project.command("check", &[]).ok();
    assert!(!project.path("b/lake").exists());
    project.once(2).ok();
    remote.upload("b/in/2.jsonl", &log[100..400]);
    Cluster::of(project, 2).once(1);
    remote.upload("b/in/2.jsonl", &log[100..]);
    project.once(1).ok();
    assert!(project.once(1).ok().contains("Nothing new"));
    remote.assert_right();
    assert_eq!(project.count("a", "duplicate") + project.count("b", "duplicate"), 100, "no object is read twice");

    let snapshot = |commit: u64| project.path(&format!("b/lake/_snapshots/{commit}/a/part-00000.parquet")).exists();
    assert_eq!([1, project.status()["commit"].as_u64().unwrap()].map(snapshot), [false, true]);
    project.command("rebuild", &[]).ok();
    project.command("verify", &[]).ok();
    project.command("snapshot", &["--out", "out"]).ok();
    workload::assert_rows(&delta::parquet_rows(&project.path("out/a.parquet")), &workload::expected("a", log).1, "a");
}

#[test]
fn parquet_input_is_read_from_an_object_store() {
    let remote = Remote::new("");
    remote.upload("b/1.jsonl", &remote.log);
    remote.project.once(1).ok();
    let (storage, project) = (remote.store.storage(), Project::empty());
    let source =
        format!("paths = ['s3://b/lake/a/history/*.parquet']\n{storage}\nformat = 'parquet'\norder = 'arrival'");
    let table = "source = 's'\nexclude = ['_op', '_time', '_position', '_late', '_commit']";
    project.write(
        "pipeline.toml",
        format!("lake.path = 'lake'\n[sources.s]\nkind = 'files'\n{source}\n[tables.t]\n{table}"),
    );
    project.once(2).ok();
    workload::assert_rows(&project.table("t/history"), &workload::expected("a", &remote.log).0, "the copy");
}

#[test]
fn a_put_whose_reply_is_lost_is_settled_by_reading_it_back() {
    let remote = Remote::new("");
    remote.store.behave(Behaviour::LosesReplies);
    remote.upload("b/1.jsonl", &remote.log);
    let ended = remote.project.once(1);
    assert!(!ended.stderr.contains("WARN"), "{}", ended.stderr);
    ended.ok();
    remote.assert_right();
}

#[test]
fn a_run_outlasts_an_outage_of_the_store() {
    let remote = Remote::new("commit_every = '20ms'");
    let running = remote.project.start(&[]);
    remote.upload("b/1.jsonl", &remote.log[..300]);
    eventually("the first object is in", || remote.applied() == 300);
    remote.store.behave(Behaviour::Unavailable);
    remote.upload("b/2.jsonl", &remote.log[300..]);
    running.says("503 Service Unavailable");
    remote.store.behave(Behaviour::Sound);
    eventually("the second is in", || remote.applied() == remote.log.len());
    running.interrupt().ok();
    remote.assert_right();
}

#[test]
fn a_store_that_ignores_conditional_puts_is_refused() {
    let remote = Remote::new("");
    remote.store.behave(Behaviour::IgnoresConditions);
    remote.upload("b/1.jsonl", &remote.log);
    remote.project.once(1).fails(1, &["ignores conditional puts"]);
    assert!(!remote.project.path("b/lake/_commits").exists());
}

#[test]
fn mistakes_are_explained_and_no_secret_is_quoted() {
    let remote = Remote::new("");
    let config = crate::support::read(&remote.project.path("pipeline.toml"));
    let refuses = |old: &str, new: &str, code, words: &[&str]| {
        remote.project.write("pipeline.toml", config.replacen(old, new, 1));
        let ended = remote.project.once(1);
        assert!(!ended.stderr.contains(SECRET_KEY), "{}", ended.stderr);
        ended.fails(code, words);
    };
    refuses("s3://b/lake", "s3://missing/lake", 1, &["s3://missing/lake", "NoSuchBucket", "bucket exists"]);
    refuses("s3://b/lake", &format!("s3://id:{SECRET_KEY}@b/lake"), 2, &["lake.path", "credentials go in"]);
    refuses("s3://b/lake", "hdfs://b/lake", 2, &["lake.path", "s3://, az:// or gs://"]);
    refuses("secret_access_key", "secret", 2, &["\"secret\"", "secret_access_key"]);
    refuses("allow_http = true,", "", 1, &["allow_http"]);
    remote.store.behave(Behaviour::Forbidding);
    refuses("", "", 1, &["SignatureDoesNotMatch", "credentials"]);
}
