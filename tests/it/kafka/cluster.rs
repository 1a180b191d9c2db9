use super::*;
use crate::support::network::Cluster;

#[test]
fn processes_share_out_partitions_and_take_over_each_others_offsets() {
    let ((broker, project), log) = (bank(""), simulate(300));
    let mut sent = 0;
    for (part, processes) in parts(&log, 2).into_iter().zip([3, 2]) {
        broker.send(messages(part, PARTITIONS));
        for said in Cluster::of(&project, processes).once(1) {
            assert!(said.contains("Read ") && !said.contains("Read 0 "), "each process reads a partition: {said}");
        }
        sent += messages(part, PARTITIONS).len() as i64;
    }
    assert_once(&project, &log);
    let reported = ["in.a", "in.b"].map(|topic| broker.group_offsets(&broker.prefix, topic));
    assert_eq!(reported.iter().sum::<i64>(), sent, "every process has told the group of the last commit");
}
