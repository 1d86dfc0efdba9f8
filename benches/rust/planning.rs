use std::hint::black_box;

use ar_core::program::Role;
use ar_plan::{Lifetimes, Reuse, Workload, align, plan, stream_offsets, verify};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

/// Each task reads two of the eight tensors before it, and writes one of up to 64 KiB.
fn random_workload(tasks: usize, streams: usize) -> Workload {
    let (mut workload, mut random) = (Workload::default(), fastrand::Rng::with_seed(1));
    for task in 0..tasks {
        let output = workload.add_buffer(random.usize(1..64 << 10), None);
        let mut earlier = || (Role::Input, random.usize(task.saturating_sub(8)..task));
        let inputs = if task == 0 { vec![] } else { vec![earlier(), earlier()] };
        let uses = inputs.into_iter().chain([(Role::Output, output)]);
        workload.add_task(task, random.usize(..streams), random.usize(..4096), uses);
    }
    workload
}

fn arithmetic(c: &mut Criterion) {
    c.bench_function("align", |b| b.iter(|| align(black_box(1000))));
    let sizes = [2049, 3000, 1, 70_000];
    c.bench_function("stream_offsets/4", |b| b.iter(|| stream_offsets(black_box(&sizes))));
}

fn planning(c: &mut Criterion) {
    let mut group = c.benchmark_group("plan");
    for (tasks, streams) in [(1_000, 1), (1_000, 4), (100_000, 4)] {
        let (workload, name) = (random_workload(tasks, streams), format!("{tasks}x{streams}"));
        let (program, _) = plan(&workload, Reuse::On).unwrap();
        group.throughput(Throughput::Elements(tasks as u64));
        group.bench_function(BenchmarkId::new("plan", &name), |b| {
            b.iter(|| plan(&workload, Reuse::On))
        });
        group.bench_function(BenchmarkId::new("verify", &name), |b| {
            b.iter(|| verify(&program).unwrap())
        });
    }
}

fn packing(c: &mut Criterion) {
    let (mut lifetimes, mut random) = (Lifetimes::new(1), fastrand::Rng::with_seed(1));
    for start in 0..300 {
        lifetimes.add(random.usize(1..1 << 20), 0, start, [start + random.usize(1..50)]).unwrap();
    }
    c.bench_function("pack/300", |b| b.iter(|| lifetimes.pack(None)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).measurement_time(std::time::Duration::from_secs(2));
    targets = arithmetic, planning, packing
}
criterion_main!(benches);
