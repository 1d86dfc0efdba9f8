//! From a segment's nodes to a device's tasks, and the buffers that the planner has to place.

use std::collections::BTreeMap;
use std::sync::Arc;

use ar_core::device::{Device, Kernel, Lowerable, Lowering, Operand};
use ar_core::graph::Node;
use ar_core::op::Subject;
use ar_core::program::{Region, Role};
use ar_core::task::CustomTask;
use ar_core::{DType, Error, Graph, Op, Result, TensorDesc};
use ar_plan::Workload;
use smallvec::SmallVec;

use crate::loaded::LoadedGraph;
use crate::shapes::Shapes;

const TILING_ALIGNMENT: usize = 32;

pub(crate) struct TaskInfo {
    pub type_name: &'static str,
    /// Inputs and then outputs, as indices into the plan's descriptors.
    pub tensors: SmallVec<[usize; 4]>,
    pub input_count: usize,
    pub custom: Option<Arc<CustomTask>>,
}

/// The buffer of a value or a temporary.
pub(crate) fn buffer_of(graph: &Graph, tensor: usize) -> usize {
    graph.values().get(tensor).map_or(tensor, |value| value.storage)
}

/// Collects the nodes' tasks.
pub(crate) struct Lowered<'a> {
    graph: &'a Graph,
    pub descs: Vec<TensorDesc>,
    pub workload: Workload,
    pub tasks: Vec<TaskInfo>,
    pub kernels: Vec<Kernel>,
    /// For each buffer, the last task that lists it.
    last_user: Vec<Option<usize>>,
    pub tiling: Vec<u8>,
    /// For each variable, whether a task writes it.
    pub updates: Vec<bool>,
}

impl<'a> Lowered<'a> {
    /// Takes over the descriptors of `shapes`. `alike` is what `Shapes::add_segment` gave.
    pub fn of(
        source: &'a LoadedGraph,
        segment: usize,
        shapes: &mut Shapes,
        alike: &[Option<usize>],
        device: &dyn Device,
    ) -> Result<Self> {
        let LoadedGraph { graph, segments, runner_id, prepacked, .. } = source;
        let mut lowered = Self::new(source, segment, std::mem::take(&mut shapes.descs));
        // Those that later nodes copy, by node.
        let (mut kept, mut is_copied) = (BTreeMap::new(), vec![false; graph.nodes().len()]);
        alike.iter().flatten().for_each(|&first| is_copied[first] = true);
        let nodes = segments.segments[segment].nodes.iter().zip(alike);
        for (&index, twin) in nodes.filter(|&(&node, _)| segments.launches(graph, node)) {
            let (node, op) = (&graph.nodes()[index], shapes.op(graph, index));
            let prepared = prepacked.get(index);
            // A kernel holds what was prepared for it.
            if let Some(first) = twin.filter(|&first| prepared.or(prepacked.get(first)).is_none()) {
                lowered.add(index, node, &kept[&first])?;
                continue;
            }
            let values = node.inputs.iter().chain(&node.outputs);
            let ports: SmallVec<[_; 4]> = values.map(|&value| lowered.descs[value]).collect();
            let (inputs, outputs) = ports.split_at(node.inputs.len());
            let lowering = ar_compile::lower(device, &Lowerable { op, inputs, outputs, prepared })
                .map_err(|error| {
                    let dims = graph.dim_names().iter().cloned().zip(shapes.dim_lengths.clone());
                    refused(error, op, inputs, dims.collect(), device.name())
                        .within(graph.label(index, *runner_id))
                })?;
            lowered.add(index, node, &lowering)?;
            kept.extend(is_copied[index].then_some((index, lowering)));
        }
        Ok(lowered)
    }

    fn new(source: &'a LoadedGraph, segment: usize, descs: Vec<TensorDesc>) -> Self {
        let LoadedGraph { graph, segments, weights, .. } = source;
        let count = segments.segments[segment].nodes.len();
        let mut workload = Workload::with_capacity(descs.len(), count);
        for (index, (value, desc)) in graph.values().iter().zip(&descs).enumerate() {
            let (made_in, kept_until) = (segments.made_in[index], segments.kept_until[index]);
            let home = match value.home {
                Some(Region::Weight(constant)) if weights[constant].is_none() => None,
                Some(Region::Input(_) | Region::Weight(_) | Region::Variable(_)) => value.home,
                _ if made_in == segment => {
                    value.home.or((kept_until > segment).then_some(Region::Kept(index)))
                }
                _ => (made_in < segment && segment <= kept_until).then_some(Region::Carried(index)),
            };
            workload.add_buffer(desc.bytes(), home);
        }
        Self {
            graph,
            descs,
            workload,
            tasks: Vec::with_capacity(count),
            kernels: Vec::with_capacity(count),
            last_user: Vec::new(),
            tiling: Vec::new(),
            updates: vec![false; graph.variables().len()],
        }
    }

