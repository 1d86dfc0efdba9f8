#![no_main]

use ar_tasks::ext_info::{build, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&counts, blob)) = bytes.split_first() else { return };
    let (inputs, outputs) = (usize::from(counts % 4), usize::from(counts / 4 % 4));
    let Some(records) = parse(blob, inputs, outputs).ok().filter(|x| !x.is_empty()) else { return };
    assert_eq!(parse(&build(&records).unwrap(), inputs, outputs).unwrap(), records);
});
