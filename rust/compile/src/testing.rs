//! A short way to write graphs in the passes' tests. Values are float32 unless they say otherwise.

use std::sync::Arc;

use ar_core::graph::{Late, SourceLine, ValueId};
use ar_core::op::DimSpec;
use ar_core::{DType, Dim, Format, Graph, HostBuffer, Op, Signature, TensorDesc};

use crate::{Compiled, Settings, compile};

pub(crate) struct Sketch(Graph);

fn line() -> SourceLine {
    SourceLine { file: "test".into(), line: 1 }
}

fn buffer<T: bytemuck::Pod>(elements: &[T]) -> Arc<HostBuffer> {
    Arc::new(HostBuffer::copy_of(bytemuck::cast_slice(elements)).unwrap())
}

/// Of the nodes that are not views.
pub(crate) fn types(graph: &Graph) -> Vec<&'static str> {
    graph.nodes().iter().filter(|node| !node.op.is_view()).map(|node| node.op.type_name()).collect()
}

impl Sketch {
    pub fn new() -> Self {
        Self(Graph::new("G").unwrap())
    }

    fn name(&self) -> String {
        self.0.values().len().to_string()
    }

    pub fn input(&mut self, dims: &[&str]) -> ValueId {
        let spec = |dim: &&str| dim.parse().map_or(DimSpec::Name(dim.to_string()), DimSpec::Length);
        let shape: Vec<_> = dims.iter().map(spec).collect();
        self.0.add_input(&self.name(), DType::F32, &shape, Format::ND).unwrap()
    }

    pub fn variable(&mut self, shape: &[DimSpec]) -> ValueId {
        let desc = TensorDesc::new(DType::F32, &[]).unwrap();
        self.0.add_variable(&self.name(), shape, desc, buffer(&[0f32]), false).unwrap()
    }

    pub fn constant(&mut self, shape: &[usize], elements: &[f32]) -> ValueId {
        self.0
            .add_constant(None, TensorDesc::new(DType::F32, shape).unwrap(), buffer(elements))
            .unwrap()
    }

    pub fn integers(&mut self, shape: &[usize], elements: &[i64]) -> ValueId {
        self.0
            .add_constant(None, TensorDesc::new(DType::I64, shape).unwrap(), buffer(elements))
            .unwrap()
    }

    /// `fields` is the operator's JSON from its name on.
    pub fn op(&mut self, fields: &str, inputs: &[ValueId]) -> ValueId {
        let op = Op::from_json(&format!(r#"{{"op": {fields}}}"#)).unwrap();
        let node = self.0.add_node(op, inputs, 0, line()).unwrap();
        self.0.nodes()[node].outputs[0]
    }

    pub fn unary(&mut self, function: &str, x: ValueId) -> ValueId {
        self.op(&format!(r#""Unary", "function": "{function}""#), &[x])
    }

    pub fn binary(&mut self, function: &str, x: ValueId, y: ValueId) -> ValueId {
        self.op(&format!(r#""Binary", "function": "{function}""#), &[x, y])
    }

    pub fn with_number(&mut self, function: &str, x: ValueId, number: f32) -> ValueId {
        let y = self.constant(&[], &[number]);
        self.binary(function, x, y)
    }

    pub fn matmul(&mut self, x: ValueId, y: ValueId) -> ValueId {
        self.op(r#""MatMul", "transpose_b": false"#, &[x, y])
    }

    pub fn reshape_to(&mut self, x: ValueId, shape: ValueId, rank: usize) -> ValueId {
        let op = Op::from_json(&format!(r#"{{"op": "Reshape", "shape": {:?}}}"#, vec![1; rank]))
            .unwrap();
        let late = vec![Late { place: "/shape".into(), value: shape }];
        let declared = Signature::new(DType::F32, (0..rank).map(|_| Dim::Unknown).collect());
        let node = self.0.add_late_node(op, &[x], late, vec![declared], 0, line()).unwrap();
        self.0.nodes()[node].outputs[0]
    }

    pub fn compile(mut self, output: ValueId, max_changes: usize) -> Compiled {
        self.0.add_output("y", output, 0, line()).unwrap();
        let settings =
            Settings { max_changes, keeps_log: true, evaluate: ar_cpu::evaluate, runner_id: 0 };
        compile(&Arc::new(self.0), &ar_cpu::Cpu, settings)
    }

    pub fn compiled(self, output: ValueId) -> Vec<&'static str> {
        types(&self.compile(output, usize::MAX).graph)
    }
}
