//! Users' kernels: loading their binaries, and launching them.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use ar_acl_sys::*;
use ar_core::task::{ADDRESS_BYTES, Convention, Function};
use ar_core::{Error, Result};

use crate::acl::context::Current;
use crate::acl::handles::{Binary, Stream};
use crate::acl::status::{AclResult, acl};

/// The library comes as bytes, and its functions are registered one by one.
const CPU_KERNEL_FROM_DATA: u32 = 2;

pub(crate) struct DeviceFunction {
    raw: usize,
    pub convention: Convention,
    _binary: Arc<Binary>,
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(Error::new)
}

fn load_ai_core(cx: &Current, path: &Path) -> Result<Binary> {
    let path = c_string(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in a zero, there need be no options, and `raw` is writable.
    Ok(Binary::create(cx, |raw| unsafe {
        acl!(cx.functions, optional aclrtBinaryLoadFromFile(path.as_ptr(), ptr::null_mut(), raw))
    })?)
}

fn load_ai_cpu(cx: &Current, path: &Path) -> Result<Binary> {
    let bytes = std::fs::read(path).map_err(Error::new)?;
    let kind = ACL_RT_BINARY_LOAD_OPT_CPU_KERNEL_MODE;
    let mut option = aclrtBinaryLoadOption { kind, value: [CPU_KERNEL_FROM_DATA, 0, 0, 0] };
    let options = aclrtBinaryLoadOptions { options: &mut option, numOpt: 1 };
    // SAFETY: the bytes have that length and are copied, and `raw` is writable.
    Ok(Binary::create(cx, |raw| unsafe {
        acl!(cx.functions, optional aclrtBinaryLoadFromData(bytes.as_ptr().cast(), bytes.len(), &options, raw))
    })?)
}

fn mentions(path: &Path, symbol: &str) -> bool {
    let is_symbol = |window: &[u8]| window == symbol.as_bytes();
    std::fs::read(path).is_ok_and(|bytes| bytes.windows(symbol.len()).any(is_symbol))
}

impl DeviceFunction {
    /// `operator` is the type that an AI CPU function is registered under.
    pub fn find(cx: &Current, function: &Function, operator: &str) -> Result<Self> {
        let (functions, convention, path) =
            (cx.functions, function.convention, function.binary.path());
        let is_there = match convention {
            Convention::AiCore => functions.aclrtLaunchKernelWithConfig.is_some(),
            Convention::AiCpuHead => {
                functions.aclrtLaunchKernelWithConfig.and(functions.aclrtRegisterCpuFunc).is_some()
            }
            Convention::AiCpuDescriptor => {
                return Err(Error::unsupported(
                    "AscendCL has no public call that gives the descriptor form of an AI CPU task \
                     to a user's library; use form=\"library\"",
                ));
            }
        };
        if !is_there {
            return Err(Error::unsupported(
                "this CANN lacks the calls that load and launch kernels",
            ));
        }
        let load = if convention == Convention::AiCore { load_ai_core } else { load_ai_cpu };
        let binary =
            function.binary.loaded(Arc::as_ptr(cx.context) as usize, |path| load(cx, path))?;
        let (symbol, mut raw) = (function.symbol(), ptr::null_mut());
        let (name, operator) = (c_string(&*symbol)?, c_string(format!("{operator}_{symbol}"))?);
        // SAFETY: the binary is live, the names end in zeros, and `raw` is writable.
        let found = unsafe {
            match convention {
                Convention::AiCore => {
                    let named = acl!(functions, optional aclrtBinaryGetFunction(binary.raw(), name.as_ptr(), &mut raw));
                    // A binary of several variants may know them by key alone, whatever their name.
                    named.or_else(|status| match function.tiling_key.filter(|_| mentions(path, &symbol)) {
                        Some(key) => acl!(functions, optional aclrtBinaryGetFunctionByEntry(binary.raw(), key, &mut raw)),
                        None => Err(status),
                    })
                }
                _ => {
                    acl!(functions, optional aclrtRegisterCpuFunc(binary.raw(), name.as_ptr(), operator.as_ptr(), &mut raw))
                }
            }
        };
        found.map_err(|status| {
            Error::new(format_args!("{} has no kernel {symbol}: {status}", path.display()))
        })?;
        Ok(Self { raw: raw as usize, convention, _binary: binary })
    }

    /// Queues the kernel. Going through an argument list lets the runtime add the hidden slots
    /// that a kernel's metadata asks for.
    ///
    /// # Safety
    ///
    /// The addresses in `args`, and this function, stay valid until the stream has run it.
    pub unsafe fn launch(
        &self,
        cx: &Current,
        stream: &Stream,
        block_dim: u32,
        args: &mut [u8],
    ) -> AclResult {
        let (functions, function, mut list) = (cx.functions, self.raw as _, ptr::null_mut());
        let step = if self.convention == Convention::AiCore { ADDRESS_BYTES } else { args.len() };
        // SAFETY: the caller's promise. The list is the runtime's own, and takes copies.
        unsafe {
            acl!(functions, optional aclrtKernelArgsInit(function, &mut list))?;
            for arg in args.chunks_mut(step) {
                let (start, mut param) = (arg.as_mut_ptr().cast(), ptr::null_mut());
                acl!(functions, optional aclrtKernelArgsAppend(list, start, arg.len(), &mut param))?;
            }
            acl!(functions, optional aclrtKernelArgsFinalize(list))?;
            let (stream, config, reserved) = (stream.raw(), ptr::null_mut(), ptr::null_mut());
            acl!(functions, optional aclrtLaunchKernelWithConfig(function, block_dim, stream, config, list, reserved))
        }
    }
}
