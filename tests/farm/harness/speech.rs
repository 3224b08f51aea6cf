//! A voice, a Whisper, and the programs that they and their tests need.

use std::ffi::OsString;
use std::sync::LazyLock;

use ortyard_shared::capability::speak::{wav_header, wav_parts};

use super::*;

pub const VOICES: &str = "rhasspy/piper-voices";
pub const VOICE_FILE: &str = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx";
pub const RATE: u32 = 22_050;
pub const STORY: [&str; 4] = [
    "Could you turn the radio down while I am on the phone?",
    "Nobody expected the soup to taste so good.",
    "She missed the last train and had to walk home in the rain.",
    "The committee will publish its report at the end of next month.",
];

static PATH: LazyLock<OsString> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("audio-tools");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/farm/harness/audio-tools.sh");
    let ran = std::process::Command::new("sh").arg(script).arg(&folder).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    let usual = std::env::var_os("PATH").unwrap();
    std::env::join_paths([folder.join("bin")].into_iter().chain(std::env::split_paths(&usual))).unwrap()
});

pub fn with_tools(mut command: tokio::process::Command) -> tokio::process::Command {
    command.env("PATH", &*PATH);
    command
}

pub fn wav(rate: u32, pcm: &[u8]) -> Vec<u8> {
    [&wav_header(rate, Some(pcm.len() as u32)), pcm].concat()
}

pub fn words(text: impl AsRef<str>) -> String {
    text.as_ref().to_lowercase().replace(['.', ',', '?', '!'], "").split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Farm {
    pub async fn for_speech(flags: &[&str]) -> Self {
        let farm = Self::by(with_tools(ortyard()), tempfile::tempdir().unwrap(), flags).await;
        farm.add_steady_voice().await;
        farm
    }

    pub async fn speech_worker(&self, slots: &str) -> Daemon {
        Daemon::start(with_tools(ortyard()).args(["worker", "--server", &self.url, "--slots", slots])).await
    }

    pub async fn add_whisper(&self) {
        self.cli(&["model", "add", "Xenova/whisper-tiny", "--name", "whisper"]).await.succeeded();
    }

    /// Without its noise, a voice says a text the same way each time.
    async fn add_steady_voice(&self) {
        let fetch = || {
            let voices =
                ortyard_provision::source::open(&ortyard_provision::Home::at(process::home()), VOICES).unwrap();
            [VOICE_FILE.to_owned(), format!("{VOICE_FILE}.json")]
                .map(|name| std::fs::read(voices.files.file(&name).unwrap().unwrap()).unwrap())
        };
        let [graph, config] = tokio::task::spawn_blocking(fetch).await.unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config["inference"] = json!({"noise_scale": 0, "noise_w": 0});
        self.write("voice.onnx", graph);
        self.write("voice.onnx.json", config.to_string());
        self.cli(&["model", "add", "voice.onnx"]).await.succeeded();
    }

    /// 16-bit samples at [`RATE`].
    pub async fn spoken(&self, sentences: &[&str]) -> Vec<u8> {
        let (voice, body) = ("voice".parse().unwrap(), json!({"text": sentences.join(" ")}).to_string());
        let finished = self.client.run(&voice, body.into(), &Default::default()).await.unwrap();
        wav_parts(&finished.output).unwrap_or_else(|| panic!("{:?}", finished.result)).1.to_vec()
    }
}

impl Replies {
    /// The chunks, which have to be numbered on from `after`, and the result.
    pub async fn all(mut self, after: u32) -> (Vec<Value>, Value) {
        let mut chunks = Vec::new();
        loop {
            match self.next().await {
                (None, result) => return (chunks, result),
                (Some(seq), chunk) => {
                    chunks.push(chunk);
                    assert_eq!(seq, after + chunks.len() as u32);
                }
            }
        }
    }
}
