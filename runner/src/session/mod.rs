//! A model in ONNX Runtime, shared by all the slots of a runner.

mod held;
mod values;

use std::borrow::Cow;
use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use ort::AsPointer;
use ort::memory::Allocator;
use ort::session::builder::SessionBuilder;
use ort::value::{DynValue, TensorElementType, TensorRef};
use ortyard_shared::Failure;
use ortyard_shared::capability::tensor::{Datatype, Tensor};
use ortyard_shared::frames::{LoadOrder, Runtime};
use ortyard_shared::manifest::GRAPH_FILE;

pub use held::Held;
use values::{Given, given, read_value, unsupported};

use crate::device::{self, Tuning};
use crate::interrupt::Interrupt;
use crate::onnx::mapped::without_large_weights;

/// A tensor as floats, whichever of `FP32`, `FP16` and `UINT8` the graph has for it.
pub struct Floats<'a> {
    pub name: &'a str,
    pub datatype: Datatype,
    pub shape: Vec<usize>,
    pub values: Cow<'a, [f32]>,
}

impl Floats<'_> {
    fn given(&self) -> ort::Result<Given<'_>> {
        let (shape, values) = (self.shape.as_slice(), &self.values[..]);
        Ok(match self.datatype {
            Datatype::Fp16 => {
                Given::Copied(ort::value::Tensor::from_array((shape, Vec::<f16>::from_f32_slice(values)))?.into_dyn())
            }
            Datatype::Uint8 => {
                let bytes = Vec::from_iter(values.iter().map(|value| value.round() as u8));
                Given::Copied(ort::value::Tensor::from_array((shape, bytes))?.into_dyn())
            }
            _ => Given::Borrowed(TensorRef::from_array_view((shape, values))?),
        })
    }
}

pub struct Session {
    session: ort::session::Session,
    /// Makes runs on a card take turns: only the CPU provider is known to bear concurrent ones.
    card: Option<Arc<Mutex<()>>>,
    tuning: Tuning,
    pub runs_on_cpu: bool,
}

impl Session {
    pub fn load(order: &LoadOrder, allow_tf32: bool, has_few_shapes: bool) -> Result<Self, Failure> {
        // Each slot works on its own run, and on the CPU all share the cores that have no slot.
        let on_cpu = order.runtime.cuda.is_none();
        let spare_cores = if on_cpu { order.cores.saturating_sub(order.slots) } else { 0 };
        // A card's batches are of many more sizes.
        let plans_memory = has_few_shapes && on_cpu;
        let tuning = Tuning { threads: spare_cores + 1, allow_tf32, plans_memory, arena_bytes: order.arena_bytes };
        Self::of_file(order, tuning, GRAPH_FILE)
    }

    /// A further graph of the same model.
    pub fn load_beside(&self, order: &LoadOrder, file: &str) -> Result<Self, Failure> {
        Ok(Self { card: self.card.clone(), ..Self::of_file(order, self.tuning, file)? })
    }

    fn of_file(order: &LoadOrder, tuning: Tuning, file: &str) -> Result<Self, Failure> {
        let path = order.folder.join(file);
        // A card needs its own copy of the weights.
        let mapped = || {
            let graph = order.runtime.cuda.is_none().then(|| without_large_weights(&path).ok())???;
            let folder = path.parent()?.to_str()?;
            Self::new(&order.runtime, tuning, |builder| {
                builder
                    .with_config_entry("session.model_external_initializers_file_folder_path", folder)?
                    .commit_from_memory(&graph)
            })
            .inspect_err(|failure| tracing::debug!(%failure, "the weights cannot be mapped, and are read"))
            .ok()
        };
        // What is wrong with a graph is told of the graph as it is.
        mapped().map_or_else(|| Self::new(&order.runtime, tuning, |mut builder| builder.commit_from_file(&path)), Ok)
    }

