//! Telling what an installation lacks.

use std::path::PathBuf;

use ar_acl_sys::*;
use ar_core::{Error, Result};

use crate::acl::context::Context;
use crate::acl::library::{check_not_forked, initialised};
use crate::acl::status::{Status, acl};
use crate::lower;

/// What aclnn answers when the kernels for this chip are not installed.
const NO_KERNELS: [i32; 5] = [561003, 561103, 561107, 561108, 561112];

pub fn advice(missing: Missing) -> &'static str {
    match missing {
        Missing::Toolkit => {
            "Install the CANN toolkit and source its set_env.sh, which sets ASCEND_HOME_PATH."
        }
        Missing::Library => {
            "Source the toolkit's set_env.sh. If that does not help, reinstall the toolkit."
        }
        Missing::Symbol => {
            "This CANN is too old, or its files are of mixed releases. Install CANN 8.0 or later."
        }
        Missing::Driver => {
            "Install the NPU driver and check it with `npu-smi info`. A container needs \
             /usr/local/Ascend/driver mounted, and /dev/davinci_manager."
        }
        Missing::Device => {
            "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES. A container needs the \
             /dev/davinci* devices."
        }
        Missing::KernelPackage => {
            "Install the CANN kernels (ops) package for your chip, of the toolkit's release."
        }
    }
}

fn device_count(library: &Library, ordinal: u32) -> Result<u32, Problem> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe { acl!(&library.functions, aclrtGetDeviceCount(&mut count)) }.map_err(|status| {
        let no_device = status.is_one_of(&[ACL_ERROR_RT_NO_DEVICE]);
        if no_device { Missing::Device } else { Missing::Driver }.because(status)
    })?;
    if ordinal >= count {
        return Err(
            Missing::Device.because(format!("there is no device {ordinal}; {count} are visible"))
        );
    }
    Ok(count)
}

pub(crate) fn library_for(ordinal: u32) -> Result<&'static Library> {
    check_not_forked()?;
    let found = initialised().and_then(|library| device_count(library, ordinal).map(|_| library));
    found.map_err(|Problem { missing, detail }| {
        Error::new(format_args!("{detail}. {} `ascend-runner doctor` says more.", advice(missing)))
    })
}

/// What could be learnt about an installation, up to its first problem.
#[derive(Default)]
pub struct Installation {
    pub root: Option<PathBuf>,
    pub libraries: Vec<&'static str>,
    pub version: Option<String>,
    pub chip: Option<String>,
    /// Whether an overflow gives the largest number, and a NaN gives 0.
    pub saturates: bool,
    pub devices: Option<u32>,
    /// Each optional symbol or operator that is absent, and what that costs.
    pub notes: Vec<String>,
    pub problem: Option<Problem>,
}

pub fn inspect(ordinal: u32) -> Result<Installation> {
    check_not_forked()?;
    let mut found = Installation::default();
    found.problem = found.fill(ordinal).err();
    Ok(found)
}

impl Installation {
    fn fill(&mut self, ordinal: u32) -> Result<(), Problem> {
        let library = initialised()?;
        (self.root, self.libraries) = (library.root.clone(), library.files.clone());
        self.version = version(&library.functions);
        self.notes = notes(library);
        self.devices = Some(device_count(library, ordinal)?);
        let unusable = |status: Status| Missing::Device.because(status);
        let context = Context::new(library, ordinal).map_err(unusable)?;
        let current = context.enter().map_err(unusable)?;
        self.chip = context.chip.name.clone();
        self.saturates = context.chip.is_float16_only();
        match lower::probe_kernels(&current) {
            None => Err(Missing::KernelPackage.because("the operator libraries have no aclnnAbs")),
            Some(Err(status)) if status.is_one_of(&NO_KERNELS) => {
                Err(Missing::KernelPackage.because(status))
            }
            Some(outcome) => outcome.map_err(unusable),
        }
    }
}

pub(crate) fn notes(library: &Library) -> Vec<String> {
    let features = library
        .lost_features
        .iter()
        .map(|(feature, symbol)| format!("{symbol} is missing, which costs {feature}"));
    let absent = Operator::ALL.iter().filter(|&&operator| library.phases(operator).is_none());
    features
        .chain(absent.map(|op| {
            format!("{} is missing, so nodes that need it are expanded or refused", op.name())
        }))
        .collect()
}

fn version(functions: &Functions) -> Option<String> {
    let (mut package, mut number) = (*b"runtime\0", 0);
    functions.aclsysGetVersionNum?;
    // SAFETY: the name ends in a zero, and `number` is writable.
    unsafe {
        acl!(functions, optional aclsysGetVersionNum(package.as_mut_ptr().cast(), &mut number))
    }
    .ok()?;
    Some(format!("{}.{}.{}", number / 10_000_000, number / 100_000 % 100, number / 1000 % 100))
}