    fn add(&mut self, index: usize, node: &Node, lowering: &Lowering) -> Result<()> {
        for &output in &node.outputs {
            if let Some(Region::Variable(variable)) = self.graph.home(output) {
                self.updates[variable] = true;
            }
        }
        let first_temporary = self.descs.len();
        for &desc in &lowering.temporaries {
            self.workload.add_buffer(desc.bytes(), None);
            self.descs.push(desc);
        }
        let tensor_of = |operand: &Operand| match *operand {
            Operand::Input(port) => node.inputs[port],
            Operand::Output(port) => node.outputs[port],
            Operand::Temporary(number) => first_temporary + number,
        };
        let buffer_of = |&tensor: &usize| buffer_of(self.graph, tensor);
        let last = lowering.tasks.len() - 1;
        for (number, task) in lowering.tasks.iter().enumerate() {
            let tensors: SmallVec<_> =
                task.inputs.iter().chain(&task.outputs).map(tensor_of).collect();
            let input_count = task.inputs.len();
            let role = |slot| if slot < input_count { Role::Input } else { Role::Output };
            let mut uses: SmallVec<[_; 8]> = tensors
                .iter()
                .map(buffer_of)
                .enumerate()
                .map(|(i, buffer)| (role(i), buffer))
                .collect();
            let tiling = task.custom.as_ref().map_or(&[][..], |custom| &custom.tiling);
            if !tiling.is_empty() {
                let home = Region::Tiling(self.tiling.len());
                uses.push((Role::Tiling, self.workload.add_buffer(tiling.len(), Some(home))));
                self.descs.push(TensorDesc::new(DType::U8, &[tiling.len()])?);
                self.tiling.extend(tiling);
                self.tiling.resize(self.tiling.len().next_multiple_of(TILING_ALIGNMENT), 0);
            }
            // Observers read all of a node's tensors, and the graph's inputs at its first node.
            // Planning for that always is what keeps a plan the same with dumping on and off.
            let graph_inputs = if self.tasks.is_empty() { self.graph.inputs() } else { &[] };
            let inputs = node.inputs.iter().enumerate().filter(|&(port, _)| {
                (number == 0 || number == last)
                    && task.inputs.get(port) != Some(&Operand::Input(port))
            });
            let observed =
                inputs.map(|(_, value)| value).chain(graph_inputs.iter().map(|p| &p.value));
            let observed = observed.chain(node.outputs.iter().filter(|_| number == last));
            self.last_user.resize(self.descs.len(), None);
            let this_task = Some(self.tasks.len());
            uses.iter().for_each(|&(_, buffer)| self.last_user[buffer] = this_task);
            for buffer in observed.map(buffer_of) {
                if std::mem::replace(&mut self.last_user[buffer], this_task) != this_task {
                    uses.push((Role::Observed, buffer));
                }
            }
            self.workload.add_task(index, node.stream, task.scratch, uses);
            self.tasks.push(TaskInfo {
                type_name: task.type_name,
                tensors,
                input_count,
                custom: task.custom.clone(),
            });
            self.kernels.push(task.kernel.clone());
        }
        Ok(())
    }
}

/// Says what an operator that cannot be lowered was given, and keeps that for a reproducer.
fn refused(
    error: Error,
    op: &Op,
    inputs: &[TensorDesc],
    dims: Vec<(String, usize)>,
    device: &str,
) -> Error {
    let mut given = inputs.iter().map(TensorDesc::to_string).collect::<Vec<_>>().join(", ");
    if !op.params().is_empty() {
        given += &format!(" and {}", serde_json::Value::Object(op.params()));
    }
    let subject = Subject { op: op.clone(), inputs: inputs.to_vec(), dims, device: device.into() };
    error.within(format_args!("given {given}")).about(subject)
}
