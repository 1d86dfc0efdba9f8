//! Finding the libraries. Releases differ, so this goes by file and symbol, never by version.

use std::env;
use std::error::Error;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::os::unix::{self as dynamic, RTLD_LAZY, RTLD_LOCAL};

use crate::{Functions, Operator, Phases};

const ROOT_VARIABLES: [&str; 2] = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"];
const INSTALL_FOLDERS: [&str; 2] = ["cann", "ascend-toolkit/latest"];
/// The current name, then the older one.
const RUNTIME: [&str; 2] = ["libacl_rt.so", "libascendcl.so"];
const DESCRIPTORS: &str = "libnnopbase.so";
const SPLIT_OPERATORS: [&str; 3] =
    ["libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"];
const COMBINED_OPERATORS: &str = "libopapi.so";
/// Part of the driver, which the runtime library links against.
const DRIVER_LIBRARIES: [&str; 2] = ["libascend_hal", "libdrvdsmi"];

/// The parts of an installation, in the order in which they are needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Toolkit,
    Library,
    Symbol,
    Driver,
    Device,
    KernelPackage,
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub missing: Missing,
    pub detail: String,
}

impl Missing {
    pub fn because(self, detail: impl ToString) -> Problem {
        Problem { missing: self, detail: detail.to_string() }
    }
}

/// A loaded AscendCL. It is never unloaded, because it owns threads.
pub struct Library {
    /// `None` if it was found on the dynamic linker's path.
    pub root: Option<PathBuf>,
    pub files: Vec<&'static str>,
    pub functions: Functions,
    /// Each feature that is unavailable, with a symbol that it lacks.
    pub lost_features: Vec<(&'static str, &'static str)>,
    operators: Vec<Option<Phases>>,
}

/// The root that the environment names, else the first of the usual places that exists.
fn find_root() -> Result<Option<PathBuf>, Problem> {
    for variable in ROOT_VARIABLES {
        if let Some(root) = env::var_os(variable).filter(|root| !root.is_empty()).map(PathBuf::from)
        {
            if !root.join("lib64").is_dir() {
                let detail = format!("{variable} is {}, which has no lib64 folder", root.display());
                return Err(Missing::Toolkit.because(detail));
            }
            return Ok(Some(std::path::absolute(&root).unwrap_or(root)));
        }
    }
    let parents = [Some("/usr/local".into()), env::home_dir()].into_iter().flatten();
    let mut roots =
        parents.flat_map(|parent| INSTALL_FOLDERS.map(|name| parent.join("Ascend").join(name)));
    Ok(roots.find(|root| root.join("lib64").is_dir()))
}

struct Opener<'a> {
    root: Option<&'a Path>,
    opened: Vec<(&'static str, dynamic::Library)>,
}

impl Opener<'_> {
    /// Whether there is such a file. One that is there and does not load is a problem.
    fn open(&mut self, name: &'static str) -> Result<bool, Problem> {
        let path = self.root.map_or_else(|| name.into(), |root| root.join("lib64").join(name));
        if self.root.is_some() && !path.exists() {
            return Ok(false);
        }
        // SAFETY: this runs the library's initialisers, which is what installing it is for.
        match unsafe { dynamic::Library::open(Some(&path), RTLD_LAZY | RTLD_LOCAL) } {
            Ok(library) => self.opened.push((name, library)),
            Err(error) => {
                let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
                if self.root.is_none() && cause.starts_with(name) {
                    return Ok(false);
                }
                let is_driver = DRIVER_LIBRARIES.iter().any(|driver| cause.contains(driver));
                let missing = if is_driver { Missing::Driver } else { Missing::Library };
                return Err(missing.because(format!("{name} does not load: {cause}")));
            }
        }
        Ok(true)
    }

    fn open_all(&mut self) -> Result<(), Problem> {
        let place = self
            .root
            .map_or("the library path".into(), |root| root.join("lib64").display().to_string());
        if !self.open(RUNTIME[0])? && !self.open(RUNTIME[1])? {
            return Err(match self.root {
                Some(_) => Missing::Library.because(format!("{place} has neither {}", RUNTIME.join(" nor "))),
                None => Missing::Toolkit.because(format!(
                    "{} is not set, and CANN is not under /usr/local/Ascend or ~/Ascend, or on {place}",
                    ROOT_VARIABLES[0]
                )),
            });
        }
        if !self.open(DESCRIPTORS)? {
            return Err(Missing::Library.because(format!("{place} has no {DESCRIPTORS}")));
        }
        // The vendor does not support the combined library beside the split ones.
        let mut has_split = false;
        for name in SPLIT_OPERATORS {
            has_split |= self.open(name)?;
        }
        if !has_split && !self.open(COMBINED_OPERATORS)? {
            let detail =
                format!("{place} has neither {} nor {COMBINED_OPERATORS}", SPLIT_OPERATORS[0]);
            return Err(Missing::KernelPackage.because(detail));
        }
        Ok(())
    }
}

impl Library {
    pub fn load() -> Result<Self, Problem> {
        let root = find_root()?;
        let mut opener = Opener { root: root.as_deref(), opened: Vec::new() };
        let outcome = opener.open_all();
        let opened = opener.opened.leak();
        outcome?;
        let find = |name: &str| {
            // SAFETY: only the address is taken here.
            let symbol =
                |library: &dynamic::Library| unsafe { library.get::<*mut c_void>(name) }.ok();
            opened.iter().find_map(|(_, library)| symbol(library)).map(dynamic::Symbol::into_raw)
        };
        let files: Vec<_> = opened.iter().map(|&(name, _)| name).collect();
        // SAFETY: these are AscendCL's libraries, and they have been leaked.
        let (functions, lost_features) = unsafe { Functions::resolve(find) }.map_err(|name| {
            Missing::Symbol.because(format!("{name} is not in {}", files.join(", ")))
        })?;
        // SAFETY: as above.
        let operators =
            Operator::ALL.iter().map(|&op| unsafe { Phases::resolve(op, find) }).collect();
        Ok(Self { root, files, functions, lost_features, operators })
    }

    /// `None` if this installation lacks the operator.
    pub fn phases(&self, operator: Operator) -> Option<Phases> {
        self.operators[operator as usize]
    }
}
