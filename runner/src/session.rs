//! A model in ONNX Runtime, shared by all the slots of a runner.

use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use ort::AsPointer;
use ort::memory::Allocator;
use ort::value::{DynTensor, DynValue, DynValueTypeMarker, TensorElementType, ValueType};
use ortyard_shared::Failure;
use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor};
use ortyard_shared::frames::{LoadOrder, Runtime};
use ortyard_shared::manifest::GRAPH_FILE;

use crate::device::{self, Tuning};
use crate::interrupt::Interrupt;

const ELEMENT_TYPES: [(Datatype, TensorElementType); 14] = [
    (Datatype::Bool, TensorElementType::Bool),
    (Datatype::Uint8, TensorElementType::Uint8),
    (Datatype::Uint16, TensorElementType::Uint16),
    (Datatype::Uint32, TensorElementType::Uint32),
    (Datatype::Uint64, TensorElementType::Uint64),
    (Datatype::Int8, TensorElementType::Int8),
    (Datatype::Int16, TensorElementType::Int16),
    (Datatype::Int32, TensorElementType::Int32),
    (Datatype::Int64, TensorElementType::Int64),
    (Datatype::Fp16, TensorElementType::Float16),
    (Datatype::Bf16, TensorElementType::Bfloat16),
    (Datatype::Fp32, TensorElementType::Float32),
    (Datatype::Fp64, TensorElementType::Float64),
    (Datatype::Bytes, TensorElementType::String),
];

pub struct Session {
    session: ort::session::Session,
    /// Makes runs on a card take turns: only the CPU provider is known to bear concurrent ones.
    card: Option<Mutex<()>>,
    pub runs_on_cpu: bool,
}

impl Session {
    pub fn load(order: &LoadOrder, allow_tf32: bool) -> Result<Self, Failure> {
        // Each slot works on its own run, and on the CPU all share the cores that have no slot.
        let spare_cores = if order.runtime.cuda.is_some() { 0 } else { order.cores.saturating_sub(order.slots) };
        let tuning = Tuning { threads: spare_cores + 1, allow_tf32, arena_bytes: order.arena_bytes };
        Self::new(
            &order.runtime,
            device::builder(&order.runtime, &tuning)?.commit_from_file(order.folder.join(GRAPH_FILE)),
        )
    }

    pub fn of_bytes(runtime: &Runtime, graph: &[u8]) -> Result<Self, Failure> {
        let tuning = Tuning { threads: 1, allow_tf32: false, arena_bytes: None };
        Self::new(runtime, device::builder(runtime, &tuning)?.commit_from_memory(graph))
    }

    fn new(runtime: &Runtime, loaded: ort::Result<ort::session::Session>) -> Result<Self, Failure> {
        let on_card = runtime.cuda.is_some();
        let session = loaded.map_err(|error| device::blame_load(&error, on_card))?;
        Ok(Self { runs_on_cpu: device::runs_on_cpu(&session)?, session, card: on_card.then(Mutex::default) })
    }

    /// Returns the named outputs in order. A sequence becomes several tensors.
    pub fn run(&self, inputs: &[Tensor], outputs: &[&str]) -> Result<Vec<Tensor>, Failure> {
        let _turn = self.card.as_ref().map(Mutex::lock);
        self.try_run(inputs, outputs).map_err(|error| device::blame(error.code(), error.message(), self.card.is_some()))
    }

    fn try_run(&self, inputs: &[Tensor], outputs: &[&str]) -> ort::Result<Vec<Tensor>> {
        let allocator = Allocator::default();
        let values: Vec<DynValue> =
            inputs.iter().map(|tensor| to_value(tensor, &allocator)).collect::<Result<_, _>>()?;
        let names = inputs.iter().map(|tensor| tensor.name.as_str()).chain(outputs.iter().copied());
        let names: Vec<CString> = names.map(CString::new).collect::<Result<_, _>>()?;
        let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let value_pointers: Vec<_> = values.iter().map(AsPointer::ptr).collect();
        let mut results = vec![ptr::null_mut(); outputs.len()];
        // SAFETY: the lists have the stated lengths and outlive the call. `ort` asks for `&mut` to
        // run, but ONNX Runtime allows concurrent runs of a session on its CPU provider.
        let results: Vec<Option<DynValue>> = unsafe {
            ort::Error::result_from_status((ort::api().Run)(
                self.session.ptr().cast_mut(),
                Interrupt::run_options(),
                name_pointers.as_ptr(),
                value_pointers.as_ptr(),
                inputs.len(),
                name_pointers[inputs.len()..].as_ptr(),
                outputs.len(),
                results.as_mut_ptr(),
            ))?;
            results.into_iter().map(|raw| Some(DynValue::from_ptr(NonNull::new(raw)?, Some(&allocator)))).collect()
        };
        let mut tensors = Vec::with_capacity(outputs.len());
        for (name, value) in outputs.iter().zip(results) {
            read_value(name, &value.ok_or_else(|| unsupported(name))?, &mut tensors)?;
        }
        Ok(tensors)
    }
}

