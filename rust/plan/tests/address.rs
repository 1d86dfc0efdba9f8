use ar_plan::AddressSpace;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn sizes_that_overflow_are_refused() {
    assert!(AddressSpace::new([usize::MAX / 2, usize::MAX / 2]).is_err());
    let space = AddressSpace::new([10]).unwrap();
    assert!(space.locate(space.regions()[0].start + 1, usize::MAX).is_err());
    assert_eq!(space.locate(0, 0).unwrap(), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bytes_resolve_if_and_only_if_one_region_holds_them_all(
        sizes in vec(prop_oneof![0..4usize, 510..515usize], 1..6),
        len in prop_oneof![0..4usize, 508..1030usize],
    ) {
        let space = AddressSpace::new(sizes.iter().copied()).unwrap();
        let regions = space.regions();
        prop_assert!(regions.iter().map(|region| region.len()).eq(sizes));
        for address in 1..regions[regions.len() - 1].end + 600 {
            let holders: Vec<_> = (0..regions.len())
                .filter(|&index| regions[index].start <= address && address + len <= regions[index].end)
                .map(|index| (index, address - regions[index].start))
                .collect();
            prop_assert_eq!(Vec::from_iter(space.locate(address, len).ok().flatten()), holders);
        }
    }
}
