//! An undo never leaves an SQLite database that does not fit its log.

use rusqlite::Connection;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;

use super::*;

/// `app.db` has 200 rows, and the job puts one of 20 in its place.
fn after_a_job() -> (Host, Client, Value) {
    let host = lived_in();
    for (name, count) in [("app.db", 200), ("small.db", 20)] {
        let fill = format!(
            "PRAGMA journal_mode = wal; CREATE TABLE t AS WITH n(i) AS \
             (SELECT 1 UNION SELECT i + 1 FROM n LIMIT {count}) SELECT randomblob(500) FROM n"
        );
        let database = Connection::open(host.path(name)).unwrap();
        database.execute_batch(&fill).unwrap();
    }
    let mut client = host.serve();
    let run = change(&mut client, "cp small.db app.db");
    (host, client, run)
}

fn open(host: &Host) -> Connection {
    Connection::open(host.path("app.db")).unwrap()
}

fn rows(database: &Connection) -> u32 {
    let count = database.query_row("SELECT count(*) FROM t", [], |row| row.get(0));
    count.unwrap()
}

#[test]
fn a_later_write_that_is_only_in_the_log_is_a_conflict() {
    let (host, mut client, run) = after_a_job();
    let database = open(&host);
    database
        .set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)
        .unwrap();
    database.execute("INSERT INTO t VALUES (1)", []).unwrap();
    drop(database);
    client
        .on_job("job_undo", &run)
        .refused("conflict", "app.db");
    assert_eq!(rows(&open(&host)), 21);
}

#[test]
fn one_that_a_program_has_open_waits_for_that_to_end() {
    let (host, mut client, run) = after_a_job();
    let database = open(&host);
    assert_eq!(rows(&database), 20);
    client.on_job("job_undo", &run).refused("busy", "app.db");
    drop(database);
    undo(&mut client, &run);
    assert_eq!(rows(&open(&host)), 200);
}

#[test]
fn its_log_goes_back_with_it_when_only_it_is_named() {
    let (host, mut client, _) = after_a_job();
    let run = change(
        &mut client,
        "echo x >> app.db; echo log > app.db-wal; touch other",
    );
    let undone = undo_with(&mut client, &run, json!({ "paths": ["app.db"] })).ok();
    assert_eq!(listed(&undone), ["modified app.db", "deleted app.db-wal"]);
    assert_eq!(rows(&open(&host)), 20);
}
