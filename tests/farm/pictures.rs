//! What `image` and `classify` make of pictures.

use std::io::Cursor;

use exr::prelude::{self as openexr, ReadChannels, ReadLayers, WritableImage, f16};
use image::codecs::png::{PngDecoder, PngEncoder};
use image::{ImageDecoder, ImageEncoder};
use ortyard_shared::capability::tensor::Datatype::Fp32;

use crate::harness::graphs::{model, node, value, weights, with_number, with_numbers};
use crate::harness::pictures::{self, Rgb16, noise, open, picture};
use crate::harness::*;

type Exr = openexr::FlatImage;

fn read_exr(path: std::path::PathBuf) -> Exr {
    let reader = openexr::read().no_deep_data().largest_resolution_level().all_channels().all_layers().all_attributes();
    reader.pedantic().from_file(path).unwrap()
}

/// A render with overscan, a second layer, ids, and a second part.
fn render() -> Exr {
    let values = |seed: u32| {
        (0..300 * 40)
            .map(move |at| [-0.1, 4.0].get(at as usize).copied().unwrap_or(noise(at ^ seed << 20) as f32 / 1e6))
    };
    let half = |name, seed| {
        openexr::AnyChannel::new(name, openexr::FlatSamples::F16(values(seed).map(f16::from_f32).collect()))
    };
    let float = |name, seed| openexr::AnyChannel::new(name, openexr::FlatSamples::F32(values(seed).collect()));
    let ids =
        openexr::AnyChannel::new("id", openexr::FlatSamples::U32((0..300 * 40).map(|at| u32::MAX - at).collect()));
    let main = vec![
        half("R", 1),
        half("G", 2),
        half("B", 3),
        half("A", 4),
        float("Z", 5),
        ids,
        float("albedo.R", 6),
        float("albedo.G", 7),
        float("albedo.B", 8),
    ];
    let part = |name, compression, channels: Vec<_>| {
        let mut attributes = openexr::LayerAttributes::named(name).with_position(openexr::Vec2(-10, -5));
        attributes.other.extend(["shot", "artist", "take"].map(|key| (key.into(), openexr::AttributeValue::I32(17))));
        let encoding = openexr::Encoding {
            compression,
            blocks: openexr::Blocks::ScanLines,
            line_order: openexr::LineOrder::Increasing,
        };
        openexr::Layer::new((300, 40), attributes, encoding, openexr::AnyChannels::sort(channels.into()))
    };
    let normals = vec![half("X", 9), half("Y", 10), half("Z", 11)];
    let parts =
        vec![part("beauty", openexr::Compression::ZIP16, main), part("normal", openexr::Compression::PIZ, normals)];
    Exr::from_layers(openexr::ImageAttributes::with_size((280, 30)), parts)
}

fn channel(file: &Exr, part: usize, name: &str) -> Vec<f32> {
    let found = file.layer_data[part].channel_data.list.iter().find(|channel| channel.name.eq(name));
    found.unwrap().sample_data.values_as_f32().collect()
}

fn write_png(farm: &Farm, name: &str, image: image::DynamicImage, set: impl FnOnce(&mut PngEncoder<&mut Vec<u8>>)) {
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    set(&mut encoder);
    image.write_with_encoder(encoder).unwrap();
    farm.write(name, file);
}

