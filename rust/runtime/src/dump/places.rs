//! How a plan's parts appear in a dump.

use ar_core::Signature;
use ar_core::graph::{Child, folder_name};
use ar_core::op::DumpForm;
use ar_formats::tree::{PARAMS_FILE, Place, TILING_FILE};

use crate::Plan;

impl Plan {
    pub(super) fn place_of(&self, child: Child) -> Place {
        let levels = self.graph().lineage(child, self.runner_id()).into_iter();
        levels.fold(Place::default(), |above, (n, kind)| above.below(n, &folder_name(&kind)))
    }

    pub(super) fn place_of_task(&self, operator: &Place, task: usize) -> Place {
        let first = self.program().tasks_of(self.program().tasks[task].node).start;
        let kind = format!("{}Kernel", folder_name(self.tasks[task].type_name));
        operator.below((task - first) as u64, &kind)
    }

    pub(super) fn dump_form(&self, node: usize) -> DumpForm {
        // A later segment's node still has to be counted, but its shapes are not known.
        if self.segments().placements[node].segment > self.segment() {
            return DumpForm::own("");
        }
        let inputs = self.graph().nodes()[node].inputs.iter();
        let inputs: Vec<_> = inputs.map(|&value| Signature::from(self.desc(value))).collect();
        self.shapes.op(self.graph(), node).dump_form(&inputs)
    }

    /// The paths and contents of an operator's parameters and, if asked, its tiling.
    pub(super) fn files_of(
        &self,
        node: usize,
        form: &DumpForm,
        place: &Place,
        tiling: bool,
    ) -> Vec<(String, Vec<u8>)> {
        let params = form.params.as_ref().map(|x| (PARAMS_FILE, format!("{x}\n").into()));
        let customs =
            self.tasks[self.program().tasks_of(node)].iter().flat_map(|task| &task.custom);
        let tilings = customs.filter(|custom| tiling && !custom.tiling.is_empty());
        let files = params.into_iter().chain(tilings.map(|x| (TILING_FILE, x.tiling.clone())));
        files.map(|(name, contents)| (format!("{}/{name}", place.folder), contents)).collect()
    }
}
