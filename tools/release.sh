#!/bin/sh
# Builds this machine's release archive into target/dist, with its SHA-256, and prints its path.
set -eu
cd "$(dirname "$0")/.."
cargo build --release --locked
target=${CARGO_TARGET_DIR:-target}
binary=$target/release/ortyard
name=ortyard-$("$binary" --version | cut -d' ' -f2)-$(rustc --print host-tuple)
folder=$target/dist/$name

rm -rf "$folder"
mkdir -p "$folder/completions" "$folder/examples"
cp -R "$binary" README.md CHANGELOG.md LICENSE-* docs "$folder"
find examples -maxdepth 1 -type f -exec cp {} "$folder/examples" \;
"$binary" completions bash >"$folder/completions/ortyard.bash"
"$binary" completions zsh >"$folder/completions/_ortyard"
"$binary" completions fish >"$folder/completions/ortyard.fish"
# Some of them, such as symphonia's MPL, ask that users be told where the source is.
cargo tree --locked --edges normal --prefix none --no-dedupe --format '{p}: {l}, {r}' | grep -v '^ortyard' | sort -u >"$folder/LIBRARIES.txt"

cd "$target/dist"
tar -czf "$name.tar.gz" "$name"
rm -r "$name"
if command -v sha256sum >/dev/null; then sha256sum "$name.tar.gz"; else shasum -a 256 "$name.tar.gz"; fi >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
