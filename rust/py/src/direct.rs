//! Calling an operator or a runner like a function. A call that repeats an earlier one's shapes stays in Rust.

use std::sync::{Arc, Mutex, Weak};

use ar_core::TensorDesc;
use ar_core::graph::Port;
use ar_core::sync::lock;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use crate::arguments::Object;
use crate::array::{address_if_matching, new_array};
use crate::error::Result;
use crate::log;
use crate::plan::Plan;

const REMEMBERED_CALLS: usize = 16;

type Addresses = SmallVec<[usize; 8]>;

struct Remembered {
    runner: Arc<ar_runtime::Runner>,
    plan: Arc<ar_runtime::Plan>,
    /// For each argument, whether it was given or `None`.
    present: Vec<bool>,
}

impl Remembered {
    fn desc(&self, port: &Port) -> &TensorDesc {
        self.plan.desc(port.value)
    }

    fn addresses_of(&self, args: &Bound<PyTuple>) -> Option<Addresses> {
        if !args.iter_borrowed().map(|arg| !arg.is_none()).eq(self.present.iter().copied()) {
            return None;
        }
        let given = args.iter_borrowed().filter(|arg| !arg.is_none());
        let ports = self.plan.graph().inputs();
        given
            .zip(ports)
            .map(|(arg, port)| address_if_matching(&arg, self.desc(port), false))
            .collect()
    }

    /// `None` if the call has to take the long way.
    fn call<'py>(
        &self,
        py: Python<'py>,
        inputs: &[usize],
        out: Option<Object<'py>>,
    ) -> Result<Option<Object<'py>>> {
        let ports = self.plan.graph().outputs();
        let result = match (out, ports) {
            (Some(out), _) => out,
            (None, [only]) => new_array(py, self.desc(only))?,
            (None, _) => {
                let arrays = ports.iter().map(|port| new_array(py, self.desc(port)));
                PyTuple::new(py, arrays.collect::<Result<Vec<_>>>()?)?.into_any()
            }
        };
        let address = |array: &Object, port| address_if_matching(array, self.desc(port), true);
        let outputs: Option<Addresses> = match (ports, result.cast_exact::<PyTuple>()) {
            ([only], _) => [address(&result, only)].into_iter().collect(),
            (_, Ok(all)) if all.len() == ports.len() => {
                all.iter_borrowed().zip(ports).map(|(array, port)| address(&array, port)).collect()
            }
            _ => None,
        };
        let Some(outputs) = outputs else { return Ok(None) };
        crate::hooks::before_launch(py, &self.runner)?;
        // SAFETY: the arrays match the plan, and the caller's arguments and `result` keep them alive.
        let outcome = py.detach(|| unsafe { self.runner.call(&self.plan, inputs, &outputs) });
        Ok(outcome.transpose()?.map(|()| result))
    }
}

/// The plan of a runner's last call.
#[derive(Default)]
pub struct LastPlan {
    plan: Mutex<Weak<ar_runtime::Plan>>,
    output_names: PyOnceLock<Vec<Py<PyString>>>,
}

impl LastPlan {
    pub fn remember(&self, plan: &Arc<ar_runtime::Plan>) {
        *lock(&self.plan) = if plan.is_callable() { Arc::downgrade(plan) } else { Weak::new() };
    }

    /// Runs it again, if one dict has plain arrays of its shapes, in the graph's order.
    pub fn repeat<'py>(
        &self,
        runner: &ar_runtime::Runner,
        mapping: Option<&Object<'py>>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Option<Bound<'py, PyDict>>> {
        let given = match (mapping, named) {
            (Some(mapping), None) => mapping.cast_exact::<PyDict>().ok(),
            (None, named) => named,
            _ => None,
        };
        let (Some(given), Some(plan)) = (given, lock(&self.plan).upgrade()) else {
            return Ok(None);
        };
        let (py, graph) = (given.py(), plan.graph());
        // The references keep the arrays alive, whatever another thread does to the dict.
        let items: SmallVec<[_; 4]> = given.iter().collect();
        let address = |((name, array), port): (&(Object, Object), &Port)| {
            (name.cast::<PyString>().ok()?.to_str().ok()? == port.name).then_some(())?;
            address_if_matching(array, plan.desc(port.value), false)
        };
        let inputs: Option<Addresses> = items.iter().zip(graph.inputs()).map(address).collect();
        let Some(inputs) = inputs.filter(|_| items.len() == graph.inputs().len()) else {
            return Ok(None);
        };
        if log::is_enabled(py, log::DEBUG)? {
            return Ok(None);
        }
        let name = |port: &Port| PyString::intern(py, &port.name).unbind();
        let names =
            self.output_names.get_or_init(py, || graph.outputs().iter().map(name).collect());
        let (results, mut outputs) = (PyDict::new(py), Addresses::new());
        for (port, name) in graph.outputs().iter().zip(names) {
            let array = new_array(py, plan.desc(port.value))?;
            let Some(address) = address_if_matching(&array, plan.desc(port.value), true) else {
                return Ok(None);
            };
            outputs.push(address);
            results.set_item(name, array)?;
        }
        crate::hooks::before_launch(py, runner)?;
        // SAFETY: the arrays match the plan, and `items` and `results` keep them alive.
        let outcome = py.detach(|| unsafe { runner.call_again(&plan, &inputs, &outputs) });
        Ok(outcome.transpose()?.map(|()| results))
    }
}

/// The base of `ascend_runner.CustomOperator`, whose `_call` does whatever this does not.
#[pyclass(frozen, subclass, module = "ascend_runner._native")]
pub struct Callable(Mutex<Vec<Arc<Remembered>>>);

impl Callable {
    fn repeat<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Option<Object<'py>>> {
        let py = args.py();
        let out = kwargs.map(|kwargs| kwargs.get_item(intern!(py, "out"))).transpose()?.flatten();
        if kwargs.map_or(0, |kwargs| kwargs.len()) > usize::from(out.is_some()) {
            return Ok(None);
        }
        let matching = |known: &Arc<Remembered>| Some((known.addresses_of(args)?, known.clone()));
        let found = lock(&self.0).iter().rev().find_map(matching);
        match found {
            Some((inputs, known)) if !log::is_enabled(py, log::DEBUG)? => {
                known.call(py, &inputs, out.filter(|out| !out.is_none()))
            }
            _ => Ok(None),
        }
    }
}

#[pymethods]
impl Callable {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<PyTuple>, _kwargs: Option<&Bound<PyDict>>) -> Self {
        Self(Mutex::default())
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        slf: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Object<'py>> {
        match slf.get().repeat(args, kwargs)? {
            Some(result) => Ok(result),
            None => Ok(slf.call_method(intern!(slf.py(), "_call"), args, kwargs)?),
        }
    }

    /// Lets later calls with these arguments present, and arrays of the plan's shapes, use it.
    fn _remember(&self, plan: &Plan, present: Vec<bool>) {
        let (runner, plan) = (plan.runner.clone(), plan.plan.clone());
        let mut known = lock(&self.0);
        if plan.is_callable()
            && !known.iter().any(|call| Arc::ptr_eq(&call.plan, &plan) && call.present == present)
        {
            let _oldest = (known.len() == REMEMBERED_CALLS).then(|| known.remove(0));
            known.push(Arc::new(Remembered { runner, plan, present }));
            // Dropping a plan can run Python code, which may call this operator.
            drop(known);
        }
    }
}
