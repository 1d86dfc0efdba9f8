use std::sync::{Arc, LazyLock};

use ar_ascend::{Missing, Npu};
use ar_core::device::Device;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Object, unexpected};
use crate::error::Result;

pub fn cpu() -> &'static Arc<dyn Device> {
    static CPU: LazyLock<Arc<dyn Device>> = LazyLock::new(|| Arc::new(ar_cpu::Cpu));
    &CPU
}

/// The NPU's number, or `None` for the CPU.
fn parse(name: &Object) -> Result<Option<u32>> {
    let text = name.extract::<String>().unwrap_or_default().trim().to_ascii_lowercase();
    match (text.as_str(), text.strip_prefix("npu:").and_then(|number| number.parse().ok())) {
        ("cpu", _) => Ok(None),
        ("npu", _) => Ok(Some(0)),
        (_, Some(ordinal)) => Ok(Some(ordinal)),
        _ => Err(unexpected(name, "device", "\"cpu\" or one such as \"npu:0\"").into()),
    }
}

/// The device of that name, or the CPU if none is given.
pub fn open(name: Option<&Object>) -> Result<Arc<dyn Device>> {
    match (name, name.map(parse).transpose()?.flatten()) {
        (Some(name), Some(ordinal)) => Ok(name.py().detach(|| Npu::open(ordinal))?),
        _ => Ok(cpu().clone()),
    }
}

/// The fields of `ascend_runner.Diagnosis` that describe the CANN installation.
#[pyfunction]
pub fn inspect_npu<'py>(name: &Object<'py>) -> Result<Bound<'py, PyDict>> {
    let (py, ordinal) =
        (name.py(), parse(name)?.ok_or_else(|| unexpected(name, "device", "an NPU"))?);
    let (found, fields) = (py.detach(|| ar_ascend::inspect(ordinal))?, PyDict::new(py));
    let problem = found.problem.map(|problem| {
        let part = match problem.missing {
            Missing::Toolkit => "toolkit",
            Missing::Library => "library",
            Missing::Symbol => "symbol",
            Missing::Driver => "driver",
            Missing::Device => "device",
            Missing::KernelPackage => "kernel package",
        };
        (part, problem.detail, ar_ascend::advice(problem.missing))
    });
    fields.set_item("root", found.root.map(|root| root.display().to_string()))?;
    fields.set_item("libraries", found.libraries)?;
    fields.set_item("version", found.version)?;
    fields.set_item("chip", found.chip)?;
    fields.set_item("saturates", found.saturates)?;
    fields.set_item("devices", found.devices)?;
    fields.set_item("notes", found.notes)?;
    fields.set_item("problem", problem)?;
    Ok(fields)
}

/// Wait for every run, so that none is still in a device's library while the process unloads it.
#[pyfunction]
pub fn drain(py: Python) {
    py.detach(ar_runtime::drain);
}
