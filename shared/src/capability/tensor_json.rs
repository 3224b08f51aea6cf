//! Tensors as KServe v2 JSON. JSON has no NaN or infinity, so those are the strings `"NaN"`,
//! `"Infinity"` and `"-Infinity"`.

use std::fmt;

use half::{bf16, f16};
use serde::de::{DeserializeSeed, Error, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::Input;
use super::tensor::{Datatype, Elements, Header, SAFETENSORS, Signature, Tensor};
use crate::Failure;
use crate::failure::quoted;

/// Beyond this a float no longer names one whole number.
const LARGEST_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    inputs: Vec<JsonTensor<'a>>,
    #[serde(default, deserialize_with = "or_default")]
    outputs: Vec<WantedOutput>,
}

#[derive(Deserialize)]
struct JsonTensor<'a> {
    name: String,
    datatype: Datatype,
    shape: Vec<usize>,
    /// Read once the datatype is known, which may come after it.
    #[serde(borrow)]
    data: &'a RawValue,
}

#[derive(Deserialize)]
struct WantedOutput {
    name: String,
}

/// Generated clients write `null` for what they leave out.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(field: D) -> Result<T, D::Error> {
    Option::deserialize(field).map(Option::unwrap_or_default)
}

/// Returns the inputs, and the names of the outputs asked for.
pub(super) fn decode(input: Input<'_>, signature: &Signature) -> Result<(Vec<Tensor>, Vec<String>), Failure> {
    let request: Request =
        input.parse_json(r#"{"inputs": [{"name", "shape", "datatype", "data"}]}"#).map_err(|failure| {
            Failure::invalid(format!("{} (for safetensors, set Content-Type to {SAFETENSORS})", failure.message))
        })?;
    let headers: Vec<Header> = request
        .inputs
        .iter()
        .map(|json| Header { name: &json.name, datatype: json.datatype, shape: &json.shape })
        .collect();
    signature.check(&headers)?;
    let mut tensors = Vec::with_capacity(headers.len());
    for (header, json) in headers.iter().zip(&request.inputs) {
        let data = read_elements(header, json.data)
            .map_err(|problem| Failure::invalid(format!("the input `{}`: {problem}", header.name)))?;
        tensors.push(Tensor { name: json.name.clone(), datatype: json.datatype, shape: json.shape.clone(), data });
    }
    Ok((tensors, request.outputs.into_iter().map(|output| output.name).collect()))
}

/// Reads what a runner has written.
pub fn outputs_in_json(json: &[u8]) -> Result<Vec<Tensor>, Failure> {
    #[derive(Deserialize)]
    struct Output<'a> {
        #[serde(borrow)]
        outputs: Vec<JsonTensor<'a>>,
    }
    let read = |JsonTensor { name, datatype, shape, data }| {
        let data = read_elements(&Header { name: &name, datatype, shape: &shape }, data)
            .map_err(|problem| Failure::unavailable("read an output", problem))?;
        Ok(Tensor { name, datatype, shape, data })
    };
    Input::json(json).parse_json::<Output>("outputs")?.outputs.into_iter().map(read).collect()
}

pub(super) fn read_elements(header: &Header<'_>, json: &RawValue) -> Result<Elements, String> {
    let wanted = header.element_count();
    // The shape is the caller's word; the length of the text is a fact.
    let capacity = wanted.min(json.get().len() / 2 + 1) * header.datatype.width().unwrap_or(0);
    let mut sink = Sink { header, count: 0, packed: Vec::with_capacity(capacity), strings: Vec::new(), problem: None };
    let read = Nested { sink: &mut sink, depth: 0 }.deserialize(&mut serde_json::Deserializer::from_str(json.get()));
    if let Err(error) = read {
        return Err(sink.problem.unwrap_or_else(|| format!("element {} of `data`: {error}", sink.count)));
    }
    if sink.count != wanted {
        return Err(format!("the shape {:?} holds {wanted} elements but `data` has {}", header.shape, sink.count));
    }
    Ok(if header.datatype == Datatype::Bytes {
        Elements::Strings(sink.strings)
    } else {
        Elements::Packed(sink.packed.into())
    })
}

struct Sink<'a> {
    header: &'a Header<'a>,
    count: usize,
    packed: Vec<u8>,
    strings: Vec<String>,
    /// Kept apart from serde's error, whose line and column would count from the start of `data`.
    problem: Option<String>,
}

