//! Adding to a graph. A call that fails leaves the graph as it was.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value as Json};

use super::*;
use crate::op::{DimSpec, Direction, Duplicate};
use crate::{DType, Dim, Format, Result, bail, ensure, shape_from};

fn check_scope_name(name: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()),
        "the name of a graph or scope must have 1 to {MAX_NAME_BYTES} bytes, not {}",
        name.len()
    );
    Ok(())
}

impl Graph {
    pub fn new(name: &str) -> Result<Self> {
        check_scope_name(name)?;
        let (name, children) = (name.to_owned(), Vec::new());
        let root = Scope { name, source_name: None, parent: None, position: 0, children };
        Ok(Self {
            dim_names: IndexSet::new(),
            values: Arc::default(),
            nodes: Vec::new(),
            scopes: vec![root],
            inputs: Vec::new(),
            outputs: Vec::new(),
            constants: Vec::new(),
            variables: Vec::new(),
            open_scope: 0,
            taken_names: HashSet::new(),
            output_names: HashSet::new(),
            origins: None,
        })
    }

    /// `shape` is the logical one, whatever the format.
    pub fn add_input(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[DimSpec],
        format: Format,
    ) -> Result<ValueId> {
        crate::layout::stored_desc(dtype, &vec![1; shape.len()], format)?;
        let value = self.declare(name, dtype, shape, Region::Input(self.inputs.len()))?;
        self.values_mut()[value].signature.format = format;
        self.inputs.push(Port { name: name.to_owned(), value });
        Ok(value)
    }

    /// `name` is `None` for a literal, such as the 2 in `x * 2`.
    pub fn add_constant(
        &mut self,
        name: Option<&str>,
        desc: TensorDesc,
        data: Arc<HostBuffer>,
    ) -> Result<ValueId> {
        ensure!(data.len() == desc.bytes(), "{} bytes are not a {desc}", data.len());
        desc.dtype().require_computable()?;
        if let Some(name) = name {
            self.take_name(name)?;
        }
        let value = self.push_value((&desc).into(), Some(Region::Weight(self.constants.len())));
        self.constants.push(Stored {
            name: name.unwrap_or_default().to_owned(),
            value,
            desc,
            data,
            on_host: false,
        });
        Ok(value)
    }

    /// `shape` may name dimensions, along which the variable can later be replaced by a larger one.
    pub fn add_variable(
        &mut self,
        name: &str,
        shape: &[DimSpec],
        desc: TensorDesc,
        data: Arc<HostBuffer>,
        on_host: bool,
    ) -> Result<ValueId> {
        ensure!(data.len() == desc.bytes(), "{} bytes are not a {desc}", data.len());
        let fits = |(spec, &length): (&DimSpec, &usize)| match *spec {
            DimSpec::Length(declared) => declared == length as i64,
            _ => true,
        };
        ensure!(
            shape.len() == desc.shape().len() && shape.iter().zip(desc.shape()).all(fits),
            "the initial value is {desc}, which does not have the declared shape"
        );
        let value =
            self.declare(name, desc.dtype(), shape, Region::Variable(self.variables.len()))?;
        self.variables.push(Stored { name: name.to_owned(), value, desc, data, on_host });
        Ok(value)
    }

    /// Adds a node to the open scope, and returns its index.
    pub fn add_node(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        stream: usize,
        source: SourceLine,
    ) -> Result<usize> {
        self.add_late_node(op, inputs, Vec::new(), Vec::new(), stream, source)
    }

