//! The route `/files`, which streams a file's bytes out of a sandbox or into it. No file is ever in memory whole.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, Uri, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Visit;
use super::filesystem::name_of;
use crate::api::e2b::auth;
use crate::api::e2b::failure::{Answer, Failure, read_query};
use crate::api::server::upload_pieces;
use crate::guest::wire::PathOperation;
use crate::model::Error;

const METADATA_PREFIX: &str = "x-metadata-";
const MOST_FILES: usize = 10_000;
/// The most that may come between the content of two files in a form.
const LARGEST_PART_HEAD: usize = 4 << 20;

#[derive(Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

pub async fn download(mut visit: Visit, uri: Uri) -> Answer<Response> {
    let query: FileQuery = read_query(&uri)?;
    let path = query.path.ok_or_else(|| Failure::invalid("the request names no path"))?;
    visit.user = query.username.filter(|user| !user.is_empty());
    visit.audit(auth::operation("cp", [format!("from={path}")]));
    let mut tool = visit.path_tool(PathOperation::Read(path)).await?;
    let entry = tool.entry().await?;
    let first = tool.content().await?;
    let name = utf8_percent_encode(name_of(&entry), NON_ALPHANUMERIC);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
    ];
    // A file under /proc has content although its size is zero.
    if entry.size == 0 && first.is_none() {
        return Ok((headers, Body::empty()).into_response());
    }
    let rest = stream::try_unfold(tool, async |mut tool| {
        Ok::<_, Error>(tool.content().await?.map(|piece| (piece, tool)))
    });
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

pub async fn upload(mut visit: Visit, uri: Uri, headers: HeaderMap, body: Body) -> Answer<Json<Vec<Value>>> {
    let query: FileQuery = read_query(&uri)?;
    visit.user = query.username.filter(|user| !user.is_empty());
    let upload = Upload { visit, metadata: metadata_of(&headers) };
    let path = query.path.filter(|path| !path.is_empty());
    let bytes = match auth::header(&headers, "content-encoding") {
        None | Some("identity") => pieces(body).boxed(),
        Some("gzip") => gunzip(pieces(body).boxed()).boxed(),
        Some(_) => return Err(Failure::invalid("the only content encoding that is read is gzip")),
    };
    match (multer::parse_boundary(auth::header(&headers, "content-type").unwrap_or_default()), path) {
        (Ok(boundary), path) => upload.write_form(bytes, boundary, path).await.map(Json),
        (Err(_), Some(path)) => Ok(Json(vec![upload.write(path, bytes).await?])),
        (Err(_), None) => Err(Failure::invalid("the request names no path")),
    }
}

fn metadata_of(headers: &HeaderMap) -> BTreeMap<String, String> {
    let entries = headers.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix(METADATA_PREFIX)?.to_owned(), value.to_str().ok()?.to_owned()))
    });
    entries.collect()
}

fn pieces(body: Body) -> impl Stream<Item = Answer<Bytes>> {
    upload_pieces(body).map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut => Failure::invalid("the upload has stalled"),
        _ => Failure::malformed(error),
    })
}

/// Each step unpacks one buffer's worth at most, however well the input is compressed.
fn gunzip(packed: impl Stream<Item = Answer<Bytes>> + Unpin) -> impl Stream<Item = Answer<Bytes>> {
    let start = Some((packed, MultiGzDecoder::new(Vec::new()), Bytes::new()));
    stream::try_unfold(start, async |open| {
        let Some((mut packed, mut decoder, mut unread)) = open else { return Ok(None) };
        while unread.is_empty() {
            match packed.try_next().await? {
                Some(piece) => unread = piece,
                None => return Ok(Some((decoder.finish().map_err(Failure::malformed)?.into(), None))),
            }
        }
        match decoder.write(&unread).map_err(Failure::malformed)? {
            0 => return Err(Failure::malformed("bytes follow the end of the gzip stream")),
            taken => unread.advance(taken),
        }
        Ok(Some((std::mem::take(decoder.get_mut()).into(), Some((packed, decoder, unread)))))
    })
}

struct Upload {
    visit: Visit,
    metadata: BTreeMap<String, String>,
}

