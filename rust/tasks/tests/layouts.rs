//! The bytes that kernels get, against GE's layouts.

use std::sync::Arc;

use ar_core::task::{Binary, Convention, CustomTask};
use ar_core::{DType, TensorDesc};
use ar_tasks::aicpu::{DESCRIPTOR_BYTES, HEAD_BYTES, Kernel, Summary};
use ar_tasks::ext_info::{self, Record, TypedShape};
use ar_tasks::tiled::{self, Tiling};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn descs(lengths: &[usize]) -> Vec<TensorDesc> {
    lengths.iter().map(|&length| TensorDesc::new(DType::F32, &[length]).unwrap()).collect()
}

fn binary() -> Arc<Binary> {
    Arc::new(Binary::new("/kernels.so".into()))
}

/// With slot `n` at `0x1000 * (n + 1)`, and the arguments themselves at `0xA000`.
fn args_of(task: &CustomTask) -> Vec<u8> {
    let args = &task.launch().unwrap().args;
    let mut bytes = vec![0xFF; args.size()];
    args.write(&mut bytes, 0xA000, |slot| 0x1000 * (slot + 1));
    bytes
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
}

fn ai_cpu(convention: Convention) -> CustomTask {
    let (name, entry) = ("Op".to_owned(), "run".to_owned());
    let kernel =
        Kernel { name, binary: binary(), entry, convention, private_data: b"abc".to_vec() };
    kernel.task(&descs(&[2, 0]), &descs(&[2])).unwrap()
}

/// Eight records, of which two hold three shapes between them.
const EXT_INFO_BYTES: usize = 8 * 8 + 4 + 3 * 68 + 4 + 2 + 17 + 8 + 4;

#[test]
fn a_tiled_table_is_inputs_outputs_workspaces_then_tiling() {
    let table = |workspaces: &[usize], data: &[u8]| {
        let (workspaces, data) = (workspaces.to_vec(), data.to_vec());
        let tiling = Tiling { block_dim: 1, workspaces, data, ..Tiling::default() };
        let task =
            tiled::task(binary(), "k".into(), tiling, &descs(&[2, 0]), &descs(&[2])).unwrap();
        (words(&args_of(&task)), task.scratch)
    };
    assert_eq!(table(&[], b""), (vec![0x1000, 0, 0x3000], 0));
    assert_eq!(table(&[0], b"t"), (vec![0x1000, 0, 0x3000, 0, 0x4000], 0));
    assert_eq!(table(&[33, 0, 5], b"t"), (vec![0x1000, 0, 0x3000, 0x4000, 0, 0x4080, 0x5000], 133));
}

#[test]
fn the_head_has_twenty_packed_bytes() {
    let task = ai_cpu(Convention::AiCpuHead);
    let (args, numbers) = (args_of(&task), [20 + 24 + 3, 3, EXT_INFO_BYTES as u32]);
    assert_eq!((HEAD_BYTES, task.tiling.len()), (20, EXT_INFO_BYTES));
    assert_eq!(args[..12], numbers.map(u32::to_le_bytes).concat());
    assert_eq!(words(&args[12..44]), [0x4000, 0x1000, 0, 0x3000]);
    assert_eq!(&args[44..], b"abc");
}

#[test]
fn the_descriptor_has_112_bytes_and_points_to_the_rest() {
    let task = ai_cpu(Convention::AiCpuDescriptor);
    let fields = words(&args_of(&task));
    assert_eq!((DESCRIPTOR_BYTES, fields.len()), (112, 14 + 3));
    assert_eq!(fields[..3], [1 << 32, u64::MAX, 0]);
    assert_eq!(fields[4..10], [3, 0, 0, 0, 0, 0]);
    assert_eq!(
        fields[10..],
        [0x4000 + 320, 0xA000 + 112, EXT_INFO_BYTES as u64, 0x4000, 0x1000, 0, 0x3000]
    );
    assert_eq!(&task.tiling[320..], b"abc");
}

#[test]
fn a_summary_is_shape_then_data_and_address_then_size() {
    let summary = Summary { shape_address: 1, shape_size: 2, data_address: 3, data_size: 4 };
    assert_eq!(words(bytemuck::bytes_of(&summary)), [1, 2, 3, 4]);
}

