//! The bytes are paths and contents in turn, with a zero after each.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const TENSOR: &[u8] = b"format=2\ndtype=2\ndims=2\n$End=1\nab";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parts: Vec<_> = bytes.split(|&byte| byte == 0).take(24).collect();
    ar_fuzz::read_as_dump(parts.as_chunks().0.iter().map(|&[path, contents]| {
        (Path::new(OsStr::from_bytes(path)), if contents.is_empty() { TENSOR } else { contents })
    }));
});
