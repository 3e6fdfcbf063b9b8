//! `profile --audit`, which is tested by what it rejects.

use crate::profile::{case, cases};

const TOTALS: &str = "stagelog profile --audit --timeseries timeseries.csv --totals totals.csv";
const ITEM: &str = "stagelog profile --audit --item item_RSS.csv";

#[test]
fn it_passes_our_extracts_and_finds_just_the_wrapped_sums_in_sh5utils() {
    let mut wrapped = 0;
    for name in cases().filter(|name| !name.starts_with(['c', 'h'])) {
        let Some((sandbox, _)) = case(&name) else { return };
        let extract = "stagelog profile -i ours.h5 -s Tasks";
        sandbox.ok(&format!(
            "{extract} -E -o totals.csv; {extract} -l Node:TimeSeries -o timeseries.csv; {TOTALS}"
        ));
        for item in ["RSS", "GPUMemMB", "CPUTime"]
            .into_iter()
            .filter(|item| sandbox.read("real/list.txt").contains(item))
        {
            sandbox.ok(&format!("{extract} -d {item} -o item_RSS.csv; {ITEM}; {ITEM} --timeseries timeseries.csv --data {item}"));
        }

        let theirs = sandbox.run(&format!("cd real; {TOTALS} --json"));
        let problems = theirs.json()["problems"].take();
        let problems: Vec<_> =
            problems.as_array().unwrap().iter().map(|problem| problem.as_str().unwrap()).collect();
        assert!(
            problems.iter().all(|it| it.contains("Avg_GPUMemMB") || it.ends_with("wrapped at 2^64")),
            "{problems:?}"
        );
        assert_eq!(theirs.code, i32::from(name.ends_with("26.05")), "{name}");
        wrapped += theirs.code;
        if !name.ends_with("22.05") {
            sandbox.ok(&format!("cd real; {ITEM}; {ITEM} --timeseries timeseries.csv --data RSS"));
        }
    }
    assert_eq!(wrapped, 6);
}

#[test]
fn each_kind_of_fault_is_named() {
    let Some((sandbox, _)) = case("gpu-columns-synthetic") else { return };
    let set = |file: &str, field: usize, value: &str| {
        format!(
            r#"awk -F, -v OFS=, -v CONVFMT=%.6f 'NR == 2 {{ ${field} = {value} }} 1' real/{file} > {file}"#
        )
    };
    let with_series = format!("{ITEM} --timeseries timeseries.csv");
    let with_data = format!("{with_series} --data RSS");
    let float_item = "stagelog profile --audit --item item_CPUUtilization.csv --timeseries timeseries.csv -d CPUUtilization";
    for (damage, audit, code, text) in [
        // The tables have 12 samples, so 1.2e-5 is allowed.
        (set("totals.csv", 15, "$15 + 0.000011"), TOTALS, 0, "checks hold"),
        (set("totals.csv", 15, "$15 + 0.000015"), TOTALS, 1, "totals.csv:2: Sum_CPUTime is"),
        (set("totals.csv", 31, "$31 + 1"), TOTALS, 1, "Sum_RSS is"),
        (set("totals.csv", 4, "0"), TOTALS, 1, "ElapsedTime is 0"),
        (set("totals.csv", 16, "\"nan\""), TOTALS, 1, "Avg_CPUTime is nan"),
        (set("totals.csv", 16, "\"inf\""), TOTALS, 1, "Avg_CPUTime is inf"),
        (set("totals.csv", 16, "\"\""), TOTALS, 2, "Avg_CPUTime is empty"),
        (set("totals.csv", 3, "7"), TOTALS, 1, "step 0, node node1, series 7 is not in timeseries.csv"),
        ("sed -i 2d totals.csv".to_owned(), TOTALS, 1, "step 0, node node1, series 0 has no totals"),
        ("sed -i 2p totals.csv".to_owned(), TOTALS, 1, "has totals twice"),
        ("sed -i 3d timeseries.csv".to_owned(), TOTALS, 1, "Sum_EpochTime"),
        ("cut -d, -f-40 real/totals.csv > totals.csv".to_owned(), TOTALS, 1, "it has no column Min_ReadMB"),
        (
            "cut -d, -f-14 real/timeseries.csv > timeseries.csv".to_owned(),
            TOTALS,
            1,
            "Min_WriteMB is of no column",
        ),
        ("sed -i '2,$d' totals.csv".to_owned(), TOTALS, 2, "has no rows"),
        (r"sed -i 's/,/;/g; s/$/\r/; 1i Job 9001' totals.csv".to_owned(), TOTALS, 0, "checks hold"),
        (set("item_RSS.csv", 9, "0"), ITEM, 1, "NumNodes is 0, which is not from 1 to the step's 2 tables"),
        (set("item_RSS.csv", 9, "3"), ITEM, 1, "NumNodes is 3"),
        (set("item_RSS.csv", 9, "1"), ITEM, 1, "but 2 tables have a value"),
        (set("item_RSS.csv", 7, "1"), ITEM, 1, "Sum is 1, but its cells give"),
        ("sed -i /node2/d timeseries.csv".to_owned(), &with_series, 1, "the step's 1 tables"),
        ("sed -i '$d' item_RSS.csv".to_owned(), &with_series, 1, "step 0 has 11 rows"),
        (set("item_RSS.csv", 3, "\"9 node7\""), &with_data, 1, "MinNode is 9 node7"),
        (
            r"sed -i -E '3s/,([0-9]+),([0-9]+)$/,\2,\1/' item_RSS.csv".to_owned(),
            &with_data,
            1,
            "item_RSS.csv:3: node1 is",
        ),
        ("cp totals.csv timeseries.csv".to_owned(), TOTALS, 2, "holds totals, not a time series"),
        ("true".to_owned(), float_item, 1, "ElaspedTime is 0"),
    ] {
        sandbox.expect(&format!("cp real/*.csv .; chmod u+w *.csv; {damage}; {audit}"), code, text);
    }
}