fn worst(one: &Rgb16, other: &Rgb16) -> u16 {
    assert_eq!(one.dimensions(), other.dimensions());
    one.iter().zip(other.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

#[tokio::test]
async fn an_identity_keeps_values_depth_alpha_profile_channels_and_attributes() {
    let farm = Farm::for_frames(&[]).await;
    assert_eq!(farm.add("same", &pictures::identity()).await["capability"], "image");
    let rgba = image::ImageBuffer::from_fn(300, 20, |x, y| {
        image::Rgba([0, 1, 2, 3].map(|c| noise((y * 300 + x) * 4 + c) as u16))
    });
    let (rgba, profile) = (image::DynamicImage::from(rgba), Vec::from_iter((0..=255).cycle().take(700)));
    write_png(&farm, "show/in.png", rgba.clone(), |encoder| encoder.set_icc_profile(profile.clone()).unwrap());
    farm.line("run same show/in.png -o show/out.tif").await.succeeded();
    farm.line("run same show/out.tif -o show/out.png").await.succeeded();
    let mut decoder = PngDecoder::new(Cursor::new(std::fs::read(farm.path("show/out.png")).unwrap())).unwrap();
    assert_eq!(decoder.icc_profile().unwrap(), Some(profile));
    assert!(image::DynamicImage::from_decoder(decoder).unwrap() == rgba);

    render().write().to_file(farm.path("show/in.exr")).unwrap();
    for (folder, layer) in [("main", ""), ("again", ""), ("albedo", "--layer albedo"), ("normal", "--layer Normal")] {
        farm.line(&format!("run same show/in.exr -o show/{folder}/ {layer}")).await.succeeded();
        assert!(
            read_exr(farm.path(&format!("show/{folder}/in.exr"))) == read_exr(farm.path("show/in.exr")),
            "{folder}"
        );
    }
    assert!(
        std::fs::read(farm.path("show/main/in.exr")).unwrap() == std::fs::read(farm.path("show/again/in.exr")).unwrap()
    );
    farm.line("run same show/in.exr -o show/none/ --layer sheen").await.fails_with(r#"["beauty", "albedo", "normal"]"#);
}

#[tokio::test]
async fn tiles_give_exactly_twice_the_size_and_the_picture_of_the_whole() {
    let farm = Farm::for_frames(&[]).await;
    let flags = "--range 0:1 --transfer srgb";
    let options = farm.add_image("tiled", &pictures::upscaler(), &format!("{flags} --tile 64")).await["options"].take();
    assert_eq!((&options["scale"], &options["overlap"]), (&json!(2), &json!(3)));
    farm.add_image("whole", &pictures::upscaler(), &format!("{flags} --tile 1024")).await;
    for (width, height) in [(543, 337), (1, 1), (65, 65)] {
        picture(width, height, 1).save(farm.path("show/in.png")).unwrap();
        for model in ["tiled", "whole"] {
            farm.line(&format!("run {model} show/in.png -o show/{model}.png --overwrite")).await.succeeded();
        }
        let (tiled, whole) = (open(farm.path("show/tiled.png")), open(farm.path("show/whole.png")));
        assert_eq!(tiled.dimensions(), (2 * width, 2 * height));
        assert!(worst(&tiled, &whole) <= 1 && whole.iter().all(|sample| (1..u16::MAX).contains(sample)));
    }

    render().write().to_file(farm.path("show/in.exr")).unwrap();
    farm.line("run tiled show/in.exr -o show/out.exr").await.succeeded();
    let large = read_exr(farm.path("show/out.exr"));
    assert_eq!(large.attributes.display_window.size, openexr::Vec2(560, 60));
    assert!(
        large.layer_data.iter().all(
            |part| (part.size, part.attributes.layer_position) == (openexr::Vec2(600, 80), openexr::Vec2(-20, -10))
        )
    );
    assert_eq!(channel(&large, 0, "Z")[600..604], [-0.1, -0.1, 4.0, 4.0]);
}

#[tokio::test]
async fn inpainting_changes_the_masked_pixels_and_no_bit_of_the_others() {
    let farm = Farm::for_frames(&[]).await;
    assert_eq!(farm.add("lama", &pictures::inpainter()).await["options"]["output_range"]["white"], 255.0);
    let near = |x: u32, y: u32| (20..28).contains(&x) && (30..38).contains(&y);
    type Mask<'a> = &'a dyn Fn(u32, u32) -> bool;
    let cases: [(u32, u32, Mask); 3] =
        [(100, 60, &near), (900, 530, &|x, y| near(x, y) || (x >= 892 && y >= 522)), (40, 40, &|_, _| false)];
    for (width, height, is_masked) in cases {
        let before = picture(width, height, 2);
        before.save(farm.path("show/in.png")).unwrap();
        image::GrayImage::from_fn(width, height, |x, y| {
            [if width > 100 { 255 } else { 1 } * u8::from(is_masked(x, y))].into()
        })
        .save(farm.path("show/mask.png"))
        .unwrap();
        farm.line("run lama show/in.png --mask show/mask.png -o show/out.png --overwrite").await.succeeded();
        for (x, y, after) in open(farm.path("show/out.png")).enumerate_pixels() {
            assert_eq!(
                after.0,
                before[(x, y)].0.map(|sample| if is_masked(x, y) { u16::MAX - sample } else { sample }),
                "{x},{y}"
            );
        }
    }
    picture(9, 9, 1).save(farm.path("show/mask.png")).unwrap();
    farm.line("run lama show/in.png --mask show/mask.png -o show/other.png")
        .await
        .fails_with("the mask is 9x9 and the picture 40x40");
}

#[tokio::test]
async fn a_model_gets_its_extra_inputs_and_its_curve_and_nan_fails_the_frame() {
    let farm = Farm::for_frames(&[]).await;
    render().write().to_file(farm.path("show/in.exr")).unwrap();
    let port = |name| value(name, Fp32, &[1, 3, -1, -1]);
    let guided = model(
        vec![port("x"), port("albedo"), port("N")],
        vec![],
        vec![node("Max", &["albedo", "N"], "y")],
        vec![port("y")],
    );
    farm.add_image("guided", &guided, "--range 0:1 --transfer linear").await;
    farm.line("run guided show/in.exr -o show/out.exr").await.fails_with("input `N`");
    farm.line("run guided show/in.exr -o show/out.exr --extra N=show/in.exr --extra-layer N=normal").await.succeeded();
    let (before, after) = (render(), read_exr(farm.path("show/out.exr")));
    let expected = channel(&before, 0, "albedo.G")
        .into_iter()
        .zip(channel(&before, 1, "Y"))
        .map(|(a, b)| f16::from_f32(a.max(b)).to_f32());
    assert!(channel(&after, 0, "G") == Vec::from_iter(expected));

    farm.add_image("invert", &pictures::inverse(), "--range 0:1 --transfer srgb").await;
    farm.line("run invert show/in.exr -o show/inverse.exr --layer albedo").await.succeeded();
    // -0.1 and 4 are -0.349 and 1.825 in sRGB.
    let inverse = channel(&read_exr(farm.path("show/inverse.exr")), 0, "albedo.R");
    assert_close(&[inverse[0].into(), inverse[1].into()], &[1.9862, -0.6467], 1e-4);

    farm.add_image(
        "root",
        &pictures::of_pictures(vec![], vec![node("Sqrt", &["x"], "y")]),
        "--range 0:1 --transfer none",
    )
    .await;
    farm.line("run root show/in.exr -o show/nan/").await.fails_with("NaN at pixel 0,0");
    assert_eq!(farm.files_in("show"), ["in.exr", "inverse.exr", "out.exr"]);
}

#[tokio::test]
async fn a_matte_is_made_of_the_whole_picture_and_upright() {
    let farm = Farm::for_frames(&[]).await;
    let mean = with_numbers(node("ReduceMean", &["x"], "y"), "axes", &[3]);
    let matte_graph =
        model(vec![value("x", Fp32, &[1, 32, 32, 3])], vec![], vec![mean], vec![value("y", Fp32, &[1, 32, 32, 1])]);
    let options =
        farm.add_image("matte", &matte_graph, "--range -1:1 --output-range -1:1 --transfer srgb").await["options"]
            .take();
    assert_eq!((&options["fit"], &options["layout"]), (&json!("resize"), &json!("nhwc")));
    let left_is_red = image::RgbImage::from_fn(200, 100, |x, _| [if x < 100 { 255 } else { 0 }, 0, 0].into());
    let quarter_turn = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".to_vec();
    write_png(&farm, "show/in.png", left_is_red.into(), |encoder| encoder.set_exif_metadata(quarter_turn).unwrap());
    farm.line("run matte show/in.png -o show/out.png").await.succeeded();
    let mut decoder = PngDecoder::new(Cursor::new(std::fs::read(farm.path("show/out.png")).unwrap())).unwrap();
    assert_eq!(decoder.orientation().unwrap(), image::metadata::Orientation::NoTransforms);
    let image::DynamicImage::ImageLuma8(matte) = image::DynamicImage::from_decoder(decoder).unwrap() else { panic!() };
    assert_eq!((matte.dimensions(), matte[(50, 20)].0, matte[(50, 180)].0), ((100, 200), [85], [0]));

    farm.add_image("depth", &matte_graph, "--range 0:3000 --transfer srgb").await;
    farm.line("run depth show/in.png -o show/depth.png").await.fails_with("write OpenEXR");
    farm.line("run depth show/in.png -o show/depth.exr").await.succeeded();
    assert_close(&[channel(&read_exr(farm.path("show/depth.exr")), 0, "Y")[0].into()], &[1000.0], 1e-3);
}

#[tokio::test]
async fn what_a_model_does_not_say_is_asked_for_and_a_bad_picture_is_named() {
    let farm = Farm::for_frames(&[]).await;
    assert_eq!(farm.add("up", &pictures::upscaler()).await["capability"], "tensor");
    let asked = farm.line("model add up.onnx --capability image --replace").await;
    asked.fails_with("--range");
    assert!(asked.stderr.contains("--transfer") && !asked.stderr.contains("--scale"));
    farm.line("model add up.onnx --range 0:1 --transfer srgb --scale 4").await.fails_with("this model's is 2");
    let mut stated = pictures::upscaler();
    let entry =
        |(key, value): (&str, &str)| ortyard_runner::onnx::proto::Entry { key: key.into(), value: value.into() };
    stated.metadata_props =
        [("Image.NominalPixelRange", "Normalized_1_1"), ("Image.ColorSpaceGamma", "SRGB")].map(entry).into();
    assert_eq!(farm.add("stated", &stated).await["options"]["range"]["black"], -1.0);

    let run = async |bytes: Vec<u8>| parse(&farm.raw("run.stated", &[], bytes).await);
    assert_fails(&run(b"GIF89a".into()).await, "invalid_input", "PNG, JPEG");
    for extension in ["png", "jpg", "tif", "webp"] {
        let path = farm.path(&format!("in.{extension}"));
        image::DynamicImage::from(picture(64, 64, 1)).into_rgb8().save(&path).unwrap();
        let whole = std::fs::read(path).unwrap();
        assert_fails(&run(whole[..whole.len() * 2 / 3].into()).await, "invalid_input", "cannot read the picture");
        assert_eq!(run(whole).await["state"], "succeeded");
    }
    let mut huge = std::fs::read(farm.path("in.png")).unwrap();
    huge[16..24].copy_from_slice(&[0, 0, 64, 0, 0, 0, 64, 0]);
    let sum = crc32fast::hash(&huge[12..29]);
    huge[29..33].copy_from_slice(&sum.to_be_bytes());
    assert_fails(&run(huge).await, "too_large", "16384x16384");
}

#[tokio::test]
async fn a_classifier_prepares_pictures_as_its_files_say_and_caches_only_bytes() {
    let farm = Farm::for_frames(&["--cache", "memory"]).await;
    let mean = with_number(with_numbers(node("ReduceMean", &["pixel_values"], "mean"), "axes", &[2, 3]), "keepdims", 0);
    let (input, output) = (value("pixel_values", Fp32, &[-1, 3, 16, 16]), value("logits", Fp32, &[-1, 3]));
    let colours = model(
        vec![input],
        vec![weights("one", &[], &[1.0])],
        vec![mean, node("Mul", &["mean", "one"], "logits")],
        vec![output],
    );
    farm.write("colours/model.onnx", graphs::encode(&colours));
    farm.write("colours/config.json", json!({"id2label": {"0": "red", "1": "green", "2": "blue"}}).to_string());
    let preparation = json!({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, "crop_pct": 0.5, "image_mean": [0, 0, 0.5], "image_std": [1, 0.5, 1]});
    farm.write("colours/preprocessor_config.json", preparation.to_string());
    assert_eq!(farm.line("--json model add colours").await.json()["capability"], "classify");
    // Only the green middle is left after the crop.
    let framed = image::RgbImage::from_fn(200, 100, |x, _| {
        if (60..140).contains(&x) { [0, 255, 0] } else { [255, 0, 0] }.into()
    });
    framed.save(farm.path("show/in.1.png")).unwrap();

    let row = farm.line("run colours show/in.1.png").await.json();
    let (labels, total) = (row["items"][0]["labels"].as_array().unwrap(), 2f64.exp() + 1.0 + (-0.5f64).exp());
    assert_eq!(Vec::from_iter(labels.iter().map(|label| &label["label"])), ["green", "red", "blue"]);
    assert_close(&[labels[0]["score"].as_f64().unwrap()], &[2f64.exp() / total], 1e-6);
    let bytes = std::fs::read(farm.path("show/in.1.png")).unwrap();
    assert_eq!(parse(&farm.raw("run.colours", &[("Content-Type", "image/png")], bytes).await)["cached"], true);
    for (colour, name) in [([255, 0, 0], "red"), ([0, 0, 255], "blue")] {
        image::RgbImage::from_pixel(9, 9, colour.into()).save(farm.path("show/in.2.png")).unwrap();
        let output = farm.output("colours", &json!({"path": farm.path("show/in.2.png"), "top": 1})).await;
        assert_eq!(
            Vec::from_iter(output["items"][0]["labels"].as_array().unwrap().iter().map(|label| &label["label"])),
            [name]
        );
    }
    let rows = process::json_lines(&farm.line("run colours show/in.%d.png").await.succeeded());
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["items"][0]["labels"][0]["label"])), ["green", "blue"]);
}
