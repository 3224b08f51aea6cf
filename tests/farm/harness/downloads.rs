//! Archives, and a web server on loopback that misbehaves on request.

use std::io::{Cursor, Write};
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;

/// Content that starts with `->` makes a link.
pub fn tgz(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none()));
    for &(path, mut content) in files {
        let mut header = tar::Header::new_gnu();
        // `set_path` would refuse the paths that climb out.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        if let Some(target) = content.strip_prefix(b"->") {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_link_name_literal(target).unwrap();
            content = b"";
        }
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}

pub fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let (mut writer, options) =
        (zip::ZipWriter::new(Cursor::new(Vec::new())), zip::write::SimpleFileOptions::default());
    for (path, content) in files {
        match content.strip_prefix(b"->") {
            Some(target) => writer.add_symlink(*path, String::from_utf8_lossy(target), options).unwrap(),
            None => writer.start_file(*path, options).map(|()| writer.write_all(content).unwrap()).unwrap(),
        }
    }
    writer.finish().unwrap().into_inner()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Whole,
    /// Sends the file up to its middle, and closes the connection.
    Cut,
    /// Sends the file up to its middle, and then nothing.
    Stall,
    /// Sends the whole file, whatever range was asked for.
    IgnoreRange,
    Busy,
}

pub struct Web {
    pub url: String,
    /// The path and first byte of each request so far.
    pub requests: watch::Receiver<Vec<(String, usize)>>,
}

/// Serves `body` at every path. Requests are answered in the given manners, the last of which repeats.
pub async fn serve(body: Vec<u8>, manners: &'static [Manner]) -> Web {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, body, (log, requests)) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(body), watch::channel(Vec::new()));
    tokio::spawn(async move {
        for &manner in manners.iter().chain(manners.last().into_iter().cycle()) {
            let (mut socket, body, log) = (listener.accept().await.unwrap().0, body.clone(), log.clone());
            tokio::spawn(async move {
                let (mut lines, mut head) = (BufReader::new(&mut socket).lines(), Vec::new());
                while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
                    head.push(line);
                }
                let asked = head
                    .iter()
                    .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok())
                    .unwrap_or(0);
                log.send_modify(|log| log.push((head[0].split(' ').nth(1).unwrap().to_owned(), asked)));
                let (from, size) = (if manner == Manner::IgnoreRange { 0 } else { asked }, body.len());
                let status = match (manner, from) {
                    (Manner::Busy, _) => "503 Busy".to_owned(),
                    (_, 0) => "200 OK".to_owned(),
                    _ => format!("206 Partial\r\nContent-Range: bytes {from}-{}/{size}", size - 1),
                };
                socket
                    .write_all(
                        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", size - from)
                            .as_bytes(),
                    )
                    .await?;
                socket
                    .write_all(&body[from..if matches!(manner, Manner::Cut | Manner::Stall) { size / 2 } else { size }])
                    .await?;
                if manner == Manner::Stall {
                    std::future::pending::<()>().await;
                }
                std::io::Result::Ok(())
            });
        }
    });
    Web { url, requests }
}
