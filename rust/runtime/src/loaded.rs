//! A compiled graph with its weights on the device. All of its plans share it.

use std::collections::HashMap;
use std::sync::Arc;

use ar_compile::{Compiled, Prepacked, Settings, compile};
use ar_core::device::Device;
use ar_core::graph::{Segments, Stored, Twins};
use ar_core::{Graph, Result};
use ar_plan::Planner;

use crate::{Options, Tensor};

pub(crate) struct LoadedGraph {
    pub graph: Arc<Graph>,
    pub segments: Segments,
    pub twins: Twins,
    pub planner: Planner,
    /// For each constant. One that no task reads stays on the host.
    pub weights: Vec<Option<Tensor>>,
    pub prepacked: Prepacked,
    pub runner_id: u64,
    pub log: Vec<String>,
}

pub(crate) fn upload(device: &Arc<dyn Device>, stored: &Stored) -> Result<Tensor> {
    match stored.on_host {
        true => Tensor::on_host(device, stored.desc, &stored.data),
        false => Tensor::from_bytes(device, stored.desc, &stored.data),
    }
}

impl LoadedGraph {
    /// The weights that `earlier` has on the device are not uploaded again.
    pub fn new(
        written: Arc<Graph>,
        device: &Arc<dyn Device>,
        options: Options,
        runner_id: u64,
        earlier: Option<&Self>,
    ) -> Result<Arc<Self>> {
        let Options { max_changes, logs_changes: keeps_log, evaluate, .. } = options;
        let settings = Settings { max_changes, keeps_log, evaluate, runner_id };
        let Compiled { graph, log } = compile(&written, &**device, settings);
        let segments = Segments::of(&graph);
        let key = |stored: &Stored| (Arc::as_ptr(&stored.data), stored.desc);
        let known =
            earlier.iter().flat_map(|x| x.graph.constants().iter().map(key).zip(&x.weights));
        let known: HashMap<_, _> = known.collect();
        let load = |stored: &Stored| match known.get(&key(stored)) {
            Some(Some(weight)) => Ok(weight.clone()),
            _ if device.shares_host_memory() => {
                Tensor::over_host(device, stored.desc, stored.data.clone().into())
            }
            _ => upload(device, stored),
        };
        let constants = graph.constants().iter().zip(segments.constants_on_device(&graph));
        let weights = constants.map(|(stored, is_read)| is_read.then(|| load(stored)).transpose());
        let is_dynamic = !graph.dim_names().is_empty() || segments.segments.len() > 1;
        Ok(Arc::new(Self {
            weights: weights.collect::<Result<_>>()?,
            twins: Twins::of(&graph, &segments),
            planner: Planner::new(options.reuse, is_dynamic),
            prepacked: if max_changes == 0 {
                Prepacked::default()
            } else {
                Prepacked::of(&graph, &**device)
            },
            graph,
            segments,
            runner_id,
            log,
        }))
    }

    pub fn weight(&self, index: usize) -> &Tensor {
        self.weights[index].as_ref().expect("a task reads it")
    }
}
