//! The alerts.

use crate::harness::*;

#[test]
fn each_alert_fires_when_its_cause_lasts() {
    run(tool("promtool").args(["test", "rules", &project_file("tests/alerts.yaml")]), "").says(0, "SUCCESS");
}