    /// As `add_node`. If there are `late` parameters, `op` holds stand-ins for them, and what is
    /// known of the outputs has to be `declared`.
    pub fn add_late_node(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        late: Vec<Late>,
        declared: Vec<Signature>,
        stream: usize,
        source: SourceLine,
    ) -> Result<usize> {
        ensure!(stream < MAX_STREAMS, "stream {stream} is not in 0 to {}", MAX_STREAMS - 1);
        ensure!(inputs.iter().all(|&value| value < self.values.len()), "no such value");
        let (index, scope) = (self.nodes.len(), self.open_scope);
        let is_child = !op.is_view() && !matches!(op, Op::Collect(_));
        let position = match op {
            Op::Collect(_) => self.nodes.last().and_then(|launch| launch.position),
            _ => is_child.then_some(self.scopes[scope].children.len()),
        };
        let (outputs, computed) = Default::default();
        let mut node = Node {
            op,
            inputs: inputs.into(),
            late,
            computed,
            outputs,
            stream,
            scope,
            position,
            source,
        };
        let signatures = match node.late[..] {
            [] => self.infer(&node.op, &self.input_signatures(&node), None),
            _ => self.check_late(&node, declared.len()).map(|()| declared.into()),
        };
        let signatures = signatures
            .and_then(|signatures| self.check_in_place(&node).map(|()| signatures))
            .and_then(|signatures| self.check_storage(&node).map(|()| signatures))
            .map_err(|error| error.within(self.unplaced_label(&node)).at_line(&node.source))?;
        node.outputs
            .extend(signatures.into_iter().map(|signature| self.push_value(signature, None)));
        self.alias_outputs(&node);
        if is_child {
            self.scopes[scope].children.push(Child::Node(index));
        }
        self.nodes.push(node);
        Ok(index)
    }

    /// A value whose bytes already have a home, such as an input, is copied on `stream`.
    pub fn add_output(
        &mut self,
        name: &str,
        mut value: ValueId,
        stream: usize,
        source: SourceLine,
    ) -> Result<()> {
        ensure!(value < self.values.len(), "no such value");
        ensure!(!self.output_names.contains(name), "the name is already in use");
        if self.home(value).is_some() || self.values[value].is_late_view {
            let copy = self.add_node(Op::Duplicate(Duplicate {}), &[value], stream, source)?;
            value = self.nodes[copy].outputs[0];
        }
        let storage = self.values[value].storage;
        self.values_mut()[storage].home = Some(Region::Output(self.outputs.len()));
        self.output_names.insert(name.to_owned());
        self.outputs.push(Port { name: name.to_owned(), value });
        Ok(())
    }

    pub fn enter_scope(&mut self, name: &str) -> Result<()> {
        check_scope_name(name)?;
        let (parent, index) = (self.open_scope, self.scopes.len());
        ensure!(
            self.enclosing(parent).count() <= MAX_SCOPE_DEPTH,
            "scopes nest at most {MAX_SCOPE_DEPTH} deep"
        );
        let position = self.scopes[parent].children.len();
        self.scopes[parent].children.push(Child::Scope(index));
        let (name, parent) = (name.to_owned(), Some(parent));
        self.scopes.push(Scope { name, source_name: None, parent, position, children: Vec::new() });
        self.open_scope = index;
        Ok(())
    }

    /// Says what the open scope is called in the model that it is imported from.
    pub fn name_source(&mut self, name: &str) {
        self.scopes[self.open_scope].source_name = Some(name.into());
    }

    pub fn leave_scope(&mut self) {
        self.open_scope = self.scopes[self.open_scope].parent.unwrap_or(0);
    }

    /// A copy in which some of a node's parameters differ, and every later type follows.
    pub fn with_params(&self, node: usize, changes: Map<String, Json>, id: u64) -> Result<Self> {
        let is_late = |key: &&String| {
            self.nodes[node].late.iter().any(|late| late.place.split('/').nth(1) == Some(key))
        };
        if let Some(key) = changes.keys().find(is_late) {
            bail!("{}: its parameter {key:?} comes from a tensor", self.label(node, id));
        }
        let mut graph = self.clone();
        graph.nodes[node].op = self.nodes[node]
            .op
            .with_params(changes)
            .map_err(|error| error.within(self.label(node, id)))?;
        for index in node..graph.nodes.len() {
            let later = &graph.nodes[index];
            if !later.late.is_empty() {
                continue;
            }
            let signatures = graph
                .infer(&later.op, &graph.input_signatures(later), None)
                .and_then(|signatures| {
                    let (given, expected) = (signatures.len(), later.outputs.len());
                    ensure!(given == expected, "it now has {given} outputs, not {expected}");
                    Ok(signatures)
                })
                .map_err(|error| error.within(self.label(index, id)))?;
            for (&value, signature) in later.outputs.iter().zip(signatures) {
                Arc::make_mut(&mut graph.values)[value].signature = signature;
            }
        }
        Ok(graph)
    }

