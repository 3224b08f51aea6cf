//! For `benches/speech.py`: 16 kHz floats on stdin, and their 80 log-mel bands on stdout.

use std::io::{self, Read, Write};

use ortyard_runner::audio::mel::LogMel;

fn main() -> io::Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    io::stdout().write_all(bytemuck::cast_slice(&LogMel::new(80).of(&bytemuck::pod_collect_to_vec(&bytes))))
}
