use std::sync::{Arc, LazyLock};

use ar_core::device::Device;
use ar_core::{Error, bail};

use crate::arguments::{Object, extract};
use crate::error::Result;

pub fn cpu() -> &'static Arc<dyn Device> {
    static CPU: LazyLock<Arc<dyn Device>> = LazyLock::new(|| Arc::new(ar_cpu::Cpu));
    &CPU
}

/// The device of that name, or the CPU if none is given.
pub fn open(name: Option<&Object>) -> Result<Arc<dyn Device>> {
    let Some(name) = name else { return Ok(cpu().clone()) };
    let name: String = extract(name, "device", "\"cpu\"")?;
    match name.as_str() {
        "cpu" => Ok(cpu().clone()),
        npu if npu.starts_with("npu") => {
            Err(Error::unsupported(format_args!("device {npu:?}: this release has only \"cpu\""))
                .into())
        }
        other => bail!("device: given {other:?}, expected \"cpu\""),
    }
}