    /// Gives the outputs of a view, or of an update in place, the storage of its inputs.
    pub fn alias_outputs(&mut self, node: &Node) {
        let aliased = if node.op.is_view() { &[0] } else { node.op.in_place() };
        for (&output, &port) in node.outputs.iter().zip(aliased) {
            let Value { storage, is_late_view, .. } = self.values[node.inputs[port]];
            let is_late_view = is_late_view || !node.late.is_empty();
            let own = &self.values[output];
            if (own.storage, own.is_late_view) != (storage, is_late_view) {
                let own = &mut self.values_mut()[output];
                (own.storage, own.is_late_view) = (storage, is_late_view);
            }
        }
    }

    fn check_late(&self, node: &Node, output_count: usize) -> Result<()> {
        ensure!(
            output_count > 0 && node.op.in_place().is_empty(),
            "it takes no parameter from a tensor"
        );
        for late in &node.late {
            let dtype = self.values.get(late.value).map(|value| value.signature.dtype);
            ensure!(
                matches!(dtype, Some(DType::I32 | DType::I64)),
                "a parameter must be int32 or int64"
            );
            let is_variable = matches!(self.home(late.value), Some(Region::Variable(_)));
            ensure!(!is_variable, "a parameter cannot be a variable; pass a copy");
        }
        Ok(())
    }

    /// Whether the operator can read its inputs where and how they are stored.
    fn check_storage(&self, node: &Node) -> Result<()> {
        let on_host = |port: usize| self.is_on_host(node.inputs[port]);
        if let Op::Memcpy(copy) = &node.op {
            let into_host = copy.into_variable && on_host(0);
            let direction = Direction::between(on_host(node.inputs.len() - 1), into_host);
            ensure!(direction == copy.direction, "its tensors make it {direction:?}");
        }
        for (port, &value) in node.inputs.iter().enumerate() {
            ensure!(
                !on_host(port) || node.op.is_view() || matches!(node.op, Op::Memcpy(_)),
                "input {port} is on the host; ar.copy brings it to the device"
            );
            let format = self.values[value].signature.format;
            ensure!(
                format == Format::ND || node.op.takes_any_format(),
                "input {port} is in {format}, expected ND"
            );
        }
        Ok(())
    }

    fn check_in_place(&self, node: &Node) -> Result<()> {
        for &port in node.op.in_place() {
            let storage = self.values[node.inputs[port]].storage;
            ensure!(
                matches!(self.values[storage].home, Some(Region::Variable(_))),
                "input {port} is updated in place, so it must be a variable"
            );
            let uses = node.inputs.iter().filter(|&&input| self.values[input].storage == storage);
            ensure!(
                uses.count() == 1,
                "input {port} is updated in place, so it cannot be another input too; pass a copy"
            );
        }
        Ok(())
    }

    fn declare(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[DimSpec],
        home: Region,
    ) -> Result<ValueId> {
        dtype.require_computable()?;
        let check = |spec: &DimSpec| match *spec {
            DimSpec::Length(length @ ..0) => {
                bail!("an axis cannot have length {length}; name a dynamic one, as in \"n\"")
            }
            _ => Ok(Dim::Unknown),
        };
        let mut dims = shape_from(shape.iter().map(check).collect::<Result<Vec<_>>>()?)?;
        self.take_name(name)?;
        for (dim, spec) in dims.iter_mut().zip(shape) {
            *dim = match spec {
                DimSpec::Length(length) => Dim::Known(*length as usize),
                DimSpec::Symbolic(dim) => *dim,
                DimSpec::Name(name) => Dim::Named(self.dim_names.insert_full(name.clone()).0),
            };
        }
        Ok(self.push_value(Signature::new(dtype, dims), Some(home)))
    }

    fn take_name(&mut self, name: &str) -> Result<()> {
        ensure!(self.taken_names.insert(name.to_owned()), "the name is already in use");
        Ok(())
    }

    pub(super) fn values_mut(&mut self) -> &mut Vec<Value> {
        Arc::make_mut(&mut self.values)
    }

    pub(super) fn push_value(&mut self, signature: Signature, home: Option<Region>) -> ValueId {
        let storage = self.values.len();
        self.values_mut().push(Value { signature, storage, home, is_late_view: false });
        storage
    }
}
