#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ar_fuzz::read_as_dump([("tensor.bin".as_ref(), bytes)]);
});
