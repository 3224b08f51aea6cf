//! Takes chosen files out of a gzipped tar or a zip archive.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use ortyard_shared::failure::quoted;

/// Writes into `folder` each plain file to which `choose`, given the parts of its path, gives a
/// name. Links are skipped, and no path in the archive is ever used to write.
pub fn extract(archive: &Path, folder: &Path, choose: impl Fn(&[&str]) -> Option<String>) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let take = |path: &str, is_file: bool, content: &mut dyn Read| {
        let parts: Vec<&str> = path.split(['/', '\\']).collect();
        ensure!(
            !parts[0].is_empty() && !parts.contains(&"..") && !path.contains(':'),
            "the path {} climbs out of the archive",
            quoted(path)
        );
        if let Some(name) = choose(&parts).filter(|_| is_file) {
            let mut file = File::create_new(folder.join(&name))
                .with_context(|| format!("cannot write {name}, or the archive has it twice"))?;
            io::copy(content, &mut file)
                .and_then(|_| file.sync_all())
                .with_context(|| format!("cannot unpack {name}"))?;
        }
        Ok(())
    };
    let mut reader = BufReader::new(File::open(archive)?);
    let unreadable = "it is not a whole .tgz or zip archive";
    if reader.fill_buf()?.starts_with(b"PK") {
        let mut zip = zip::ZipArchive::new(reader).context(unreadable)?;
        for index in 0..zip.len() {
            let mut entry = zip.by_index(index).context(unreadable)?;
            let path = String::from_utf8_lossy(entry.name_raw()).into_owned();
            take(&path, entry.is_file(), &mut entry)?;
        }
    } else {
        for entry in tar::Archive::new(flate2::bufread::GzDecoder::new(reader)).entries()? {
            let mut entry = entry.context(unreadable)?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            take(&path, entry.header().entry_type().is_file(), &mut entry)?;
        }
    }
    Ok(())
}
