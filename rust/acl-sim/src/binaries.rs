//! Users' kernels. A binary here is a shared library with the entry points of our C header.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self};

use ar_acl_sys::*;
use libloading::Library;

use crate::heap::{Memory, Place, Span};
use crate::objects::{ArgList, Binary, Function, Launch, Task};
use crate::state::*;

const MAX_BLOCKS: u32 = 65_535;
const MAX_PARAMS: usize = 128;
const MAX_ARGS_BYTES: usize = 64 << 10;
/// How far into each of an AI CPU kernel's buffers to look for further device addresses.
const SEARCHED_BYTES: usize = 2048;

fn refusal(message: impl ToString) -> Refusal {
    refuse(ACL_ERROR_RT_PARAM_INVALID, message)
}

/// Makes each device address among `bytes` one that the host can follow, and says where they were.
fn translate(memory: &Memory, bytes: &mut [u8], step: usize) -> Vec<(usize, Span)> {
    let mut found = Vec::new();
    for at in (0..bytes.len().saturating_sub(7)).step_by(step) {
        let word = &mut bytes[at..at + 8];
        if let Some(span) = memory.rest_of_block(bytemuck::pod_read_unaligned(word)) {
            word.copy_from_slice(&(span.on_host() as usize).to_ne_bytes());
            found.push((at, span));
        }
    }
    found
}

impl Sim {
    fn load(&mut self, bytes: Vec<u8>, is_ai_cpu: bool) -> Outcome<Handle> {
        let (context, _) = self.context()?;
        // Under a new name, because the loader would not read an old one again.
        let file = tempfile::NamedTempFile::new().map_err(refusal)?.into_temp_path();
        std::fs::write(&file, &bytes).map_err(refusal)?;
        // SAFETY: this runs the initialisers of a library that the caller has asked to run.
        let library = unsafe { Library::new(&*file) }
            .map_err(|_| refusal("it is no binary for this chip"))?;
        let handle = self.new_handle();
        self.binaries.insert(handle, Binary { library, bytes, context, is_ai_cpu });
        Ok(handle)
    }

    fn find(
        &mut self,
        handle: aclrtBinHandle,
        is_ai_cpu: bool,
        name: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
    ) -> Outcome<Handle> {
        self.context()?;
        let binary = self.binaries.get(&(handle as Handle)).ok_or_else(|| stale("binary"))?;
        if binary.is_ai_cpu != is_ai_cpu {
            return Err(refusal("the binary is for the other kind of core"));
        }
        // SAFETY: only the address is taken here.
        let address = name(&binary.bytes).and_then(|name| unsafe {
            binary.library.get::<*mut c_void>(&name[..]).ok()?.try_as_raw_ptr()
        });
        let address = address.ok_or_else(|| refusal("there is no such kernel"))? as usize;
        let function = self.new_handle();
        self.functions.insert(function, Function { binary: handle as Handle, address });
        Ok(function)
    }

    fn open_list(&mut self, list: aclrtArgsHandle) -> Outcome<&mut ArgList> {
        let list =
            self.arg_lists.get_mut(&(list as Handle)).ok_or_else(|| stale("argument list"))?;
        if list.is_final { Err(refusal("the list is final")) } else { Ok(list) }
    }

