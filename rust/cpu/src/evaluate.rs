//! One operator on small host tensors, at once and with no plan. Shape arithmetic uses this.

use ar_core::device::{Lowerable, Operand, own_kernels};
use ar_core::program::{Arg, Role};
use ar_core::{HostBuffer, Op, Result, TensorDesc, ensure};

use crate::device::Cpu;
use crate::kernel::{Args, CpuKernel};
use crate::threads;

/// `inputs` and `outputs` are as the operator's checks have found them.
pub fn evaluate(
    op: &Op,
    inputs: &[TensorDesc],
    contents: &[&HostBuffer],
    outputs: &[TensorDesc],
) -> Result<Vec<HostBuffer>> {
    let fits = inputs.iter().map(TensorDesc::bytes).eq(contents.iter().map(|bytes| bytes.len()));
    ensure!(fits && op.in_place().is_empty(), "the operands do not suit evaluation on the host");
    let lowering = ar_compile::lower(&Cpu, &Lowerable { op, inputs, outputs, prepared: None })?;
    let written =
        outputs.iter().chain(&lowering.temporaries).map(|desc| HostBuffer::zeroed(desc.bytes()));
    let mut written = written.collect::<Result<Vec<_>>>()?;
    for task in lowering.tasks {
        let mut scratch = HostBuffer::zeroed(task.scratch)?;
        // With one region at address 0, an offset is an address.
        let arg = |role, address: *const u8, len| Arg {
            role,
            region: 0,
            offset: address as usize,
            len,
            buffer: None,
        };
        let mut locate = |operand: &Operand, role| {
            let buffer = match *operand {
                Operand::Input(port) => {
                    return arg(role, contents[port].as_ptr(), contents[port].len());
                }
                Operand::Output(port) => &mut written[port],
                Operand::Temporary(number) => &mut written[outputs.len() + number],
            };
            arg(role, buffer.as_mut_ptr(), buffer.len())
        };
        let mut slots: Vec<_> =
            task.inputs.iter().map(|input| locate(input, Role::Input)).collect();
        slots.extend(task.outputs.iter().map(|output| locate(output, Role::Output)));
        slots.push(arg(Role::Scratch, scratch.as_mut_ptr(), task.scratch));
        let kernel = own_kernels::<CpuKernel>(vec![task.kernel])?.remove(0);
        // SAFETY: each slot is a whole buffer of ours, and a task writes none that it also reads.
        let run = || (kernel.body)(&mut unsafe { Args::new(&slots, &[0]) });
        if kernel.is_heavy() { threads::pool()?.install(run) } else { run() }?;
    }
    written.truncate(outputs.len());
    Ok(written)
}
