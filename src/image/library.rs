//! Images by name.

use super::cache::Cache;
use super::{Image, setup};
use crate::host::settings::Settings;
use crate::model::{Error, Name, Result, text};

pub fn find(settings: &Settings, name: &Name) -> Result<Image> {
    if !name.is_default() {
        let hint = text::nearest(name.as_str(), ["default"]).unwrap_or("torpor image ls");
        return Err(Error::not_found(format!("there is no image named {name}")).hint(hint));
    }
    let cache = Cache::new(settings);
    let blob = setup::default_image(&cache)
        .ok_or_else(|| Error::not_found("the default image has not been built").hint("torpor setup"))?;
    Ok(Image { name: name.clone(), path: cache.path(&blob), digest: blob.digest })
}