    /// # Safety
    ///
    /// The launch's spans are live, and nothing else is using them.
    pub unsafe fn run_launch(&mut self, launch: &Launch) -> Outcome {
        let binary = self.binaries.get(&launch.function.binary).ok_or_else(|| stale("binary"))?;
        let mut args = vec![0u64; launch.args.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut args)[..launch.args.len()].copy_from_slice(&launch.args);
        let (args, entry) =
            (args.as_mut_ptr().cast::<c_void>(), launch.function.address as *const ());
        if !binary.is_ai_cpu {
            let mut blocks: Vec<_> = (0..launch.block_dim).collect();
            self.controls.random.shuffle(&mut blocks);
            return blocks.into_iter().try_for_each(|block| {
                type Entry = unsafe extern "C" fn(*mut c_void, u32, u32) -> i32;
                // SAFETY: the caller's promise, and the function has our header's signature.
                match unsafe {
                    std::mem::transmute::<*const (), Entry>(entry)(args, block, launch.block_dim)
                } {
                    0 => Ok(()),
                    status => Err(refuse(
                        ACL_ERROR_RT_AICORE_EXCEPTION,
                        format!("returned {status} in block {block}"),
                    )),
                }
            });
        }
        // A copy task finds its targets in arrays. They are put back as they were afterwards.
        let mut changed = Vec::new();
        for span in &launch.spans {
            // SAFETY: the caller's promise.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(span.on_host(), span.len.min(SEARCHED_BYTES))
            };
            let found = translate(&self.memory, bytes, 8);
            changed.extend(
                found
                    .into_iter()
                    .map(|(at, inner)| (span.on_host().wrapping_add(at).cast::<usize>(), inner)),
            );
        }
        type Entry = unsafe extern "C" fn(*mut c_void) -> u32;
        // SAFETY: as for the other kind; each changed word lies inside a span.
        let status = unsafe {
            let status = std::mem::transmute::<*const (), Entry>(entry)(args);
            for (word, inner) in changed {
                if word.read_unaligned() == inner.on_host() as usize {
                    word.write_unaligned(inner.address);
                }
            }
            status
        };
        if status == 0 {
            Ok(())
        } else {
            Err(refuse(ACL_ERROR_RT_AICPU_EXCEPTION, format!("returned {status}")))
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtBinaryLoadFromFile(
    path: *const c_char,
    _: *mut aclrtBinaryLoadOptions,
    out: *mut aclrtBinHandle,
) -> aclError {
    // SAFETY: the caller passes a string, and a place for the result.
    unsafe {
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()));
        create("aclrtBinaryLoadFromFile", out, |sim| match path.is_absolute() {
            true => sim.load(std::fs::read(path).map_err(refusal)?, false),
            false => Err(refusal("the path is not absolute")),
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtBinaryLoadFromData(
    data: *const c_void,
    length: usize,
    options: *const aclrtBinaryLoadOptions,
    out: *mut aclrtBinHandle,
) -> aclError {
    // SAFETY: the caller passes that many bytes and options, and a place for the result.
    unsafe {
        let options = options
            .as_ref()
            .map_or(&[][..], |all| std::slice::from_raw_parts(all.options, all.numOpt));
        let is_ai_cpu = options.iter().any(|option| {
            (option.kind, option.value[0]) == (ACL_RT_BINARY_LOAD_OPT_CPU_KERNEL_MODE, 2)
        });
        let bytes = std::slice::from_raw_parts(data.cast(), length).to_vec();
        create("aclrtBinaryLoadFromData", out, |sim| sim.load(bytes, is_ai_cpu))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtBinaryUnLoad(binary: aclrtBinHandle) -> aclError {
    release("aclrtBinaryUnLoad", |sim| {
        let ((context, _), handle) = (sim.context()?, binary as Handle);
        let binary = sim.binaries.remove(&handle).ok_or_else(|| stale("binary"))?;
        sim.functions.retain(|_, function| function.binary != handle);
        if binary.context != context {
            return Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                "a binary is unloaded in another context",
            ));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtBinaryGetFunction(
    binary: aclrtBinHandle,
    name: *const c_char,
    out: *mut aclrtFuncHandle,
) -> aclError {
    // SAFETY: the caller passes a string, and a place for the result.
    unsafe {
        let name = CStr::from_ptr(name).to_bytes().to_vec();
        create("aclrtBinaryGetFunction", out, |sim| sim.find(binary, false, |_| Some(name)))
    }
}

/// Takes the first name in the file that ends in the key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtBinaryGetFunctionByEntry(
    binary: aclrtBinHandle,
    key: u64,
    out: *mut aclrtFuncHandle,
) -> aclError {
    let suffix = format!("_{key}");
    let name = |file: &[u8]| {
        file.split(|&byte| byte == 0)
            .find(|name| name.ends_with(suffix.as_bytes()))
            .map(<[u8]>::to_vec)
    };
    // SAFETY: the caller passes a place for the result.
    unsafe { create("aclrtBinaryGetFunctionByEntry", out, |sim| sim.find(binary, false, name)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtRegisterCpuFunc(
    binary: aclrtBinHandle,
    entry: *const c_char,
    _: *const c_char,
    out: *mut aclrtFuncHandle,
) -> aclError {
    // SAFETY: the caller passes a string, and a place for the result.
    unsafe {
        let name = CStr::from_ptr(entry).to_bytes().to_vec();
        create("aclrtRegisterCpuFunc", out, |sim| sim.find(binary, true, |_| Some(name)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtKernelArgsInit(
    function: aclrtFuncHandle,
    out: *mut aclrtArgsHandle,
) -> aclError {
    let begin = |sim: &mut Sim| {
        let (function, thread, handle) =
            (function as Handle, thread::current().id(), sim.new_handle());
        sim.functions.get(&function).ok_or_else(|| stale("function"))?;
        sim.arg_lists.retain(|_, list| list.thread != thread);
        sim.arg_lists.insert(
            handle,
            ArgList { function, bytes: Vec::new(), count: 0, is_final: false, thread },
        );
        Ok(handle)
    };
    // SAFETY: the caller passes a place for the result.
    unsafe { create("aclrtKernelArgsInit", out, begin) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtKernelArgsAppend(
    list: aclrtArgsHandle,
    param: *mut c_void,
    size: usize,
    out: *mut aclrtParamHandle,
) -> aclError {
    // SAFETY: the caller passes that many bytes, and a place for the result.
    unsafe {
        create("aclrtKernelArgsAppend", out, |sim| {
            let list = sim.open_list(list)?;
            list.bytes.resize(list.bytes.len().next_multiple_of(8), 0);
            if list.count == MAX_PARAMS || list.bytes.len() + size > MAX_ARGS_BYTES {
                return Err(refusal("the list is full"));
            }
            list.bytes.extend(std::slice::from_raw_parts(param.cast::<u8>(), size));
            list.count += 1;
            Ok(list.count)
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtKernelArgsFinalize(list: aclrtArgsHandle) -> aclError {
    call("aclrtKernelArgsFinalize", |sim| sim.open_list(list).map(|list| list.is_final = true))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtLaunchKernelWithConfig(
    function: aclrtFuncHandle,
    block_dim: u32,
    stream: aclrtStream,
    _: *mut aclrtLaunchKernelCfg,
    list: aclrtArgsHandle,
    reserved: *mut c_void,
) -> aclError {
    call("aclrtLaunchKernelWithConfig", |sim| {
        let list = sim
            .arg_lists
            .remove(&(list as Handle))
            .filter(|list| list.is_final && list.function == function as Handle);
        let mut args = list.ok_or_else(|| stale("argument list"))?.bytes;
        let function =
            *sim.functions.get(&(function as Handle)).ok_or_else(|| stale("function"))?;
        if !reserved.is_null() || block_dim == 0 {
            return Err(refusal("a reserved argument is set, or there are no blocks"));
        } else if block_dim > MAX_BLOCKS {
            return Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                "the block count does not fit in 16 bits",
            ));
        }
        let step = if sim.binaries[&function.binary].is_ai_cpu { 4 } else { 8 };
        let spans: Vec<_> =
            translate(&sim.memory, &mut args, step).into_iter().map(|(_, span)| span).collect();
        let place = Place::Device(sim.context()?.1);
        for span in &spans {
            sim.memory.span(span.address, 1, place)?;
            if !span.address.is_multiple_of(32) {
                return Err(violation(
                    ACL_ERROR_RT_ADDR_UNALIGNED,
                    "an argument is not a multiple of 32",
                ));
            }
        }
        sim.enqueue(stream, Task::Launch(Arc::new(Launch { function, block_dim, args, spans })), 1)
    })
}