impl Sink<'_> {
    fn pack<const N: usize>(&mut self, bytes: [u8; N]) -> Option<()> {
        self.packed.extend_from_slice(&bytes);
        Some(())
    }

    fn integer(&mut self, value: i128) -> Option<()> {
        match self.header.datatype {
            Datatype::Bool => self.pack([u8::try_from(value).ok().filter(|&value| value <= 1)?]),
            Datatype::Uint8 => self.pack(u8::try_from(value).ok()?.to_le_bytes()),
            Datatype::Uint16 => self.pack(u16::try_from(value).ok()?.to_le_bytes()),
            Datatype::Uint32 => self.pack(u32::try_from(value).ok()?.to_le_bytes()),
            Datatype::Uint64 => self.pack(u64::try_from(value).ok()?.to_le_bytes()),
            Datatype::Int8 => self.pack(i8::try_from(value).ok()?.to_le_bytes()),
            Datatype::Int16 => self.pack(i16::try_from(value).ok()?.to_le_bytes()),
            Datatype::Int32 => self.pack(i32::try_from(value).ok()?.to_le_bytes()),
            Datatype::Int64 => self.pack(i64::try_from(value).ok()?.to_le_bytes()),
            Datatype::Fp16 | Datatype::Bf16 | Datatype::Fp32 | Datatype::Fp64 => self.float(value as f64),
            Datatype::Bytes => None,
        }
    }

    fn float(&mut self, value: f64) -> Option<()> {
        let in_range = |finite: bool| finite == value.is_finite();
        match self.header.datatype {
            Datatype::Fp16 => {
                self.pack(Some(f16::from_f64(value)).filter(|narrow| in_range(narrow.is_finite()))?.to_le_bytes())
            }
            Datatype::Bf16 => {
                self.pack(Some(bf16::from_f64(value)).filter(|narrow| in_range(narrow.is_finite()))?.to_le_bytes())
            }
            Datatype::Fp32 => {
                self.pack(Some(value as f32).filter(|narrow| in_range(narrow.is_finite()))?.to_le_bytes())
            }
            Datatype::Fp64 => self.pack(value.to_le_bytes()),
            _ if value.fract() == 0.0 && value.abs() < LARGEST_EXACT_FLOAT => self.integer(value as i128),
            _ => None,
        }
    }

    fn string(&mut self, value: &str) -> Option<()> {
        match (self.header.datatype, value) {
            // ONNX Runtime takes C strings.
            (Datatype::Bytes, _) => (!value.contains('\0')).then(|| self.strings.push(value.to_owned())),
            (_, "NaN") => self.float(f64::NAN),
            (_, "Infinity") => self.float(f64::INFINITY),
            (_, "-Infinity") => self.float(f64::NEG_INFINITY),
            _ => None,
        }
    }

    fn counted<E: Error>(&mut self, stored: Option<()>, value: impl FnOnce() -> String) -> Result<(), E> {
        if stored.is_none() {
            return self.fail(format!(
                "element {} is {}, which {} cannot hold",
                self.count,
                value(),
                self.header.datatype
            ));
        }
        self.count += 1;
        Ok(())
    }

    fn fail<E: Error>(&mut self, problem: String) -> Result<(), E> {
        Err(E::custom(self.problem.insert(problem)))
    }
}

/// Reads `data` whether it is flat or nested like the shape.
struct Nested<'s, 'a> {
    sink: &'s mut Sink<'a>,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Nested<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Nested<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a value of the datatype {}", self.sink.header.datatype)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (shape, before) = (self.sink.header.shape, self.sink.count);
        while list.next_element_seed(Nested { sink: self.sink, depth: self.depth + 1 })?.is_some() {}
        // Rows of another length would be reshaped in silence.
        let inner = shape.get(self.depth..).filter(|inner| !inner.is_empty());
        if self.depth > 0 && inner.map(|inner| inner.iter().product()) != Some(self.sink.count - before) {
            return self.sink.fail(format!("`data` is nested, but not like the shape {shape:?}"));
        }
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        let stored = (self.sink.header.datatype == Datatype::Bool).then(|| self.sink.packed.push(value.into()));
        self.sink.counted(stored, || value.to_string())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        let stored = self.sink.integer(value.into());
        self.sink.counted(stored, || value.to_string())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        let stored = self.sink.integer(value.into());
        self.sink.counted(stored, || value.to_string())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        let stored = self.sink.float(value);
        self.sink.counted(stored, || format!("{value:?}"))
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        let stored = self.sink.string(value);
        self.sink.counted(stored, || format!("the string {}", quoted(value)))
    }
}

/// `{"<key>": [tensors]}`, with flat `data`.
pub fn encode(key: &str, tensors: &[Tensor]) -> Vec<u8> {
    let mut json = Vec::with_capacity(512);
    serde_json::Serializer::new(&mut json).collect_map([(key, tensors)]).expect("tensors are plain data");
    json
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(4))?;
        map.serialize_entry("name", &self.name)?;
        map.serialize_entry("shape", &self.shape)?;
        map.serialize_entry("datatype", &self.datatype)?;
        match &self.data {
            Elements::Strings(strings) => map.serialize_entry("data", strings)?,
            Elements::Packed(bytes) => map.serialize_entry("data", &Packed(self.datatype, bytes))?,
        }
        map.end()
    }
}

struct Packed<'a>(Datatype, &'a [u8]);

impl Packed<'_> {
    fn list<S: Serializer, T: Serialize, const N: usize>(
        &self,
        serializer: S,
        read: impl Fn([u8; N]) -> T,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.1.as_chunks().0.iter().copied().map(read))
    }
}

