//! An S3 bucket or a directory, as named objects that are wrapped on the way in and checked on the way out.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig,
};

use super::encryption::Encryption;
use crate::host::settings::Settings;
use crate::host::{files, socket};
use crate::model::units::{MIB, Span};
use crate::model::{ArchiveConfig, Context, Error, Result, Timestamp, text};

/// Far above any object that Torpor writes.
const LARGEST_OBJECT: u64 = 256 * MIB;
const CONFLICT_TRIES: u32 = 6;
const FIRST_CONFLICT_PAUSE: Duration = Duration::from_millis(50);

/// The configuration, with the secrets that it names.
#[derive(Clone, PartialEq)]
pub struct Access {
    url: String,
    config: ArchiveConfig,
    secret_key: Option<Vec<u8>>,
    encryption_key: Option<Vec<u8>>,
}

impl Access {
    pub fn read(settings: &Settings) -> Result<Self> {
        let config = settings.config.archive.clone();
        let url = config.url.as_deref().map(str::trim).filter(|url| !url.is_empty()).ok_or_else(|| {
            Error::conflict("there is no archive")
                .hint("set archive.url in the configuration, then torpor reload")
        })?;
        let url = match url.split_once("://") {
            Some(("s3", _)) => url.to_owned(),
            Some(("file", path)) => settings.beside_config(path.as_ref()).display().to_string(),
            Some(_) => {
                return Err(Error::failed("archive.url is neither s3://BUCKET/PREFIX nor a directory"));
            }
            None => settings.beside_config(url.as_ref()).display().to_string(),
        };
        let secret = |file: &Option<std::path::PathBuf>| -> Result<Option<Vec<u8>>> {
            let Some(file) = file else { return Ok(None) };
            let bytes = files::read_limited(&settings.beside_config(file), 4096)?;
            Ok(Some(text::without_utf8_bom(&bytes).trim_ascii().to_vec()))
        };
        let secret_key = secret(&config.secret_key_file)?;
        let encryption_key = secret(&config.encryption_key_file)?;
        Ok(Self { url, config, secret_key, encryption_key })
    }

    fn s3(&self, bucket: &str) -> Result<impl ObjectStore + use<>> {
        use AmazonS3ConfigKey::{AccessKeyId, Client, Endpoint, Region, SecretAccessKey};
        let config = &self.config;
        let secret_key = self.secret_key.as_ref().map(|key| String::from_utf8_lossy(key).into_owned());
        let given = [
            (Endpoint, &config.endpoint),
            (Region, &config.region),
            (AccessKeyId, &config.access_key_id),
            (SecretAccessKey, &secret_key),
        ];
        let mut s3 = AmazonS3Builder::from_env().with_bucket_name(bucket).with_allow_http(true);
        for (key, value) in given.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?.trim()))) {
            // These go into headers, and the library panics on what a header cannot hold.
            if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::failed(format!("its {} is not one word of ASCII", key.as_ref())));
            }
            s3 = s3.with_config(key, value);
        }
        let endpoint = s3.get_config_value(&Endpoint).map(|endpoint| reqwest::Url::parse(&endpoint));
        if endpoint.is_some_and(|parsed| !parsed.is_ok_and(|url| matches!(url.scheme(), "http" | "https"))) {
            return Err(Error::failed("its endpoint is not an http or https address"));
        }
        // Left to itself, the library would ask a metadata address that nobody configured.
        if s3.get_config_value(&AccessKeyId).is_none() && !config.instance_role {
            return Err(Error::failed("it has no credentials")
                .hint("set archive.access_key_id and archive.secret_key_file, or archive.instance_role"));
        }
        socket::install_tls_provider();
        let retry = RetryConfig { max_retries: 3, retry_timeout: config.timeout.0, ..RetryConfig::default() };
        // `Bucket::attempt` enforces the configured time-out.
        let s3 = s3.with_retry(retry).with_config(Client(ClientConfigKey::Timeout), "1h");
        s3.build().map_err(|error| Error::failed(error.to_string()))
    }

    fn store(&self) -> Result<Box<dyn ObjectStore>> {
        if let Some(place) = self.url.strip_prefix("s3://") {
            let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
            if bucket.is_empty()
                || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
            {
                return Err(Error::failed(format!("{} is not the name of a bucket", text::quote(bucket))));
            }
            return Ok(Box::new(PrefixStore::new(self.s3(bucket)?, prefix)));
        }
        // The directory is never created here, because a network share that is not mounted would
        // become a directory of this host.
        if !Path::new(&self.url).is_dir() {
            return Err(Error::unavailable("there is no such directory").hint("create it, or mount it"));
        }
        let directory =
            LocalFileSystem::new_with_prefix(&self.url).map_err(|error| Error::failed(error.to_string()))?;
        Ok(Box::new(directory.with_fsync(true).with_automatic_cleanup(true)))
    }
}

pub struct Bucket {
    pub access: Access,
    pub encryption: Encryption,
    store: Box<dyn ObjectStore>,
}

/// An object as a listing has it.
#[derive(Debug, Clone, PartialEq)]
pub struct Stored {
    pub bytes: u64,
    pub written_at: Timestamp,
    tag: Option<String>,
}

impl From<&ObjectMeta> for Stored {
    fn from(object: &ObjectMeta) -> Self {
        let written_at = SystemTime::from(object.last_modified).into();
        Self { bytes: object.size, written_at, tag: object.e_tag.clone() }
    }
}

impl Bucket {
    pub fn open(access: Access) -> Result<Self> {
        let opened = Encryption::new(access.encryption_key.as_deref())
            .and_then(|encryption| Ok((encryption, access.store()?)));
        let (encryption, store) = opened.with_context(|| format!("the archive {}", access.url))?;
        Ok(Self { access, encryption, store })
    }

