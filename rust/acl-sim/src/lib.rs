//! AscendCL's C interface with no hardware behind it, for tests. It is not part of the wheel.
//!
//! It computes real results, and is harsher than a device: work waits until someone synchronises
//! and is then interleaved by a seed, new and freed memory is poisoned, device addresses cannot be
//! read from the host, and whatever the real library leaves undefined is refused and noted as a
//! *violation*. `docs/simulator.md` lists the controls.
#![allow(non_snake_case)]
// The exports are the vendor's functions, with the vendor's contracts.
#![allow(clippy::missing_safety_doc)]

mod binaries;
mod capture;
mod chips;
mod control;
mod descriptors;
mod devices;
mod executors;
mod heap;
mod memory;
mod objects;
mod operators;
mod refusal;
mod scheduler;
mod settings;
mod state;
mod streams;

use std::ffi::{c_char, c_void};

use ar_acl_sys::*;

/// Fails to compile unless each function that the product declares is here with that signature.
macro_rules! check_exports {
    (
        required { $($name:ident($($param:ident: $type:ty),*) -> $returns:ty;)+ }
        optional { $($feature:literal needs $enough:ident {
            $($maybe:ident($($maybe_param:ident: $maybe_type:ty),*) -> $maybe_returns:ty;)+
        })+ }
    ) => {
        const _: () = {
            use {binaries::*, capture::*, descriptors::*, devices::*, executors::*, memory::*, scheduler::*, streams::*};
            $(let _: unsafe extern "C" fn($($type),*) -> $returns = $name;)+
            $($(let _: unsafe extern "C" fn($($maybe_type),*) -> $maybe_returns = $maybe;)+)+
        };
    };
}

with_functions!(check_exports);
