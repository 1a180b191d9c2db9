//! Every type arrives exactly, from a scan and from a change table.

use arrow::util::display::{ArrayFormatter, FormatOptions};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::*;

/// A type, a value of it, the suffixes of any further columns, and what the lake must hold.
const CASES: &[(&str, &str, &[&str], &str)] = &[
    ("bit", "1", &[], "true"),
    ("tinyint", "255", &[], "255"),
    ("smallint", "-32768", &[], "-32768"),
    ("int", "2147483647", &[], "2147483647"),
    ("bigint", "-9223372036854775808", &[], "-9223372036854775808"),
    ("real", "0.1", &[], "0.1"),
    ("float", "1.7976931348623157e308", &[], "1.7976931348623157e308"),
    ("decimal(38,10)", "-9999999999999999999999999999.9999999999", &[], "-9999999999999999999999999999.9999999999"),
    ("numeric(5,0)", "5", &[], "5"),
    ("money", "922337203685477.5807", &[], "922337203685477.5807"),
    ("smallmoney", "-214748.3648", &[], "-214748.3648"),
    ("date", "'0001-01-01'", &[], "0001-01-01"),
    ("time(7)", "'23:59:59.9999999'", &[], "23:59:59.9999999"),
    ("time(0)", "'01:02:03'", &[], "01:02:03"),
    ("datetime", "'1753-01-01T00:00:00.007'", &[], "1753-01-01T00:00:00.007"),
    ("smalldatetime", "'2079-06-06T23:59:00'", &[], "2079-06-06T23:59:00"),
    ("datetime2(7)", "'9999-12-31T23:59:59.9999999'", &["nanos"], "9999-12-31T23:59:59.999999|900"),
    ("datetimeoffset(3)", "'2020-01-01T01:00:00.123+05:30'", &["offset"], "2019-12-31T19:30:00.123Z|330"),
    ("char(4)", "'é'", &[], "é   "),
    ("varchar(9) COLLATE SQL_Latin1_General_CP850_CI_AS", "'plain'", &[], "plain"),
    ("varchar(max)", "''", &[], ""),
    ("text", "'€'", &[], "€"),
    ("nchar(2)", "N'李'", &[], "李 "),
    ("nvarchar(max)", "N'😀'", &[], "😀"),
    ("ntext", "N'ж'", &[], "ж"),
    ("binary(3)", "0x01", &[], "010000"),
    ("varbinary(max)", "0xff00", &[], "ff00"),
    ("image", "0x0a", &[], "0a"),
    ("uniqueidentifier", "'00112233-4455-6677-8899-AABBCCDDEEFF'", &[], "00112233-4455-6677-8899-aabbccddeeff"),
    ("xml", "'<a b=\"c\"/>'", &[], "<a b=\"c\"/>"),
    ("sql_variant", "CAST(922337203685477.5807 AS money)", &["type"], "922337203685477.5807|money"),
    (
        "sql_variant",
        "CAST('2020-01-01T01:00:00.1234567-02:00' AS datetimeoffset)",
        &[],
        "2020-01-01T01:00:00.1234567-02:00",
    ),
    ("sql_variant", "N'text'", &["type"], "text|nvarchar"),
    ("hierarchyid", "'/2/1/'", &[], "/2/1/"),
    ("geometry", "'POINT (1 2)'", &["srid"], "0101000000000000000000f03f0000000000000040|0"),
    ("geography", "'POINT (1 2)'", &["srid"], "0101000000000000000000f03f0000000000000040|4326"),
];

/// Reads history from Parquet, since JSON would pass decimals through a float.
fn exact_history(shop: &Shop) -> impl Fn(&str) -> Vec<String> + use<> {
    shop.ends_with(0, "changes orders --out changes.parquet");
    let file = std::fs::File::open(shop.project.path("changes.parquet")).unwrap();
    let batch = ParquetRecordBatchReaderBuilder::try_new(file).unwrap().build().unwrap().next().unwrap().unwrap();
    move |columns| {
        let options = FormatOptions::new().with_null("null");
        let column = |name| ArrayFormatter::try_new(batch.column_by_name(name).expect(name), &options).unwrap();
        let row =
            |row| columns.split(", ").map(|name| column(name).value(row).to_string()).collect::<Vec<_>>().join("|");
        (0..batch.num_rows()).map(row).collect()
    }
}

