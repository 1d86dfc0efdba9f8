#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let index = br#"{"data": {"a.0.forward": {"output": [
        {"type": "torch.Tensor", "dtype": "float32", "shape": [], "data_name": "t.pt"}]}}}"#;
    ar_fuzz::read_as_dump([
        ("dump.json".as_ref(), &index[..]),
        ("dump_tensor_data/t.pt".as_ref(), bytes),
    ]);
});
