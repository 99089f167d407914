//! The commands of the README and the tutorial, run as they stand. Only their ports change.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use crate::support::process::{Deployment, reserve_port};

/// Runs a page's shell blocks in one shell, leaving out what builds the program. Returns what they printed.
async fn follow(page: &str) -> String {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let builds = |line: &&str| ["cargo ", "make "].iter().any(|program| line.starts_with(program));
    let commands = blocks.flat_map(str::lines).filter(|line| !builds(line)).collect::<Vec<_>>().join("\n");

    let (mut place, [api, receiver, seller]) = (Deployment::blank(), [(); 3].map(|()| reserve_port()));
    let ports =
        format!("s/:8420/:{}/; s/:8421/:{}/; s/:8422/:{}/", api.0.port(), receiver.0.port(), seller.0.port());
    let (program, sandbox) = (env!("CARGO_BIN_EXE_adcp-ledger"), seller.0);
    let shim = place.write(
        "adcp-ledger",
        format!(
            "#!/bin/sh\ncase $1 in\n\
             init) '{program}' init && sed -i '{ports}' adcp-ledger.toml ;;\n\
             sandbox) exec '{program}' sandbox --listen {sandbox} ;;\n\
             *) exec '{program}' \"$@\" ;;\nesac\n"
        ),
    );
    for path in [&shim, place.dir.path()] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let commands = commands.replace("127.0.0.1:8420", &api.0.to_string());
    let script = format!("PATH=$PWD:$PATH; trap 'kill $(jobs -p); wait' EXIT\n{commands}");
    place.program = "bash".into();
    place.run(&["-e", "-o", "pipefail", "-c", &format!("exec 2>&1; {script}")]).await.succeeds().stdout
}

#[tokio::test]
#[ignore = "needs curl"]
async fn the_readme_buys_by_command_and_by_http() {
    let printed = follow("README.md").await;
    assert!(
        printed.contains(r#""natural_key":"order-2""#) && printed.contains(r#""state":"completed""#),
        "{printed}"
    );
}

#[tokio::test]
#[ignore = "needs curl and jq"]
async fn the_tutorial_does_what_it_says() {
    let printed = follow("docs/tutorial.md").await;
    assert_eq!(printed.matches("Refused with exit code 4").count(), 2, "{printed}");
    for text in [
        "paused",
        "1,500.00 USD is used",
        "adcp.operation.approval_requested buy-2",
        "adcp.operation.settled buy-2",
    ] {
        assert!(printed.contains(text), "{text} is not in {printed}");
    }
}
