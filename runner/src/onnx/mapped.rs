//! Has ONNX Runtime map a graph's large weights from its file, where it would read and copy them.
//!
//! That halves the time of a load, and of a table of embeddings only the rows that are used take memory.

use std::path::Path;

use super::edit::{Changes, Editor};
use super::proto;
use crate::files::map_file;

const LEAST_BYTES: usize = 64 << 10;
/// These only copy or repack that input, so it may lie at any offset.
const UNALIGNED: [(&str, usize); 4] = [("MatMul", 1), ("Gemm", 1), ("MatMulIntegerToFloat", 1), ("Gather", 0)];

/// The graph without those weights, and with their places in its own file. `None` if it has none.
pub fn without_large_weights(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let (editor, mut changes) = (Editor::new(map_file(path)?)?, Changes::default());
    let (uses, name) = (editor.uses(), path.file_name().unwrap_or_default().to_string_lossy());
    for (place, weight) in editor.graph.initializer.iter().enumerate() {
        let may_be_mapped = weight.raw_data.len() >= LEAST_BYTES
            && uses.get(&*weight.name).is_some_and(|uses| uses.iter().all(|one| UNALIGNED.contains(one)));
        if let Some(offset) = editor.offset_of(&weight.raw_data).filter(|_| may_be_mapped) {
            let entries = [
                ("location", name.to_string()),
                ("offset", offset.to_string()),
                ("length", weight.raw_data.len().to_string()),
            ];
            let external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            changes.weights.insert(
                place,
                vec![proto::Tensor { external_data, data_location: 1, raw_data: Default::default(), ..weight.clone() }],
            );
        }
    }
    (!changes.weights.is_empty()).then(|| editor.apply(&changes)).transpose()
}
