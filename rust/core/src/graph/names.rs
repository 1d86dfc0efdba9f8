//! Ids, names and dump folders, as ATB forms them. `id` is the runner's number in the process.

use super::{Child, Graph, Node};

/// `name` with everything that could matter in a path or a CSV field replaced by `_`.
pub fn folder_name(name: &str) -> String {
    name.chars().map(|c| if c.is_alphanumeric() || c == '.' { c } else { '_' }).collect()
}

impl Graph {
    /// `LinearOperation`, or a scope's name.
    pub fn kind_of(&self, child: Child) -> String {
        match child {
            Child::Scope(scope) => self.scopes[scope].name.clone(),
            Child::Node(node) => {
                let node = &self.nodes[node];
                format!("{}Operation", node.op.kind(node.inputs.len()))
            }
        }
    }

    /// The number and kind of each level, from the graph down to `child`.
    pub fn lineage(&self, child: Child, id: u64) -> Vec<(u64, String)> {
        let (scope, own) = match child {
            Child::Scope(scope) => (scope, None),
            Child::Node(node) => (self.nodes[node].scope, self.nodes[node].position),
        };
        let level = |scope: usize| {
            let number = if scope == 0 { id } else { self.scopes[scope].position as u64 };
            (number, self.scopes[scope].name.clone())
        };
        let mut levels: Vec<_> = self.enclosing(scope).map(level).collect();
        levels.reverse();
        levels.extend(own.map(|position| (position as u64, self.kind_of(child))));
        levels
    }

    /// `2_0_5`
    pub fn id_of(&self, child: Child, id: u64) -> String {
        let numbers = self.lineage(child, id).into_iter().map(|(number, _)| number.to_string());
        numbers.collect::<Vec<_>>().join("_")
    }

    /// `LinearOperation_2_0_5`
    pub fn name_of(&self, child: Child, id: u64) -> String {
        format!("{}_{}", self.kind_of(child), self.id_of(child, id))
    }

    /// `2_Block/0_Mlp/5_LinearOperation`
    pub fn path_of(&self, child: Child, id: u64) -> String {
        let folder = |(number, kind): (u64, String)| format!("{number}_{}", folder_name(&kind));
        self.lineage(child, id).into_iter().map(folder).collect::<Vec<_>>().join("/")
    }

    /// The name that a node was written under. That of a fused one is its last member's.
    pub fn written_name(&self, node: usize, id: u64) -> String {
        self.written().name_of(Child::Node(self.written_node(node)), id)
    }

    /// Names a node in an error.
    pub fn label(&self, index: usize, id: u64) -> String {
        let node = &self.nodes[index];
        if node.position.is_none() {
            return self.unplaced_label(node);
        }
        let (name, path) = (self.written_name(index, id), self.path_of(Child::Node(index), id));
        let name_of = |&member: &usize| self.written().name_of(Child::Node(member), id);
        let others = self.members(index).split_last().map_or(&[][..], |(_, others)| others);
        let fused = match others {
            [] => String::new(),
            _ => format!(", fused with {}", Vec::from_iter(others.iter().map(name_of)).join(", ")),
        };
        format!("{name} ({path}, {}{fused})", node.source)
    }

    /// Names a node that has no id: a view, or one that is not in the graph yet.
    pub(super) fn unplaced_label(&self, node: &Node) -> String {
        let mut scopes: Vec<_> =
            self.enclosing(node.scope).map(|scope| self.scopes[scope].name.as_str()).collect();
        scopes.reverse();
        format!("{} in {} ({})", node.op.type_name(), scopes.join("/"), node.source)
    }
}
