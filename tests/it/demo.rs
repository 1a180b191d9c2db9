use crate::support::Project;

#[test]
fn the_demo_runs_twice_and_leaves_a_lake_that_verifies() {
    let project = Project::empty();
    let shown = project.tidewell(&["demo", "."]).ok();
    assert!(shown.contains("superseded") && shown.contains("shipped"), "{shown}");
    assert_eq!(project.table("orders/current").len(), 1800);
    assert_eq!(project.table("couriers/current").len(), 40);
    assert!(project.tidewell(&["demo", "."]).ok().contains("Nothing new"));
    project.command("verify", &[]).ok();
}
