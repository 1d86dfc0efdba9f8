use std::fs;
use std::time::Duration;

use ar_core::{DType, TensorDesc};
use ar_formats::binfile;
use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

/// `binfile::save` to a new file, beside a plain write that is neither atomic nor has a header.
fn writing(c: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensor.bin");
    let remove = || drop(fs::remove_file(&path));
    let mut group = c.benchmark_group("write");
    for bytes in [4 << 10, 1 << 20, 64 << 20] {
        let (desc, payload) = (TensorDesc::new(DType::U8, &[bytes]).unwrap(), vec![7; bytes]);
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new("binfile", bytes), |b| {
            let save = |()| binfile::save(&path, &(&desc).into(), &payload).unwrap();
            b.iter_batched(remove, save, BatchSize::PerIteration);
        });
        group.bench_function(BenchmarkId::new("plain", bytes), |b| {
            b.iter_batched(
                remove,
                |()| fs::write(&path, &payload).unwrap(),
                BatchSize::PerIteration,
            );
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).measurement_time(Duration::from_secs(2));
    targets = writing
}
criterion_main!(benches);
