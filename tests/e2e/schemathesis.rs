//! The API against its own OpenAPI document.

use crate::support::{Setup, api::Api, python};

/// Half of the ids are real, so that successes are checked too. No wait is long enough to slow the run.
const CONFIGURATION: &str = r#"
[dictionaries.ids]
values = ["sync-1", "reject-1", "manual-1", "manual-2", "pause-1", "double_book-1", "held-1"]

[parameters]
"path.id" = { dictionary = "ids", probability = 0.5 }
"query.wait" = 0
"body.wait" = 0
"header.X-Tenant" = "acme"
"#;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
                      response_headers_conformance,response_schema_conformance,unsupported_method,ignored_auth";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs ADCP_TEST_PYTHON"]
async fn schemathesis_finds_no_server_error_or_schema_mismatch() {
    let world = Setup::default().a2a().slow_polls().start().await;
    let api = Api::start(&world).await;
    for id in ["sync-1", "reject-1", "manual-1", "manual-2", "pause-1", "double_book-1", "held-1"] {
        let mut new = world.order(id);
        new.hold = id == "held-1";
        world.ledger.submit(&world.operator, id, new, Default::default()).await.unwrap();
    }
    world.until("double_book-1", |it| it.disputed).await;

    let configuration = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&configuration, CONFIGURATION).unwrap();
    let (file, document) = (configuration.path().to_str().unwrap(), format!("{}/openapi.json", api.origin));
    let run = ["-m", "schemathesis.cli", "--config-file", file, "run", &document, "--checks", CHECKS];
    let options = [
        "--header=Authorization: Bearer operator-token",
        "--seed=1",
        "--max-examples=25",
        "--phases=examples,coverage,fuzzing",
        "--suppress-health-check=all",
    ];
    let report = python(&[&run[..], &options].concat()).await;
    println!("{report}");
    assert!(report.contains("Tested: 27"), "{report}");
}