impl Serialize for Packed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Datatype::Bool => self.list(serializer, |[byte]| byte != 0),
            Datatype::Uint8 | Datatype::Bytes => self.list(serializer, u8::from_le_bytes),
            Datatype::Uint16 => self.list(serializer, u16::from_le_bytes),
            Datatype::Uint32 => self.list(serializer, u32::from_le_bytes),
            Datatype::Uint64 => self.list(serializer, u64::from_le_bytes),
            Datatype::Int8 => self.list(serializer, i8::from_le_bytes),
            Datatype::Int16 => self.list(serializer, i16::from_le_bytes),
            Datatype::Int32 => self.list(serializer, i32::from_le_bytes),
            Datatype::Int64 => self.list(serializer, i64::from_le_bytes),
            Datatype::Fp16 => self.list(serializer, |bytes| Float(f16::from_le_bytes(bytes).to_f32())),
            Datatype::Bf16 => self.list(serializer, |bytes| Float(bf16::from_le_bytes(bytes).to_f32())),
            Datatype::Fp32 => self.list(serializer, |bytes| Float(f32::from_le_bytes(bytes))),
            Datatype::Fp64 => self.list(serializer, |bytes| Float(f64::from_le_bytes(bytes))),
        }
    }
}

struct Float<T>(T);

impl<T: Serialize + Copy + Into<f64>> Serialize for Float<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.into() {
            f64::INFINITY => serializer.serialize_str("Infinity"),
            f64::NEG_INFINITY => serializer.serialize_str("-Infinity"),
            value if value.is_nan() => serializer.serialize_str("NaN"),
            _ => self.0.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tensor::TensorSpec;
    use super::*;

    fn parse(datatype: Datatype, body: &[u8]) -> Result<Tensor, Failure> {
        let inputs = vec![TensorSpec { name: "x".into(), datatype, shape: None, optional: false }];
        Ok(Signature { inputs, outputs: Vec::new() }.parse(Input::json(body))?.inputs.remove(0))
    }

    fn problem(datatype: Datatype, shape: &str, data: &str) -> String {
        let body =
            format!(r#"{{"inputs": [{{"data": {data}, "name": "x", "datatype": "{datatype}", "shape": {shape}}}]}}"#);
        parse(datatype, body.as_bytes()).map_or_else(|failure| failure.message, |_| "none".into())
    }

    #[test]
    fn values_are_never_rounded_wrapped_or_reshaped() {
        use Datatype::*;
        for (datatype, shape, data, expected) in [
            (Fp32, "[2,3]", "[[1,2,3],[4,5,6]]", "none"),
            (Fp32, "[]", "7", "none"),
            (Int32, "[1]", "[3.0]", "none"),
            (Fp32, "[3,2]", "[[1,2,3],[4,5,6]]", "not like the shape [3, 2]"),
            (Fp32, "[2]", "[[1],[2]]", "not like the shape"),
            (Fp32, "[4]", "[1,2,3]", "holds 4 elements but `data` has 3"),
            (Fp32, "[4000000000]", "[1]", "but `data` has 1"),
            (Fp32, "[0,4000000000,4000000000]", "[]", "more than"),
            (Fp32, "[1]", "[1e39]", "element 0 is 1e39"),
            (Fp32, "[2]", "[1,null]", "element 1"),
            (Fp16, "[1]", "[70000]", "FP16 cannot hold"),
            (Uint8, "[2]", "[1,256]", "element 1 is 256"),
            (Int32, "[1]", "[1.5]", "INT32 cannot hold"),
            (Int32, "[1]", r#"["NaN"]"#, "INT32 cannot hold"),
            (Int64, "[1]", "[9223372036854775808]", "INT64 cannot hold"),
            (Int64, "[1]", "[-9223372036854775809]", "INT64 cannot hold"),
            (Bool, "[1]", "[2]", "BOOL cannot hold"),
            (Bytes, "[1]", r#"["a\u0000b"]"#, "BYTES cannot hold"),
            (Fp32, "[1]", &format!("{}1{}", "[".repeat(9000), "]".repeat(9000)), "recursion limit"),
        ] {
            let found = problem(datatype, shape, data);
            assert!(found.contains(expected), "{datatype} {shape}: {found}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn any_bits_survive_json(
            datatype in "UINT8|UINT16|UINT32|UINT64|INT8|INT16|INT32|INT64|FP16|BF16|FP32|FP64",
            words in any::<Vec<[u8; 8]>>(),
        ) {
            let datatype: Datatype = serde_json::from_value(datatype.into())?;
            let shape = vec![words.len(), 8 / datatype.width().unwrap()];
            let sent = Tensor { name: "x".into(), datatype, shape, data: Elements::Packed(words.concat().into()) };
            let json = encode("inputs", std::slice::from_ref(&sent));
            let read = parse(datatype, &json)?;
            // NaNs lose their payload bits, and nothing else may change.
            prop_assert!(read == sent || json.windows(3).any(|text| text == b"NaN"));
            prop_assert_eq!(encode("inputs", &[read]), json);
        }
    }
}
