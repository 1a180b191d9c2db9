//! One process reads the database, and all keep state and write.

use super::*;
use crate::support::network::Cluster;

#[test]
fn a_cluster_follows_a_database_through_the_loss_of_the_process_that_reads_it() {
    let mut shop = Shop::new(ORDERS).capturing(&["orders"]);
    let insert = |ids: std::ops::Range<u32>| {
        format!("INSERT INTO orders VALUES {}", ids.map(|id| format!("({id}, 'tea')")).collect::<Vec<_>>().join(", "))
    };
    shop.sql.run(&insert(0..50));
    let cluster = Cluster::of(&shop.project, 3);
    let mut processes = cluster.start_all(&["--workers", "1"]);
    shop.wait_for_rows("orders", 50);
    drop(processes.remove(0));
    shop.sql.run(&format!("{}; DELETE FROM orders WHERE id < 10", insert(50..80)));
    processes.push(cluster.start(0, &["--workers", "1"]));
    shop.wait_for_rows("orders", 90);
    shop.assert_equal("orders", "id, item");
}
