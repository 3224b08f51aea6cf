#!/bin/sh
# Unpacks the programs that the tests of speech need, and this machine lacks, into FOLDER. It needs no root.
set -eu
folder=$1 packages=
for need in espeak-ng:espeak-ng flac:flac lame:lame oggenc:vorbis-tools; do
    [ -x "$folder/bin/${need%:*}" ] || command -v "${need%:*}" >/dev/null || packages="$packages ${need#*:}"
done
[ -n "$packages" ] || exit 0
command -v apt-get >/dev/null || { echo "the tests of speech need these packages:$packages" >&2; exit 1; }

mkdir -p "$folder/lists/partial" "$folder/cache/archives/partial" "$folder/bin"
apt() { apt-get -qq -o Dir::State::Lists="$folder/lists" -o Dir::Cache="$folder/cache" -o Dir::Cache::archives=archives -o Debug::NoLocking=1 "$@"; }
apt update
apt install --download-only --no-install-recommends --yes $packages
for archive in "$folder"/cache/archives/*.deb; do dpkg --extract "$archive" "$folder/root"; done
libraries=$(find "$folder/root" -name '*.so*' -printf '%h\n' | sort -u | paste -sd:)
data=$(find "$folder/root" -name espeak-ng-data -path '*/lib/*' -printf '%h')
for program in espeak-ng flac lame oggenc; do
    [ -x "$folder/root/usr/bin/$program" ] || continue
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" ESPEAK_DATA_PATH="%s" exec "%s" "$@"\n' \
        "$libraries" "$data" "$folder/root/usr/bin/$program" >"$folder/bin/$program"
    chmod +x "$folder/bin/$program"
done