    pub fn of_bytes(runtime: &Runtime, graph: &[u8]) -> Result<Self, Failure> {
        let tuning = Tuning { threads: 1, allow_tf32: false, plans_memory: false, arena_bytes: None };
        Self::new(runtime, tuning, |mut builder| builder.commit_from_memory(graph))
    }

    fn new(
        runtime: &Runtime,
        tuning: Tuning,
        load: impl FnOnce(SessionBuilder) -> ort::Result<ort::session::Session>,
    ) -> Result<Self, Failure> {
        let on_card = runtime.cuda.is_some();
        let session = load(device::builder(runtime, &tuning)?).map_err(|error| device::blame_load(&error, on_card))?;
        if !on_card {
            crate::memory::note(&session);
        }
        Ok(Self { runs_on_cpu: device::runs_on_cpu(&session)?, session, tuning, card: on_card.then(Arc::default) })
    }

    /// Returns the named outputs in order. A sequence becomes several tensors.
    pub fn run(&self, inputs: &[Tensor], outputs: &[&str]) -> Result<Vec<Tensor>, Failure> {
        let run = || {
            let (allocator, mut tensors) = (Allocator::default(), Vec::with_capacity(outputs.len()));
            let values: Vec<_> = inputs.iter().map(|tensor| given(tensor, &allocator)).collect::<Result<_, _>>()?;
            let named = inputs.iter().zip(&values).map(|(tensor, value)| (&*tensor.name, value.ptr()));
            for (name, value) in outputs.iter().zip(self.call(named, outputs, &allocator)?) {
                read_value(name, &value, &mut tensors)?;
            }
            Ok(tensors)
        };
        run().map_err(|error| self.blame(&error))
    }

    /// Copies no `FP32` tensor, going in or coming out.
    pub fn run_floats<T>(
        &self,
        inputs: &[Floats<'_>],
        output: &str,
        read: impl FnOnce(Floats<'_>) -> T,
    ) -> Result<T, Failure> {
        let run = || {
            let values: Vec<_> = inputs.iter().map(Floats::given).collect::<Result<_, _>>()?;
            let named = inputs.iter().zip(&values).map(|(floats, value)| (floats.name, value.ptr()));
            let value = self.call(named, &[output], &Allocator::default())?.remove(0);
            let (datatype, values) = match value.dtype().tensor_type() {
                Some(TensorElementType::Float16) => {
                    (Datatype::Fp16, value.try_extract_tensor::<f16>()?.1.to_f32_vec().into())
                }
                Some(TensorElementType::Uint8) => {
                    (Datatype::Uint8, value.try_extract_tensor::<u8>()?.1.iter().copied().map(f32::from).collect())
                }
                _ => (Datatype::Fp32, value.try_extract_tensor::<f32>()?.1.into()),
            };
            Ok(read(Floats {
                name: output,
                datatype,
                shape: value.shape().iter().map(|&size| size as usize).collect(),
                values,
            }))
        };
        run().map_err(|error| self.blame(&error))
    }

    fn blame(&self, error: &ort::Error) -> Failure {
        device::blame(error.code(), error.message(), self.card.is_some())
    }

    /// The values behind `inputs` have to outlive the call.
    fn call<'a>(
        &self,
        inputs: impl Iterator<Item = (&'a str, *const ort::sys::OrtValue)>,
        outputs: &[&'a str],
        allocator: &Allocator,
    ) -> ort::Result<Vec<DynValue>> {
        let (inputs, value_pointers): (Vec<&str>, Vec<_>) = inputs.unzip();
        let (names, _turn) = (inputs.iter().chain(outputs).copied(), self.card.as_deref().map(Mutex::lock));
        let names: Vec<CString> = names.map(CString::new).collect::<Result<_, _>>()?;
        let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();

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
            results.into_iter().map(|raw| Some(DynValue::from_ptr(NonNull::new(raw)?, Some(allocator)))).collect()
        };
        outputs.iter().zip(results).map(|(name, value)| value.ok_or_else(|| unsupported(name))).collect()
    }
}
