//! The rules for fetching. Every URL here leads to a loopback listener of the test's own.

use std::{io::ErrorKind, net::TcpListener};

use adcp_ledger_protocol::net::{FetchError, Fetcher};

use crate::site::{Page, Site};

#[tokio::test]
async fn a_seller_cannot_send_us_to_loopback_under_any_spelling() {
    let site = Site::start().await;
    let inner = TcpListener::bind("127.0.0.1:0").unwrap();
    inner.set_nonblocking(true).unwrap();
    let port = inner.local_addr().unwrap().port();
    for (origin, refusal) in [
        ("http://127.0.0.1", FetchError::NotHttps),
        ("https://127.0.0.1", FetchError::ReservedAddress),
        ("https://2130706433", FetchError::ReservedAddress),
        ("https://0x7f.1", FetchError::ReservedAddress),
        ("https://[::ffff:127.0.0.1]", FetchError::ReservedAddress),
        ("https://localhost", FetchError::ReservedAddress),
    ] {
        let url = format!("{origin}:{port}/").parse().unwrap();
        assert_eq!(Fetcher::new(&site.agent()).get(&url, 100).await, Err(refusal), "{origin}");
    }
    assert_eq!(inner.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_an_error_page_is_not_echoed() {
    let site = Site::start().await;
    site.put("/moved", Page::Redirect(site.url("/target")));
    site.put("/broken", Page::Status(500));
    let get = async |path| Fetcher::new(&site.agent()).get(&site.url(path), 100).await.unwrap_err();
    assert_eq!(get("/moved").await, FetchError::Redirect(Box::new(site.url("/target"))));
    assert_eq!(site.hits("/target"), 0);
    assert_eq!(get("/missing").await, FetchError::NotFound);
    assert_eq!(get("/broken").await.to_string(), "the server answered HTTP 500");
    assert_eq!(site.hits("/broken"), 1);
}

#[tokio::test]
async fn a_body_is_capped_whether_or_not_it_declares_its_length() {
    let site = Site::start().await;
    let (fetcher, url) = (Fetcher::new(&site.agent()), site.url("/page"));
    for page in [Page::Text, Page::Chunked] {
        site.put("/page", page("x".repeat(100)));
        assert_eq!(fetcher.get(&url, 100).await.unwrap().len(), 100);
        assert_eq!(fetcher.get(&url, 99).await, Err(FetchError::TooLarge(99)));
    }
}

/// The client is built once per process, so this runs another test in a process of its own.
#[test]
fn plain_http_works_on_a_machine_without_ca_certificates() {
    let empty = tempfile::tempdir().unwrap();
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "guard::a_body_is_capped_whether_or_not_it_declares_its_length"])
        .env("SSL_CERT_DIR", empty.path())
        .env("SSL_CERT_FILE", empty.path().join("absent.pem"))
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}
