#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ar_fuzz::read_as_dump([("Add.add1.3.5.1767323045".as_ref(), bytes)]);
});