#[test]
fn every_type_is_exact() {
    let columns: String = CASES.iter().enumerate().map(|(n, case)| format!(", c{n} {}", case.0)).collect();
    let names: String = (0..CASES.len()).map(|n| format!(", c{n}")).collect();
    let values: String = CASES.iter().map(|case| format!(", {}", case.1)).collect();
    let insert =
        |id| format!("INSERT INTO orders (id{names}) VALUES ({id}{values}); INSERT INTO orders (id) VALUES ({id} + 1)");
    let mut shop =
        Shop::new(&format!("CREATE TABLE orders (id int PRIMARY KEY, version rowversion{columns})\nGO\n{}", insert(1)))
            .capturing(&["orders"]);
    shop.run();
    shop.apply(&insert(3));
    let (history, versions) = (exact_history(&shop), shop.sql.run("SELECT version FROM orders ORDER BY id"));
    assert_eq!(history("version"), versions.iter().map(|hex| hex[2..].to_lowercase()).collect::<Vec<_>>());
    for (n, (spelled, _, suffixes, expected)) in CASES.iter().enumerate() {
        let extra: String = suffixes.iter().map(|suffix| format!(", _c{n}_{suffix}")).collect();
        let nulls = vec!["null"; 1 + suffixes.len()].join("|");
        assert_eq!(history(&format!("c{n}{extra}")), [expected, &*nulls, expected, &*nulls], "{spelled}");
    }
    // What is read again must compare equal to what was stored, and a delete must give it all back.
    shop.configure("mode = \"full\"", &["orders"]);
    shop.ends_with(0, "reload orders");
    shop.apply("DELETE FROM orders WHERE id = 1");
    let all = exact_history(&shop)(&format!("id{names}, _c16_nanos"));
    assert_eq!(all[4..], all[..1]);
}

#[test]
fn a_scan_pages_by_a_key_of_any_type() {
    let keys = [
        ("datetime", "DATEADD(millisecond, 7 * value, CAST('2020-01-01' AS datetime))"),
        ("datetime2", "CONCAT('2020-01-01T00:00:00.000000', value)"),
        ("datetimeoffset", "CONCAT('2020-01-01T00:00:00+0', value, ':00')"),
        ("time", "CONCAT('00:00:00.000000', value)"),
        ("money", "922337203685477 + 0.0001 * value"),
        ("real", "value * 0.1"),
        ("varbinary(4)", "value"),
        ("nvarchar(9) COLLATE Latin1_General_BIN2", "CONCAT(CASE WHEN value % 2 = 0 THEN 'a' ELSE 'B' END, value)"),
    ];
    let create = |(n, (spelled, key)): (usize, &(&str, &str))| {
        format!(
            "CREATE TABLE t{n} (id {spelled} PRIMARY KEY, n int);
             INSERT INTO t{n} SELECT {key}, value FROM GENERATE_SERIES(1, 9);"
        )
    };
    let shop = Shop::new(&keys.iter().enumerate().map(create).collect::<String>());
    shop.configure("mode = \"full\"\nrange_rows = 2", &["all\nfrom = \"*\""]);
    shop.run();
    let status = shop.project.status();
    for (n, key) in keys.iter().enumerate() {
        let table = &status["tables"][format!("t{n}")];
        assert_eq!([&table["received"], &table["current_rows"]], [9, 9], "{key:?}");
    }
}

#[test]
fn odd_names_are_quoted_and_excluded_columns_are_never_read() {
    let shop = Shop::new(
        "CREATE TABLE [a]]; DROP TABLE x'] ([the]] key] int PRIMARY KEY, [名前] nvarchar(9), secret int);
         INSERT INTO [a]]; DROP TABLE x'] VALUES (1, N'ж', 7), (2, NULL, 7)",
    );
    let table = "odd\nfrom = \"a]; DROP TABLE x'\"\nexclude = [\"secret\"]\ncolumns = { \"名前\" = \"binary\" }";
    shop.configure("mode = \"full\"\nrange_rows = 1", &[table]);
    shop.run();
    assert_eq!(shop.current("odd", "the] key, 名前"), ["1|3604", "2|null"]);
    assert!(!shop.ends_with(0, "changes odd").contains("secret"));
}