    pub fn url(&self) -> &str {
        &self.access.url
    }

    async fn attempt<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let limit: Duration = self.access.config.timeout.0;
        let error = match tokio::time::timeout(limit, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => explain(&error),
            Err(_) => Error::unavailable(format!("it did not answer within {}", Span(limit)))
                .hint("the same again, or a longer archive.timeout"),
        };
        Err(error.context(format!("the archive {}", self.url())))
    }

    pub async fn put(&self, name: &str, content: &[u8]) -> Result<()> {
        self.write(name, content, PutMode::Overwrite).await.map(drop)
    }

    /// Returns false if the name is taken. Of any number of hosts that try, one gets true.
    pub async fn create(&self, name: &str, content: &[u8]) -> Result<bool> {
        self.write(name, content, PutMode::Create).await
    }

    /// Returns false only if `mode` is `Create` and the name is taken.
    async fn write(&self, name: &str, content: &[u8], mode: PutMode) -> Result<bool> {
        let payload = PutPayload::from(self.encryption.wrap(name, content)?);
        for tries in 0..CONFLICT_TRIES {
            let is_written = self.attempt(async {
                match self.store.put_opts(&name.into(), payload.clone(), mode.clone().into()).await {
                    Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                    written => written.map(|_| true),
                }
            });
            if is_written.await? {
                return Ok(true);
            }
            // S3 answers 409 to a write that races with another, and the library reports that as it does a
            // taken name. The other write may yet fail, so only an object that is there settles it.
            if mode == PutMode::Create && self.stat(name).await?.is_some() {
                return Ok(false);
            }
            tokio::time::sleep(FIRST_CONFLICT_PAUSE * (1 << tries)).await;
        }
        Err(Error::unavailable(format!("the archive {} keeps reporting a conflict over {name}", self.url()))
            .hint("the same again in a moment"))
    }

    /// Looks an object up without reading it.
    pub async fn stat(&self, name: &str) -> Result<Option<Stored>> {
        self.attempt(async {
            match self.store.head(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(Stored::from(&found?))),
            }
        })
        .await
    }

    pub async fn find(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let read = self.attempt(async {
            match self.store.get(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(found) if found.meta.size > LARGEST_OBJECT => Ok(Some(Default::default())),
                found => found?.bytes().await.map(Some),
            }
        });
        let content = read.await?.map(|wrapped| self.encryption.unwrap(name, &wrapped));
        content.transpose().with_context(|| format!("{name} in the archive {}", self.url()))
    }

    pub async fn get(&self, name: &str) -> Result<Vec<u8>> {
        let missing = || Error::damaged(format!("{name} is missing from the archive {}", self.url()));
        self.find(name).await?.ok_or_else(missing)
    }

    /// Lists the objects under a directory, by their names within it.
    pub async fn list(&self, directory: &str) -> Result<BTreeMap<String, Stored>> {
        let mut objects = self.store.list(Some(&directory.into()));
        let mut listed = BTreeMap::new();
        while let Some(object) = self.attempt(objects.try_next()).await? {
            let name =
                object.location.as_ref().strip_prefix(directory).and_then(|rest| rest.strip_prefix('/'));
            listed.extend(name.map(|name| (name.to_owned(), Stored::from(&object))));
        }
        Ok(listed)
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.attempt(async {
            match self.store.delete(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                deleted => deleted,
            }
        })
        .await
    }
}

/// A refused listing has no variant of its own. Every use of the archive begins by reading its marker,
/// so wrong credentials show there first.
fn explain(error: &object_store::Error) -> Error {
    use object_store::Error::{PermissionDenied, Unauthenticated};
    let cause = socket::root_cause(error);
    // An S3 error is a page of XML, of which the code is the part to show.
    let code = cause.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once("</Code>")?.0));
    let cause = text::shorten(code.unwrap_or(&cause), 200);
    match error {
        PermissionDenied { .. } | Unauthenticated { .. } => {
            Error::unavailable(format!("it refuses these credentials ({cause})"))
                .hint("check archive.access_key_id and archive.secret_key_file")
        }
        _ => Error::unavailable(format!("it cannot be used ({cause})"))
            .hint("the same again when it is back; an upload goes on where it stopped"),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::http::{Method, StatusCode};

    use super::*;

    /// A bucket on a loopback server that gives these answers to writes in turn, and holds no object.
    async fn bucket_answering(statuses: &[u16]) -> Bucket {
        let statuses = Arc::new(parking_lot::Mutex::new(Vec::from(statuses).into_iter()));
        let answer = move |method: Method, _body: bytes::Bytes| {
            let status = if method == Method::PUT { statuses.lock().next().unwrap() } else { 404 };
            std::future::ready((StatusCode::from_u16(status).unwrap(), [("etag", "tag")]))
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        socket::install_tls_provider();
        // The server is also the proxy, so that one in the environment is not used.
        let s3 = AmazonS3Builder::new().with_endpoint(&url).with_proxy_url(&url).with_allow_http(true);
        let s3 = s3.with_bucket_name("bucket").with_access_key_id("id").with_secret_access_key("secret");
        let access = Access { url, config: ArchiveConfig::default(), secret_key: None, encryption_key: None };
        Bucket { access, encryption: Encryption::new(None).unwrap(), store: Box::new(s3.build().unwrap()) }
    }

    #[tokio::test]
    async fn a_write_that_meets_a_conflict_is_tried_again_and_never_taken_for_done() {
        assert_eq!(bucket_answering(&[409, 409, 200]).await.create("a", b"").await, Ok(true));
        assert!(
            bucket_answering(&[409, 403]).await.put("a", b"").await.unwrap_err().message.contains("refuses")
        );
    }
}
