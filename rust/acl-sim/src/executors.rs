//! aclnn's two phases, and the executors that link them.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use ar_acl_sys::*;

use crate::chips::Chip;
use crate::heap::{POISON, Place, padded};
use crate::objects::{Descriptor, Executor, Kernel, Task};
use crate::operators::{self, Operands};
use crate::state::*;

impl Kernel {
    /// # Safety
    ///
    /// The spans are live, and nothing else is using them.
    pub unsafe fn run(&self) -> Outcome {
        let mut operands = self.operands.clone();
        for (view, span) in operands.tensors.iter_mut().zip(&self.spans) {
            view.address = span.on_host() as usize;
        }
        // A real kernel may write all of its workspace, and the padding of its outputs.
        let scratch =
            self.spans[operands.tensors.len()..].iter().map(|span| (span.on_host(), span.len));
        let padding = operands.written().map(|view| {
            (
                (view.address + view.storage_bytes()) as *mut u8,
                padded(view.storage_bytes()) - view.storage_bytes(),
            )
        });
        // SAFETY: the caller's promise; the views lie inside the spans.
        unsafe {
            scratch.chain(padding).for_each(|(start, len)| start.write_bytes(POISON, len));
            operators::compute(self.operator, &operands, self.saturates)
        }
    }
}

impl Sim {
    fn plan(&mut self, operator: Operator, arguments: &[Argument]) -> Outcome<(usize, Handle)> {
        self.context()?;
        let (mut operands, mut tensors) = (Operands::default(), Vec::new());
        for ((&argument, kind), &(name, _)) in
            arguments.iter().zip(operator.params()).zip(operator.signature().params)
        {
            let handle = match argument {
                Argument::Scalar(raw) => raw as Handle,
                Argument::IntArray(raw) | Argument::OptionalIntArray(raw) => raw as Handle,
                Argument::Text(raw) if !raw.is_null() => {
                    // SAFETY: the caller passes a string.
                    operands
                        .texts
                        .push(unsafe { CStr::from_ptr(raw) }.to_string_lossy().into_owned());
                    continue;
                }
                other => {
                    operands.add_plain(other);
                    let list = other.list().map(|raw| raw as Handle);
                    let Some(raw) = list.or(other.tensor().map(|raw| raw as Handle)) else {
                        continue;
                    };
                    raw
                }
            };
            let members = match (argument, self.descriptors.get(&handle).cloned()) {
                (Argument::OptionalIntArray(_), _) if handle == 0 => {
                    operands.lists.push(Vec::new());
                    continue;
                }
                _ if handle == 0 && kind.may_be_null() => vec![],
                _ if handle == 0 => {
                    return Err(refuse(ACLNN_ERR_PARAM_NULLPTR, "an operand is null"));
                }
                (_, Some(Descriptor::Tensors(members))) if argument.list().is_some() => members,
                (Argument::Scalar(_), Some(Descriptor::Scalar(value))) => {
                    operands.scalars.push(value);
                    continue;
                }
                (
                    Argument::IntArray(_) | Argument::OptionalIntArray(_),
                    Some(Descriptor::Ints(values)),
                ) => {
                    operands.lists.push(values);
                    continue;
                }
                _ if argument.tensor().is_some() => vec![handle],
                _ => return Err(stale("descriptor")),
            };
            for member in members {
                let Some(Descriptor::Tensor(view)) = self.descriptors.get(&member) else {
                    return Err(stale("descriptor"));
                };
                if !operator.takes_format(view.format) {
                    return Err(refuse(
                        ACLNN_ERR_PARAM_INVALID,
                        format!("it does not take {}", view.format),
                    ));
                }
                operands.written.push(kind.is_written());
                operands.names.push(name);
                operands.tensors.push(view.clone());
                tensors.push(member);
            }
        }
        let workspace_size = Chip::of(&self.controls)
            .check(operator, &operands)
            .and_then(|()| operators::check(operator, &operands))
            .map_err(|reason| refuse(ACLNN_ERR_PARAM_INVALID, reason))?;
        let handle = self.new_handle();
        self.executors.insert(
            handle,
            Executor {
                operator,
                operands,
                tensors,
                workspace_size,
                is_repeatable: false,
                was_asked_to_repeat: false,
            },
        );
        Ok((workspace_size, handle))
    }