impl Upload {
    /// With `only_path`, the form's one file goes there, whatever it is called.
    async fn write_form(
        &self,
        bytes: impl Stream<Item = Answer<Bytes>> + Send + Unpin + 'static,
        boundary: String,
        only_path: Option<String>,
    ) -> Answer<Vec<Value>> {
        let unparsed = Unparsed::default();
        let mut form = multer::Multipart::new(unparsed.limit(bytes), boundary);
        let mut written = Vec::new();
        while let Some(field) = form.next_field().await.map_err(Failure::malformed)? {
            if field.name() != Some("file") {
                continue;
            } else if written.len() == if only_path.is_some() { 1 } else { MOST_FILES } {
                return Err(Failure::invalid(format!(
                    "a request writes one file to its path, or else at most {MOST_FILES}"
                )));
            }
            let path = only_path.as_deref().or(field.file_name()).filter(|path| !path.is_empty());
            let path = path.ok_or_else(|| Failure::invalid("a file in the form has no name"))?.to_owned();
            unparsed.reset();
            let content = field.map_err(Failure::malformed).inspect_ok(|_| unparsed.reset());
            written.push(self.write(path, content).await?);
        }
        Ok(written)
    }

    async fn write(
        &self,
        path: String,
        mut content: impl Stream<Item = Answer<Bytes>> + Unpin,
    ) -> Answer<Value> {
        self.visit.audit(auth::operation("cp", [format!("to={path}")]));
        let mut tool =
            self.visit.path_tool(PathOperation::Write { path, metadata: self.metadata.clone() }).await?;
        tool.reply().await?;
        while let Some(piece) = content.try_next().await? {
            tool.write(piece).await?;
        }
        tool.end_input();
        let entry = tool.entry().await?;
        let mut written = json!({ "name": name_of(&entry), "type": "file", "path": entry.path });
        if !entry.metadata.is_empty() {
            written["metadata"] = json!(entry.metadata);
        }
        Ok(written)
    }
}

/// Counts what the form's parser has been given since it last gave anything back.
///
/// The parser takes all that is ready, and keeps it until it finds what it is looking for.
#[derive(Default, Clone)]
struct Unparsed(Arc<AtomicUsize>);

impl Unparsed {
    fn reset(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Hands over one piece at a time, and fails once the parser holds too much.
    fn limit<S: Stream<Item = Answer<Bytes>> + Unpin>(
        &self,
        bytes: S,
    ) -> impl Stream<Item = Result<Bytes, String>> + use<S> {
        stream::try_unfold((bytes, self.0.clone()), async |(mut bytes, held)| {
            tokio::task::yield_now().await;
            let Some(piece) = bytes.try_next().await.map_err(|failure| failure.message)? else {
                return Ok(None);
            };
            if held.fetch_add(piece.len(), Ordering::Relaxed) > LARGEST_PART_HEAD {
                return Err("too much of the form is not a file".to_owned());
            }
            Ok(Some((piece, (bytes, held))))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn unpack(packed: &[u8], piece: usize) -> Answer<Vec<Bytes>> {
        let pieces = Vec::from_iter(packed.chunks(piece).map(|piece| Ok(Bytes::copy_from_slice(piece))));
        gunzip(stream::iter(pieces)).try_collect().now_or_never().unwrap()
    }

    #[test]
    fn a_small_upload_that_unpacks_to_a_large_file_comes_in_small_pieces() {
        let pieces = unpack(&gzip(&vec![0; 4 << 20]), usize::MAX).unwrap();
        assert_eq!(pieces.iter().map(Bytes::len).sum::<usize>(), 4 << 20);
        assert!(pieces.iter().all(|piece| piece.len() <= 256 << 10));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(128))]

        #[test]
        fn gzip_is_read_whole_or_refused(bytes in prop::collection::vec(0..3u8, 0..500), piece in 1..64usize, cut in 1..18usize) {
            let packed = gzip(&bytes);
            prop_assert_eq!(unpack(&packed, piece).unwrap().concat(), bytes);
            prop_assert!(unpack(&packed[..packed.len() - cut], piece).is_err());
        }
    }
}
