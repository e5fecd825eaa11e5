//! What is accepted can be stored as one line, read back, shown, and sent on.
#![no_main]

use serde_json::Value;
use tailpost_protocol::Envelope;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((envelope, stored)) = Envelope::parse(bytes) else { return };
    assert!(!stored.contains(['\n', '\r']));
    assert_eq!(
        serde_json::from_str::<Value>(&stored).unwrap(),
        serde_json::from_slice::<Value>(bytes).unwrap()
    );
    for json in [stored, envelope.to_json()] {
        let (again, _) = Envelope::parse(json.as_bytes()).unwrap();
        assert_eq!(
            (&again.id, again.text(), again.deadline()),
            (&envelope.id, envelope.text(), envelope.deadline())
        );
        assert_eq!(again.attachments().len(), envelope.file_count());
    }
});
