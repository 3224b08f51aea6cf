//! Tensors of the wire protocol as ONNX Runtime's values, and back.

use std::ptr;

use bytes::Bytes;
use ort::AsPointer;
use ort::memory::Allocator;
use ort::value::{DynTensor, DynValue, DynValueTypeMarker, TensorElementType, TensorRef, ValueType};
use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor};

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

pub fn unsupported(output: &str) -> ort::Error {
    ort::Error::new(format!("its output `{output}` cannot be written as tensors"))
}

/// An input of a run.
pub enum Given<'a> {
    Borrowed(TensorRef<'a, f32>),
    Copied(DynValue),
}

impl Given<'_> {
    pub fn ptr(&self) -> *const ort::sys::OrtValue {
        match self {
            Self::Borrowed(value) => value.ptr(),
            Self::Copied(value) => value.ptr(),
        }
    }
}

pub fn given<'a>(tensor: &'a Tensor, allocator: &Allocator) -> ort::Result<Given<'a>> {
    if let (Datatype::Fp32, Elements::Packed(bytes)) = (tensor.datatype, &tensor.data)
        && let Ok(floats @ [_, ..]) = bytemuck::try_cast_slice::<_, f32>(bytes)
    {
        return TensorRef::from_array_view((&tensor.shape[..], floats)).map(Given::Borrowed);
    }
    to_value(tensor, allocator).map(Given::Copied)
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

pub fn read_value(name: &str, value: &DynValue, tensors: &mut Vec<Tensor>) -> ort::Result<()> {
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
            let keys =
                |keys: Vec<i64>| (Datatype::Int64, Elements::Packed(bytemuck::cast_slice(&keys).to_vec().into()));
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
            data: Elements::Packed(table.into()),
        },
        Tensor { name: format!("{name}.keys"), datatype, shape: vec![width], data },
    ])
}

fn read_tensor(name: String, value: &DynValue) -> ort::Result<Tensor> {
    let ValueType::Tensor { ty, shape, .. } = value.dtype() else { return Err(unsupported(&name)) };
    let &(datatype, _) = ELEMENT_TYPES.iter().find(|(_, known)| known == ty).ok_or_else(|| unsupported(&name))?;
    let data = match datatype.width().map(|width| width * shape.num_elements()) {
        None => Elements::Strings(value.try_extract_strings()?.1),
        Some(0) => Elements::Packed(Bytes::new()),
        Some(size) => {
            let tensor = value.view().downcast::<ort::value::DynTensorValueType>()?;
            // SAFETY: the outputs of a run are in main memory, and hold `size` bytes.
            Elements::Packed(Bytes::copy_from_slice(unsafe {
                std::slice::from_raw_parts(tensor.data_ptr().cast(), size)
            }))
        }
    };
    Ok(Tensor { name, datatype, shape: shape.iter().map(|&size| size as usize).collect(), data })
}