fn unsupported(output: &str) -> ort::Error {
    ort::Error::new(format!("its output `{output}` cannot be written as tensors"))
}

fn to_value(tensor: &Tensor, allocator: &Allocator) -> ort::Result<DynValue> {
    let shape = tensor.shape.as_slice();
    match &tensor.data {
        Elements::Strings(strings) => {
            Ok(ort::value::Tensor::from_string_array((shape, strings.as_slice()))?.into_dyn())
        }
        Elements::Packed(bytes) => {
            assert_eq!(Some(bytes.len()), tensor.datatype.width().map(|width| width * shape.iter().product::<usize>()));
            let known = ELEMENT_TYPES.iter().find(|(datatype, _)| *datatype == tensor.datatype);
            let mut value = DynTensor::new(allocator, known.expect("every datatype is listed").1, shape)?;
            if !bytes.is_empty() {
                // SAFETY: the value is new, in main memory, and of the size asserted above.
                unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), value.data_ptr_mut().cast(), bytes.len()) };
            }
            Ok(value.into_dyn())
        }
    }
}

fn read_value(name: &str, value: &DynValue, tensors: &mut Vec<Tensor>) -> ort::Result<()> {
    let ValueType::Sequence(element) = value.dtype() else {
        tensors.push(read_tensor(name.to_owned(), value)?);
        return Ok(());
    };
    let elements = value.try_extract_sequence::<DynValueTypeMarker>()?;
    match **element {
        ValueType::Map { key: TensorElementType::String, .. } => {
            let keys = |keys| (Datatype::Bytes, Elements::Strings(keys));
            tensors.extend(read_maps::<String>(name, &elements, keys)?);
        }
        ValueType::Map { .. } => {
            let keys = |keys: Vec<i64>| (Datatype::Int64, Elements::Packed(bytemuck::cast_slice(&keys).to_vec()));
            tensors.extend(read_maps(name, &elements, keys)?);
        }
        _ => {
            for (index, element) in elements.iter().enumerate() {
                tensors.push(read_tensor(format!("{name}.{index}"), element)?);
            }
        }
    }
    Ok(())
}

/// A map per row with the same keys, as classifiers give, becomes a table and a list of its columns.
fn read_maps<K: ort::value::IntoTensorElementType + Clone + std::hash::Hash + Eq>(
    name: &str,
    maps: &[DynValue],
    pack_keys: impl Fn(Vec<K>) -> (Datatype, Elements),
) -> ort::Result<[Tensor; 2]> {
    let (mut columns, mut table) = (None, Vec::new());
    for map in maps {
        let (keys, row): (Vec<K>, Vec<f32>) = map.try_extract_key_values::<K, f32>()?.into_iter().unzip();
        if *columns.get_or_insert_with(|| keys.clone()) != keys {
            return Err(unsupported(name));
        }
        table.extend_from_slice(bytemuck::cast_slice(&row));
    }
    let columns = columns.unwrap_or_default();
    let width = columns.len();
    let (datatype, data) = pack_keys(columns);
    Ok([
        Tensor {
            name: name.to_owned(),
            datatype: Datatype::Fp32,
            shape: vec![maps.len(), width],
            data: Elements::Packed(table),
        },
        Tensor { name: format!("{name}.keys"), datatype, shape: vec![width], data },
    ])
}

fn read_tensor(name: String, value: &DynValue) -> ort::Result<Tensor> {
    let ValueType::Tensor { ty, shape, .. } = value.dtype() else { return Err(unsupported(&name)) };
    let &(datatype, _) = ELEMENT_TYPES.iter().find(|(_, known)| known == ty).ok_or_else(|| unsupported(&name))?;
    let data = match datatype.width().map(|width| width * shape.num_elements()) {
        None => Elements::Strings(value.try_extract_strings()?.1),
        Some(0) => Elements::Packed(Vec::new()),
        Some(size) => {
            let tensor = value.view().downcast::<ort::value::DynTensorValueType>()?;
            // SAFETY: the outputs of a run are in main memory, and hold `size` bytes.
            Elements::Packed(unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), size) }.to_vec())
        }
    };
    Ok(Tensor { name, datatype, shape: shape.iter().map(|&size| size as usize).collect(), data })
}
