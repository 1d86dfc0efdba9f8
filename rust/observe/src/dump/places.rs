//! Where a plan's parts are in a dump.

use ar_core::graph::{Child, folder_name};
use ar_core::{Graph, Signature};
use ar_formats::tree::{PARAMS_FILE, Place, TILING_FILE};
use ar_runtime::Plan;

use super::forms::Form;

pub(super) fn place_in(graph: &Graph, child: Child, runner_id: u64) -> Place {
    let levels = graph.lineage(child, runner_id).into_iter();
    levels.fold(Place::default(), |above, (n, kind)| above.below(n, &folder_name(&kind)))
}

pub(super) fn place_of(plan: &Plan, child: Child) -> Place {
    place_in(plan.graph(), child, plan.runner_id())
}

pub(super) fn place_of_task(plan: &Plan, operator: &Place, task: usize) -> Place {
    let first = plan.program().tasks_of(plan.program().tasks[task].node).start;
    let kind = format!("{}Kernel", folder_name(plan.task_type(task)));
    operator.below((task - first) as u64, &kind)
}

pub(super) fn form_of(plan: &Plan, node: usize) -> Form {
    // A later segment's node still has to be counted, but its shapes are not known.
    if plan.segments().placements[node].segment > plan.segment() {
        return Form::default();
    }
    let graph = plan.graph();
    let inputs = graph.nodes()[node].inputs.iter().map(|&value| Signature::from(plan.desc(value)));
    let mut form = Form::of(plan.op(node), &Vec::from_iter(inputs));
    if let members @ [_, _, ..] = graph.members(node) {
        let path = |&member: &usize| graph.written().path_of(Child::Node(member), plan.runner_id());
        form.params.get_or_insert_default()["fused"] = members.iter().map(path).collect();
    }
    form
}

/// The paths and contents of an operator's parameters and, if asked, its tiling.
pub(super) fn files_of(
    plan: &Plan,
    node: usize,
    form: &Form,
    place: &Place,
    tiling: bool,
) -> Vec<(String, Vec<u8>)> {
    let params = form.params.as_ref().map(|x| (PARAMS_FILE, format!("{x}\n").into()));
    let customs = plan.program().tasks_of(node).filter_map(|task| plan.custom_task(task));
    let tilings = customs.filter(|custom| tiling && !custom.tiling.is_empty());
    let files = params.into_iter().chain(tilings.map(|x| (TILING_FILE, x.tiling.clone())));
    files.map(|(name, contents)| (format!("{}/{name}", place.folder), contents)).collect()
}
