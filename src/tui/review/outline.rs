//! The review page's list: groups of documents, in which files of one directory share a folder.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::{Action, Script};
use crate::present::{self, Document, DocumentKind, Group, directory_of};

/// Fewer files than this are listed without a folder.
const SMALLEST_FOLDER: usize = 4;
/// A folder of more files than this starts folded.
const LARGEST_OPEN_FOLDER: usize = 10;

/// A row of the list. A group is known by its title, because others may appear as the request runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Overview,
    Group(&'static str),
    /// The number is that of its first document.
    Folder(&'static str, usize),
    Document(&'static str, usize),
}

#[derive(Debug)]
pub struct Row {
    pub place: Place,
    pub is_in_folder: bool,
    /// Absent for what cannot be folded.
    pub is_folded: Option<bool>,
}

pub struct Outline<'a> {
    groups: Vec<Group<'a>>,
}

impl<'a> Outline<'a> {
    /// A fetched library takes the place of the entry that has no text.
    pub fn new(action: &'a Action, fetched: Option<&'a Script>) -> Self {
        let mut groups = present::documents(action);
        if let Some(script) = fetched {
            let mut documents = groups.iter_mut().flat_map(|group| &mut group.documents);
            let is_wanted = |document: &&mut Document| {
                document.kind == DocumentKind::Library && document.name == script.path
            };
            if let Some(document) = documents.find(is_wanted) {
                *document = Document { kind: DocumentKind::Script, ..Document::of_script(script) };
            }
        }
        Self { groups }
    }

    pub fn group(&self, place: Place) -> Option<&Group<'a>> {
        let (Place::Group(title) | Place::Folder(title, _) | Place::Document(title, _)) = place else {
            return None;
        };
        self.groups.iter().find(|group| group.title == title)
    }

    pub fn document(&self, place: Place) -> Option<&Document<'a>> {
        let Place::Document(_, number) = place else { return None };
        self.group(place)?.documents.get(number)
    }

    /// The documents that a row stands for.
    pub fn members(&self, place: Place) -> &[Document<'a>] {
        let Some(group) = self.group(place) else { return &[] };
        let range = match place {
            Place::Folder(_, first) => runs(group).find(|run| run.start == first).unwrap_or_default(),
            Place::Document(_, number) => number..number + 1,
            Place::Group(_) | Place::Overview => 0..group.documents.len(),
        };
        group.documents.get(range).unwrap_or_default()
    }

    /// Every document in order, folded or not.
    pub fn documents(&self) -> impl Iterator<Item = (Place, &Document<'a>)> {
        self.groups.iter().flat_map(|group| {
            let numbered = group.documents.iter().enumerate();
            numbered.map(|(number, document)| (Place::Document(group.title, number), document))
        })
    }

    /// How many documents come before a row.
    pub fn documents_before(&self, place: Place) -> usize {
        let (title, number) = match place {
            Place::Overview => return 0,
            Place::Group(title) => (title, 0),
            Place::Folder(title, number) | Place::Document(title, number) => (title, number),
        };
        let earlier = self.groups.iter().take_while(|group| group.title != title);
        earlier.map(|group| group.documents.len()).sum::<usize>() + number
    }

    /// The group that holds a document, and then its folder if it has one.
    pub fn ancestors(&self, place: Place) -> Vec<Place> {
        let (Place::Document(title, number), Some(group)) = (place, self.group(place)) else {
            return Vec::new();
        };
        let folder = runs(group).find(|run| run.contains(&number) && is_folder(group, run));
        [Place::Group(title)].into_iter().chain(folder.map(|run| Place::Folder(title, run.start))).collect()
    }

    /// The rows that are not folded away.
    pub fn rows(&self, folds: &BTreeMap<Place, bool>) -> Vec<Row> {
        let mut rows = vec![Row { place: Place::Overview, is_in_folder: false, is_folded: None }];
        let add_heading = |rows: &mut Vec<Row>, place: Place, starts_folded: bool| {
            let is_folded = folds.get(&place).copied().unwrap_or(starts_folded);
            rows.push(Row { place, is_in_folder: false, is_folded: Some(is_folded) });
            is_folded
        };
        for group in &self.groups {
            if add_heading(&mut rows, Place::Group(group.title), group.is_background) {
                continue;
            }
            for run in runs(group) {
                let is_in_folder = is_folder(group, &run);
                let folder = Place::Folder(group.title, run.start);
                if is_in_folder && add_heading(&mut rows, folder, run.len() > LARGEST_OPEN_FOLDER) {
                    continue;
                }
                let places = run.map(|number| Place::Document(group.title, number));
                rows.extend(places.map(|place| Row { place, is_in_folder, is_folded: None }));
            }
        }
        rows
    }
}

/// Splits a group into neighbours that are in one directory and, if they are changes, of one kind.
fn runs(group: &Group) -> impl Iterator<Item = Range<usize>> {
    let change = |document: &Document| match document.kind {
        DocumentKind::Change(change) => Some(change),
        _ => None,
    };
    let are_alike = move |first: &Document, second: &Document| {
        change(first) == change(second) && directory_of(first.name) == directory_of(second.name)
    };
    let mut end = 0;
    group.documents.chunk_by(are_alike).map(move |run| {
        end += run.len();
        end - run.len()..end
    })
}

/// The scripts that would run are never put in a folder, which might start folded.
fn is_folder(group: &Group, run: &Range<usize>) -> bool {
    let first = &group.documents[run.start];
    let may_fold = group.is_background || first.kind != DocumentKind::Script;
    may_fold && run.len() >= SMALLEST_FOLDER && !directory_of(first.name).is_empty()
}
