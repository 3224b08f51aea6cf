//! One channel of a picture, in the type that its file gave it.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer, pixels};
use half::f16;
use half::slice::HalfFloatSliceExt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    U8,
    U16,
    F16,
    F32,
    /// Ids, in OpenEXR. They are only ever copied.
    U32,
}

impl Depth {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 | Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32)
    }
}

/// It may reach beyond a plane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rect {
    pub x: usize,
    pub y: usize,
    pub width: usize,
    pub height: usize,
}

impl Rect {
    pub fn of_size([width, height]: [usize; 2]) -> Self {
        Self { x: 0, y: 0, width, height }
    }

    pub fn size(self) -> [usize; 2] {
        [self.width, self.height]
    }

    pub fn scaled(self, by: usize) -> Self {
        Self { x: self.x * by, y: self.y * by, width: self.width * by, height: self.height * by }
    }
}

#[derive(Clone)]
pub struct Plane {
    pub width: usize,
    pub height: usize,
    pub depth: Depth,
    /// Words, so that samples of any depth are aligned.
    words: Vec<u32>,
}

impl Plane {
    pub fn blank([width, height]: [usize; 2], depth: Depth) -> Self {
        Self { width, height, depth, words: vec![0; (width * height * depth.bytes()).div_ceil(4)] }
    }

    pub fn of_floats(size: [usize; 2], depth: Depth, values: &[f32]) -> Self {
        let mut plane = Self::blank(size, depth);
        plane.write(0, values);
        plane
    }

    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height]
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.width * self.height * self.depth.bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.width * self.height * self.depth.bytes()]
    }

    /// The samples from number `first` on. Whole numbers become 0 to 1.
    pub fn read(&self, first: usize, values: &mut [f32]) {
        fn scaled<T: Copy + Into<f32>>(samples: &[T], most: f32, values: &mut [f32]) {
            values.iter_mut().zip(samples).for_each(|(value, sample)| *value = (*sample).into() / most);
        }
        let bytes = &self.bytes()[first * self.depth.bytes()..][..values.len() * self.depth.bytes()];
        match self.depth {
            Depth::U8 => scaled(bytes, 255.0, values),
            Depth::U16 => scaled::<u16>(bytemuck::cast_slice(bytes), 65535.0, values),
            Depth::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values),
            Depth::F32 | Depth::U32 => values.copy_from_slice(bytemuck::cast_slice(bytes)),
        }
    }

    /// Only whole numbers are clamped.
    pub fn write(&mut self, first: usize, values: &[f32]) {
        // Past this, a float's last bits are the nearest whole number. Unlike a cast, that vectorises.
        const WHOLE: f32 = (1 << 23) as f32;
        let rounded = |value: f32, most: f32| (value.clamp(0.0, 1.0) * most + WHOLE).to_bits();
        let depth = self.depth;
        let bytes = &mut self.bytes_mut()[first * depth.bytes()..][..values.len() * depth.bytes()];
        match depth {
            Depth::U8 => {
                bytes.iter_mut().zip(values).for_each(|(sample, value)| *sample = rounded(*value, 255.0) as u8)
            }
            Depth::U16 => {
                let samples = bytemuck::cast_slice_mut::<u8, u16>(bytes).iter_mut();
                samples.zip(values).for_each(|(sample, value)| *sample = rounded(*value, 65535.0) as u16);
            }
            Depth::F16 => bytemuck::cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
            Depth::F32 | Depth::U32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }

    pub fn floats(&self) -> Vec<f32> {
        self.window(Rect::of_size(self.size()))
    }

    pub fn window(&self, rect: Rect) -> Vec<f32> {
        let mut values = Vec::with_capacity(rect.width * rect.height);
        self.append_window(rect, &mut values);
        values
    }

    /// Beyond the plane, its last row and column repeat.
    pub fn append_window(&self, rect: Rect, values: &mut Vec<f32>) {
        let (mut row, inside) = (vec![0.0; rect.width], rect.width.min(self.width - rect.x));
        for y in rect.y..rect.y + rect.height {
            self.read(y.min(self.height - 1) * self.width + rect.x, &mut row[..inside]);
            let last = row[inside - 1];
            row[inside..].fill(last);
            values.extend_from_slice(&row);
        }
    }

    /// Copies in a plane of the same depth, with its corner at `at`. What falls outside is left out.
    pub fn paste(&mut self, other: &Self, at: [i64; 2]) {
        let shared = |axis: usize| {
            let (start, end) = (at[axis].max(0), (at[axis] + other.size()[axis] as i64).min(self.size()[axis] as i64));
            (start as usize, (start - at[axis]) as usize, (end - start).max(0) as usize)
        };
        let ((x, other_x, width), (y, other_y, height)) = (shared(0), shared(1));
        let (bytes, stride) = (self.depth.bytes(), self.width);
        for row in (0..height).filter(|_| width > 0) {
            let from = &other.bytes()[((other_y + row) * other.width + other_x) * bytes..][..width * bytes];
            self.bytes_mut()[((y + row) * stride + x) * bytes..][..width * bytes].copy_from_slice(from);
        }
    }

    /// Each sample repeats, because a mean of two ids or depths is neither.
    pub fn enlarged(&self, by: usize) -> Self {
        let (mut large, bytes) = (Self::blank(self.size().map(|side| side * by), self.depth), self.depth.bytes());
        let row_bytes = self.width * by * bytes;
        for (rows, source) in large.bytes_mut().chunks_mut(row_bytes * by).zip(self.bytes().chunks(self.width * bytes))
        {
            for (repeats, sample) in rows.chunks_mut(by * bytes).zip(source.chunks(bytes)) {
                repeats.chunks_mut(bytes).for_each(|repeat| repeat.copy_from_slice(sample));
            }
            (1..by).for_each(|row| rows.copy_within(..row_bytes, row * row_bytes));
        }
        large
    }

    pub fn resized(&self, to: [usize; 2], filter: FilterType) -> Self {
        if self.depth != Depth::U8 {
            return Self::of_floats(to, self.depth, &resize(&self.floats(), self.size(), to, filter));
        }
        // As Pillow does it, across and then down: the rounding between the two moves a classifier's scores.
        let pass = |plane: &Self, to| {
            let mut resized = Self::blank(to, Depth::U8);
            resize_as::<pixels::U8>((plane.bytes(), plane.size()), (resized.bytes_mut(), to), filter);
            resized
        };
        pass(&pass(self, [to[0], self.height]), to)
    }
}

