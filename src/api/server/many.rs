//! Sends a long JSON array a page at a time, so that its text is never in memory whole.

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;

const PAGE: usize = 64;

/// The items are taken from the iterator as the client reads, so they are not all in memory either.
pub struct Many<T>(Box<dyn Iterator<Item = T> + Send>);

impl<T> Many<T> {
    pub fn new(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        Self(Box::new(items.into_iter()))
    }
}

impl<T: Serialize + Send + 'static> IntoResponse for Many<T> {
    fn into_response(mut self) -> Response {
        let first: Vec<T> = self.0.by_ref().take(PAGE + 1).collect();
        if first.len() <= PAGE {
            return axum::Json(first).into_response();
        }
        let items = stream::iter(first.into_iter().chain(self.0));
        let pages = items.chunks(PAGE).enumerate().map(|(number, items)| {
            // Each page is written as an array, and its brackets are then changed to join the pages up.
            let mut page = serde_json::to_vec(&items)?;
            page[0] = if number == 0 { b'[' } else { b',' };
            page.pop();
            Ok::<_, serde_json::Error>(page)
        });
        let body = Body::from_stream(pages.chain(stream::iter([Ok(b"]".to_vec())])));
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn any_length_gives_the_same_text_as_one_array() {
        for length in [0, 1, PAGE, PAGE + 1, 3 * PAGE] {
            let items = Vec::from_iter(0..length);
            let body =
                axum::body::to_bytes(Many::new(items.clone()).into_response().into_body(), usize::MAX).await;
            assert_eq!(body.unwrap(), serde_json::to_vec(&items).unwrap());
        }
    }
}
