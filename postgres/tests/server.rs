//! The private server, against the installed PostgreSQL.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use adcp_ledger_postgres::Postgres;
use tokio_postgres::NoTls;

const HOLD: &str = "POSTGRES_TEST_HOLD";

async fn connects(url: &str) -> bool {
    tokio_postgres::connect(url, NoTls).await.is_ok()
}

#[tokio::test]
async fn users_of_one_folder_share_a_server_until_the_last_leaves_and_the_data_stays() {
    let closed = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir().unwrap();
    let dir = closed.path().join("a long, 'odd' name ".repeat(8));
    let (first, second) = tokio::join!(Postgres::start(&dir), Postgres::start(&dir));
    let (first, second) = (first.unwrap(), second.unwrap());
    let started = "SELECT pg_postmaster_start_time()";
    let since = first.sql(started).await.unwrap();
    first.sql("CREATE TABLE kept AS SELECT 7").await.unwrap();
    drop(first);
    assert!(connects(&second.url()).await);
    assert_eq!(second.sql(started).await.unwrap(), since);
    drop(second);
    assert!(!dir.join("postgres/server/data/postmaster.pid").exists());

    let again = Postgres::start(&dir).await.unwrap();
    assert_eq!(again.sql("SELECT *, current_setting('fsync') FROM kept").await.unwrap(), "7|on");
    assert_eq!(fs::metadata(closed.path()).unwrap().permissions().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn only_the_owner_gets_in() {
    let server = Postgres::builder().tcp().start().await.unwrap();
    let url = server.tcp_url().unwrap();
    assert!(connects(&url).await);
    assert!(!connects(&url.replace(server.password(), "wrong")).await);
    let home = fs::metadata(server.log_file().parent().unwrap()).unwrap();
    assert_eq!(home.permissions().mode() & 0o777, 0o700);
    if nix::unistd::Uid::effective().is_root() {
        let mut psql = Command::new(server.bin_dir().join("psql"));
        let output = psql.args([&server.url(), "-c", ""]).env("LC_ALL", "C").uid(65534).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("Permission denied"));
    }
}

#[tokio::test]
async fn a_killed_parent_takes_its_server_and_data_with_it() {
    if std::env::var_os(HOLD).is_some() {
        let server = Postgres::builder().tcp().start().await.unwrap();
        println!("\nholding {} {}", server.tcp_url().unwrap(), server.log_file().parent().unwrap().display());
        return tokio::time::sleep(Duration::from_secs(120)).await;
    }
    let mut parent = Command::new(std::env::current_exe().unwrap());
    parent.args(["a_killed_parent", "--nocapture"]).env(HOLD, "1").stdout(Stdio::piped());
    let mut parent = parent.spawn().unwrap();
    let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find_map(|line| Some(line.strip_prefix("holding ")?.to_owned())).unwrap();
    let (url, home) = line.split_once(' ').unwrap();
    assert!(connects(url).await);
    parent.kill().unwrap();
    parent.wait().unwrap();
    let removed = async {
        while Path::new(home).exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), removed).await.unwrap();
    assert!(!connects(url).await);
}

#[tokio::test]
async fn commits_survive_a_crash_and_a_failover() {
    let primary = Postgres::builder().tcp().start().await.unwrap();
    primary.sql("CREATE TABLE kept AS SELECT 1 AS n").await.unwrap();
    primary.crash().await.unwrap();
    assert!(!connects(&primary.url()).await);
    primary.restart().await.unwrap();
    assert!(fs::read_to_string(primary.log_file()).unwrap().contains("automatic recovery"));

    let standby = primary.standby().await.unwrap();
    primary.sql("INSERT INTO kept VALUES (2)").await.unwrap();
    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    standby.sql("INSERT INTO kept VALUES (4)").await.unwrap();
    assert_eq!(standby.sql("SELECT sum(n) FROM kept").await.unwrap(), "7");
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port(), standby.port());
    assert!(connects(&primary.url_via(&hosts)).await);
}

#[tokio::test]
async fn a_bad_setting_is_named_in_the_error() {
    let error = Postgres::builder().setting("no_such_setting", "1").start().await.unwrap_err();
    assert!(error.to_string().contains("no_such_setting"), "{error}");
}