pub fn resize(values: &[f32], from: [usize; 2], to: [usize; 2], filter: FilterType) -> Vec<f32> {
    let mut resized = vec![0.0f32; to[0] * to[1]];
    resize_as::<pixels::F32>(
        (bytemuck::cast_slice(values), from),
        (bytemuck::cast_slice_mut(&mut resized), to),
        filter,
    );
    resized
}

fn resize_as<P: PixelTrait>(
    (source, from): (&[u8], [usize; 2]),
    (target, to): (&mut [u8], [usize; 2]),
    filter: FilterType,
) {
    let fits = "the buffers are aligned, and of those sizes";
    let source = TypedImageRef::<P>::from_buffer(from[0] as u32, from[1] as u32, source).expect(fits);
    let mut target = TypedImage::<P>::from_buffer(to[0] as u32, to[1] as u32, target).expect(fits);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize_typed(&source, &mut target, &options).expect(fits);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sample_survives_being_a_float() {
        for depth in [Depth::U8, Depth::U16, Depth::F16] {
            let mut plane = Plane::blank([1 << (8 * depth.bytes()), 1], depth);
            for (sample, number) in plane.bytes_mut().chunks_mut(depth.bytes()).zip(0u32..) {
                let is_nan = depth == Depth::F16 && f16::from_bits(number as u16).is_nan();
                sample.copy_from_slice(&(if is_nan { 0 } else { number }).to_le_bytes()[..depth.bytes()]);
            }
            assert!(Plane::of_floats(plane.size(), depth, &plane.floats()).bytes() == plane.bytes(), "{depth:?}");
        }
        assert_eq!(Plane::of_floats([4, 1], Depth::U8, &[-1.0, 0.999, 7.0, f32::INFINITY]).bytes(), [0, 255, 255, 255]);
    }
}
