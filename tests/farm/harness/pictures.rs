//! Pictures and image models, made on the spot and read back by other code than the product's.

use std::path::Path;

use image::{ImageBuffer, Rgb};
use ortyard_runner::onnx::proto::{Model, Node};
use ortyard_shared::capability::tensor::Datatype::{Fp32, Int64};

use super::graphs::{self, model, node, value, weights, with_number, with_numbers};
use super::*;

pub type Rgb16 = ImageBuffer<Rgb<u16>, Vec<u16>>;

/// The same for the same seed, and unlike its neighbours.
pub fn noise(seed: u32) -> u32 {
    let mixed = (seed ^ seed >> 15).wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 13).wrapping_mul(0x85eb_ca6b) >> 8
}

pub fn picture(width: u32, height: u32, seed: u32) -> Rgb16 {
    Rgb16::from_fn(width, height, |x, y| Rgb([0, 1, 2].map(|c| noise(((y * width + x) * 3 + c) ^ seed << 20) as u16)))
}

pub fn open(path: impl AsRef<Path>) -> Rgb16 {
    image::open(path).unwrap().into_rgb16()
}

pub fn of_pictures(constants: Vec<ortyard_runner::onnx::proto::Tensor>, nodes: Vec<Node>) -> Model {
    model(vec![value("x", Fp32, &[1, 3, -1, -1])], constants, nodes, vec![value("y", Fp32, &[1, 3, -1, -1])])
}

pub fn identity() -> Model {
    of_pictures(vec![], vec![node("Identity", &["x"], "y")])
}

pub fn inverse() -> Model {
    of_pictures(vec![weights("one", &[], &[1.0])], vec![node("Sub", &["one", "x"], "y")])
}

/// Two convolutions, and a shuffle to twice the size.
pub fn upscaler() -> Model {
    let random = |name, dims: [i64; 4]| {
        let count = dims.iter().product::<i64>() as u32;
        weights(
            name,
            &dims,
            &Vec::from_iter((0..count).map(|at| (noise(at) % 1000) as f32 / 550.0 / (count / dims[0] as u32) as f32)),
        )
    };
    let nodes = vec![
        with_numbers(node("Conv", &["x", "first"], "wide"), "pads", &[2; 4]),
        node("Relu", &["wide"], "active"),
        with_numbers(node("Conv", &["active", "second"], "deep"), "pads", &[1; 4]),
        with_number(node("DepthToSpace", &["deep"], "y"), "blocksize", 2),
    ];
    of_pictures(vec![random("first", [4, 3, 5, 5]), random("second", [12, 4, 3, 3])], nodes)
}

/// LaMa's signature. It inverts all that it is shown, in values up to 255.
pub fn inpainter() -> Model {
    let inputs = vec![value("image", Fp32, &[-1, 3, 512, 512]), value("mask", Fp32, &[-1, 1, 512, 512])];
    let nodes = vec![node("Sub", &["mask", "image"], "inverse"), node("Mul", &["inverse", "white"], "output")];
    model(inputs, vec![weights("white", &[], &[255.0])], nodes, vec![value("output", Fp32, &[-1, 3, 512, 512])])
}

/// The identity, but a picture that has white in it never ends, and any other takes `steps`.
pub fn sticky(steps: f32) -> Model {
    let nodes = vec![
        with_number(node("ReduceMax", &["x"], "most"), "keepdims", 0),
        node("Floor", &["most"], "white"),
        node("Mul", &["white", "endless"], "more"),
        node("Add", &["more", "least"], "count"),
        with_number(node("Cast", &["count"], "steps"), "to", graphs::element_type(Int64).into()),
        graphs::repeat(),
        node("ReduceMax", &["end"], "settled"),
        node("Ceil", &["settled"], "one"),
        node("Mul", &["x", "one"], "y"),
    ];
    let constants = vec![
        weights("start", &[4096], &[0.0; 4096]),
        weights("endless", &[], &[1e15]),
        weights("least", &[], &[steps]),
    ];
    of_pictures(constants, nodes)
}

impl Farm {
    /// With a worker that may open the farm's folder `show`.
    pub async fn for_frames(flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let show = folder.path().join("show");
        std::fs::create_dir(&show).unwrap();
        Self::in_folder(folder, &[&["--allow-path", show.to_str().unwrap()], flags].concat()).await
    }

    pub async fn add_image(&self, name: &str, model: &Model, flags: &str) -> Value {
        let file = format!("{name}.onnx");
        self.write(&file, graphs::encode(model));
        self.line(&format!("--json model add {file} --capability image {flags}")).await.json()
    }

    /// A command whose arguments have no spaces.
    pub async fn line(&self, line: &str) -> Ran {
        self.cli(&Vec::from_iter(line.split_whitespace())).await
    }

    /// Small ones, with no white in them, named `show/in.####.png`.
    pub fn write_frames(&self, frames: impl IntoIterator<Item = i32>) {
        frames
            .into_iter()
            .for_each(|number| frame(number).save(self.path(&format!("show/in.{number:04}.png"))).unwrap());
    }

    pub fn files_in(&self, folder: &str) -> Vec<String> {
        let mut names = Vec::from_iter(
            self.path(folder).read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()),
        );
        names.sort();
        names
    }
}

pub fn frame(number: i32) -> Rgb16 {
    let mut frame = picture(8, 6, number as u32);
    frame.iter_mut().for_each(|sample| *sample /= 2);
    frame
}
