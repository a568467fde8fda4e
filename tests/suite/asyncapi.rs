//! The AsyncAPI document.

use std::io::Write;
use std::process::{Command, Stdio};

use clove_tests::support::repository;
use serde_json::{Value, json};

#[test]
fn it_has_the_consumers_their_docs_and_their_schemas() {
    let document = clove_tests::app().asyncapi();
    let operation = &document["operations"]["payloads.typed"];
    assert_eq!(
        operation["description"],
        "Publishes the order as the handler got it."
    );
    let follow = |reference: &Value| {
        document
            .pointer(&reference["$ref"].as_str().unwrap()[1..])
            .unwrap()
    };
    assert_eq!(follow(&operation["channel"])["address"], "typed");
    assert_eq!(
        follow(&follow(&operation["messages"][0])["payload"])["properties"]["total"]["minimum"],
        0
    );
    // `Job` has no schema.
    assert_eq!(
        document["channels"]["events.orders.created"]["messages"],
        json!({"jobs.billing": {}, "jobs.email": {}})
    );
}

#[test]
#[ignore = "needs Node.js and the parser: run tests/run"]
fn the_official_parser_accepts_it() {
    let errors = |document: Value| {
        let mut node = Command::new("node");
        node.arg("check.js")
            .current_dir(repository().join("tests/asyncapi"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut node = node.spawn().unwrap();
        node.stdin
            .take()
            .unwrap()
            .write_all(document.to_string().as_bytes())
            .unwrap();
        let output = node.wait_with_output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(errors(clove_tests::app().asyncapi()), "");
    let mut document = layout::app().asyncapi();
    assert_eq!(errors(document.clone()), "");
    document["channels"] = json!({});
    assert_ne!(errors(document), "");
}