#[test]
fn records_are_a_type_a_length_and_a_payload() {
    let shape = TypedShape { dtype: 9, dims: vec![5] };
    let wait = Record::AsyncWait { wait_type: 1, event_id: 2, timeout: 3 };
    let blob = ext_info::build(&[Record::OutputShapes(vec![shape]), wait]).unwrap();
    assert_eq!(blob[..12], [2, 0, 0, 0, 68, 0, 0, 0, 9, 0, 0, 0]);
    assert_eq!(words(&blob[12..76]), [5, 1 << 63, 0, 0, 0, 0, 0, 0]);
    assert_eq!(
        blob[76..],
        [8, 0, 0, 0, 17, 0, 0, 0, 1, 2, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    );
    let too_many = TypedShape { dtype: 0, dims: vec![1; 9] };
    assert!(ext_info::build(&[Record::InputShapes(vec![too_many])]).is_err());
}

/// GE lets an index equal the count, and uses a payload before checking its length.
#[test]
fn bounds_come_before_contents() {
    let one = ext_info::build(&[Record::OutputShapes(vec![TypedShape { dtype: 0, dims: vec![] }])])
        .unwrap();
    let error = |blob: &[u8], outputs| ext_info::parse(blob, 0, outputs).unwrap_err().to_string();
    assert!(error(&one, 2).contains("68 bytes, expected 136"));
    assert!(error(&one, 0).contains("68 bytes, expected 0"));
    assert!(error(&one[..75], 1).contains("claims 68 bytes, but 67 are left"));
    assert!(error(&[&one[..], &[0]].concat(), 1).contains("too few for a record"));
    assert!(error(&[], 0).contains("empty"));
    assert!(error(&[99, 0, 0, 0, 255, 255, 255, 255], 0).contains("claims 4294967295"));
}

const INPUTS: usize = 2;
const OUTPUTS: usize = 1;

fn record() -> impl Strategy<Value = Record> {
    let shapes = |count| {
        let shape = (any::<i32>(), vec(-1..i64::MAX, 0..=8));
        vec(shape.prop_map(|(dtype, dims)| TypedShape { dtype, dims }), count)
    };
    prop_oneof![
        any::<i32>().prop_map(Record::ShapeKind),
        shapes(INPUTS).prop_map(Record::InputShapes),
        shapes(OUTPUTS).prop_map(Record::OutputShapes),
        any::<i32>().prop_map(Record::UpdateAddress),
        vec(any::<u8>(), 0..20).prop_map(Record::OpName),
        any::<(u64, u64, u8)>().prop_map(|(session_id, kernel_id, flag)| Record::Session {
            session_id,
            kernel_id,
            flag
        }),
        any::<u64>().prop_map(Record::Bitmap),
        any::<i32>().prop_map(Record::Topic),
        any::<(u8, u32, u32)>().prop_map(|(wait_type, event_id, timeout)| Record::AsyncWait {
            wait_type,
            event_id,
            timeout
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn records_survive_beside_unknown_ones(records in vec(record(), 1..8), unknown in vec(any::<u8>(), 0..9)) {
        let skipped = [&[42, 0, 0, 0, unknown.len() as u8, 0, 0, 0][..], &unknown].concat();
        let blob = [skipped.clone(), ext_info::build(&records).unwrap(), skipped].concat();
        prop_assert_eq!(ext_info::parse(&blob, INPUTS, OUTPUTS).unwrap(), records);
    }

    #[test]
    fn a_cut_is_an_error_unless_it_falls_between_records(records in vec(record(), 1..6)) {
        let prefixes: Vec<_> = (1..=records.len()).map(|n| ext_info::build(&records[..n]).unwrap()).collect();
        let blob = prefixes.last().unwrap();
        for len in 0..blob.len() {
            let is_whole = prefixes.iter().any(|prefix| prefix.len() == len);
            prop_assert_eq!(ext_info::parse(&blob[..len], INPUTS, OUTPUTS).is_ok(), is_whole);
        }
    }

    #[test]
    fn damaged_bytes_never_give_more_than_they_hold(records in vec(record(), 1..6), damage in vec(any::<(usize, u8)>(), 1..5)) {
        let mut blob = ext_info::build(&records).unwrap();
        let len = blob.len();
        damage.into_iter().for_each(|(at, byte)| blob[at % len] = byte);
        if let Ok(parsed) = ext_info::parse(&blob, INPUTS, OUTPUTS) {
            prop_assert!(ext_info::build(&parsed).unwrap().len() <= len);
        }
    }
}
