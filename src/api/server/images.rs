//! Routes for images. An import takes bytes or a registry reference, and never a path on the host.

use axum::Json;
use axum::body::Body as Upload;
use axum::extract::{Path, State};
use parking_lot::Mutex;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Services;
use super::extract::{Body, Query, Reply, STALL_PATIENCE, upload_pieces};
use crate::host;
use crate::image::{self, ImportRequest, Sent};
use crate::model::*;

type Api = State<Services>;

const MOST_WARNINGS: usize = 100;

pub async fn list(State(api): Api, caller: Caller) -> Json<ImageList> {
    let mut list = ImageList { images: Vec::new(), problems: Vec::new() };
    let sees_the_host = caller.sees_everything();
    for image in tokio::task::block_in_place(|| image::list(&api.fleet.settings())) {
        match image {
            Ok(image) if image.namespace.as_ref().is_some_and(|namespace| !caller.sees(namespace)) => {}
            // A shared image's source and variables may be those of a VM in another namespace.
            Ok(image) if image.namespace.is_none() && !sees_the_host => {
                list.images.push(ImageInfo { source: None, ..without_variables(image) });
            }
            Ok(image) if caller.may_everywhere(Permission::Operate) => list.images.push(image),
            Ok(image) => list.images.push(without_variables(image)),
            Err(problem) if sees_the_host => list.problems.push(problem),
            Err(_) => {}
        }
    }
    Json(list)
}

/// Their values are often secrets.
fn without_variables(mut image: ImageInfo) -> ImageInfo {
    image.config.env.clear();
    image
}

pub async fn import(
    State(api): Api,
    Query(import): Query<ImageImport>,
    upload: Upload,
) -> Reply<ImportedImage> {
    let ImageImport { name, reference, tag, replace, max_size } = import;
    let max_bytes = max_size.map_or(image::DEFAULT_MAX_BYTES, |size| size.0);
    let request = ImportRequest {
        name,
        source: reference.as_deref().unwrap_or("the upload").into(),
        tag,
        replace,
        max_bytes,
    };
    let mut upload = SyncIoBridge::new(StreamReader::new(Box::pin(upload_pieces(upload))));
    let settings = api.fleet.settings();
    let imported = host::blocking(move || {
        let warnings = Mutex::new(Vec::new());
        let warn = |warning: &str| {
            let mut warnings = warnings.lock();
            if warnings.len() < MOST_WARNINGS {
                warnings.push(warning.to_owned());
            }
        };
        let sent = reference.as_deref().map_or(Sent::Archive(&mut upload), Sent::Reference);
        let image = image::import_sent(&settings, &request, sent, &warn);
        // A client that is still sending hears the answer only while its connection stays open.
        let mut rest = upload.into_inner();
        tokio::spawn(tokio::time::timeout(STALL_PATIENCE, async move {
            tokio::io::copy(&mut rest, &mut tokio::io::sink()).await
        }));
        Ok(ImportedImage { image: image?, warnings: warnings.into_inner() })
    });
    imported.await.map(Json)
}

pub async fn share(
    State(api): Api,
    Path(name): Path<String>,
    Body(request): Body<ShareRequest>,
) -> Reply<ImageInfo> {
    let image: FullName = name.parse()?;
    let settings = api.fleet.settings();
    host::blocking(move || image::share(&settings, &image, request.replace)).await.map(Json)
}

pub async fn remove(State(api): Api, Path(name): Path<String>) -> Reply<RemovedImage> {
    api.fleet.remove_image(&name.parse()?).map(Json)
}