    fn launch(
        &mut self,
        executor: &Executor,
        (workspace, size): (usize, usize),
        stream: aclrtStream,
    ) -> Outcome {
        let Executor { operator, ref operands, ref tensors, workspace_size, .. } = *executor;
        let place = Place::Device(self.context()?.1);
        if !tensors.iter().all(|tensor| self.descriptors.contains_key(tensor)) {
            return Err(stale("descriptor"));
        } else if workspace_size > 0 && workspace == 0 {
            return Err(refuse(ACLNN_ERR_PARAM_NULLPTR, "the workspace is null"));
        } else if size < workspace_size {
            return Err(violation(ACLNN_ERR_PARAM_INVALID, "the workspace is too small"));
        }
        let pieces = operands.tensors.iter().map(|view| (view.address, view.storage_bytes()));
        let pieces = pieces.chain((workspace_size > 0).then_some((workspace, workspace_size)));
        let spans =
            pieces.map(|(address, len)| self.memory.aligned_span(address, padded(len), place));
        let kernel = Kernel {
            operator,
            operands: operands.clone(),
            spans: spans.collect::<Outcome<_>>()?,
            saturates: Chip::of(&self.controls).saturates(),
        };
        if let Some(capture) = self.own_stream(stream)?.capture
            && self.controls.is_on_for("synchronises", operator.name())
        {
            return Err(self.invalidate(
                capture,
                ACLNN_ERR_RUNTIME_ERROR,
                "it synchronises, which a capture forbids",
            ));
        }
        // One call may queue several tasks.
        self.enqueue(stream, Task::Kernel(Arc::new(kernel)), 1 + u32::from(workspace_size > 0))
    }

    fn executor(&mut self, executor: *mut aclOpExecutor) -> Outcome<&mut Executor> {
        self.executors.get_mut(&(executor as Handle)).ok_or_else(|| stale("executor"))
    }
}

/// Frees an executor that is not repeatable, even when it fails.
fn second_phase(
    operator: Operator,
    workspace: (usize, usize),
    handle: Handle,
    stream: aclrtStream,
) -> aclnnStatus {
    let launch = |sim: &mut Sim, injected: Outcome| {
        let executor =
            sim.executors.remove(&handle).filter(|executor| executor.operator == operator);
        let executor = executor.ok_or_else(|| stale("executor"))?;
        let outcome = injected.and_then(|()| sim.launch(&executor, workspace, stream));
        if executor.is_repeatable {
            sim.executors.insert(handle, executor);
        }
        outcome
    };
    status(operator.name(), enter(operator.name(), launch))
}

macro_rules! export_phases {
    ($($name:ident($($param:ident: $kind:ident),+) for $dtypes:tt $(in [$($format:ident),+])?;)+) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("aclnn", stringify!($name), "GetWorkspaceSize"))]
            unsafe extern "C" fn first(
                $($param: c_types::$kind,)+ size: *mut u64, executor: *mut *mut aclOpExecutor,
            ) -> aclnnStatus {
                call(Operator::$name.signature().name, |sim| {
                    let (bytes, handle) = sim.plan(Operator::$name, &[$(Argument::$kind($param)),+])?;
                    // SAFETY: the caller passes places for the results.
                    unsafe { put(size, bytes as u64).and(put(executor, handle as _)) }
                })
            }

            #[unsafe(export_name = concat!("aclnn", stringify!($name)))]
            extern "C" fn second(
                workspace: *mut c_void, size: u64, executor: *mut aclOpExecutor, stream: aclrtStream,
            ) -> aclnnStatus {
                second_phase(Operator::$name, (workspace as usize, size as usize), executor as Handle, stream)
            }
        };
    )+};
}

with_operators!(export_phases);

#[unsafe(no_mangle)]
pub extern "C" fn aclSetAclOpExecutorRepeatable(executor: *mut aclOpExecutor) -> aclnnStatus {
    call("aclSetAclOpExecutorRepeatable", |sim| {
        sim.executor(executor)?.was_asked_to_repeat = true;
        let operator = sim.executor(executor)?.operator;
        // The real ones that refuse are not listed anywhere, so some always do here.
        if operator == Operator::InplaceIndexCopy
            || sim.controls.is_on_for("single_use", operator.name())
        {
            return Err(refuse(ACLNN_ERR_INNER, "this executor cannot be repeated"));
        }
        sim.executor(executor).map(|executor| executor.is_repeatable = true)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclSetTensorAddr(
    executor: *mut aclOpExecutor,
    index: usize,
    tensor: *mut aclTensor,
    address: *mut c_void,
) -> aclnnStatus {
    call("aclSetTensorAddr", |sim| {
        let executor = sim.executor(executor)?;
        // Some real executors ignore the index, so that a wrong one would go unnoticed.
        if !executor.is_repeatable || executor.tensors.get(index) != Some(&(tensor as Handle)) {
            return Err(violation(
                ACLNN_ERR_PARAM_INVALID,
                "not that tensor of a repeatable executor",
            ));
        }
        executor.operands.tensors[index].address = address as usize;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclnnStatus {
    release("aclDestroyAclOpExecutor", |sim| {
        let executor =
            sim.executors.remove(&(executor as Handle)).ok_or_else(|| stale("executor"))?;
        if !executor.was_asked_to_repeat
            && sim.controls.injected_into != "aclSetAclOpExecutorRepeatable"
        {
            return Err(violation(
                ACLNN_ERR_PARAM_INVALID,
                "only a repeatable executor is destroyed",
            ));
        }
        if !executor.tensors.iter().all(|tensor| sim.descriptors.contains_key(tensor)) {
            return Err(violation(
                ACLNN_ERR_PARAM_INVALID,
                "a descriptor was destroyed before its executor",
            ));
        }
        Ok(())
    })
}
